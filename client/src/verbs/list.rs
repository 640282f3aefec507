use std::time::{Duration, UNIX_EPOCH};

use agentd_protocol::{method::List, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let conversations = Connection::open(paths)?.call(&List {})?;
    if arguments.json {
        return terminal::print_json(&conversations);
    }
    if conversations.is_empty() {
        terminal::note("there are no conversations yet: `agentctl send` starts one");
        return Ok(());
    }
    let rows = conversations.into_iter().map(|info| {
        let age = (UNIX_EPOCH + Duration::from_millis(info.updated)).elapsed().unwrap_or_default();
        let folder = info
            .workspace
            .as_deref()
            .and_then(|path| path.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        [info.name, info.status, terminal::rough_duration(age.as_secs()), folder, info.title]
    });
    Ok(terminal::print_table(["NAME", "STATUS", "IDLE", "FOLDER", "TITLE"], rows)?)
}
