use std::borrow::Cow;

use agentd_protocol::{method::List, paths::Paths};
use anyhow::Result;
use clap::Args;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Print only the newest N
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

/// What the table needs of a `ConversationInfo`. It is borrowed, since there may be thousands.
#[derive(Deserialize)]
struct Row<'a> {
    name: &'a str,
    status: &'a str,
    reason: Option<String>,
    updated: u64,
    #[serde(borrow)]
    workspace: Option<Text<'a>>,
    #[serde(borrow)]
    title: Text<'a>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let (mut daemon, request) = (Connection::open(paths)?, List { limit: arguments.limit, ..List::default() });
    if arguments.json {
        let json: &RawValue = daemon.call_as(&request)?;
        return Ok([json.get(), "\n"].into_iter().try_for_each(terminal::print_json_lines)?);
    }
    let conversations: Vec<Row<'_>> = daemon.call_as(&request)?;
    if conversations.is_empty() && arguments.limit != Some(0) {
        terminal::note("there are no conversations yet: `agentctl send` starts one");
        return Ok(());
    }
    let rows = conversations.iter().map(|row| {
        let folder = row.workspace.as_ref().and_then(|path| path.0.rsplit('/').next()).unwrap_or_default();
        let title = &*row.title.0;
        let title = row.reason.as_ref().map_or(Cow::Borrowed(title), |reason| format!("[{reason}] {title}").into());
        [row.name.into(), row.status.into(), terminal::age(row.updated).into(), folder.into(), title]
    });
    Ok(terminal::print_table(["NAME", "STATUS", "IDLE", "FOLDER", "TITLE"], rows)?)
}
