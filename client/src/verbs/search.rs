use agentd_protocol::{method::Search, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Words in any language. Their other forms match too
    #[arg(required = true)]
    query: Vec<String>,
    /// Search only this conversation
    #[arg(short, long, value_name = "NAME")]
    conversation: Option<String>,
    /// Print at most this many matches
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: usize,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { query, conversation, limit, json }: Arguments) -> Result<()> {
    let hits = Connection::open(paths)?.call(&Search { query: query.join(" "), conversation, limit })?;
    if json {
        return terminal::print_json(&hits);
    }
    if hits.is_empty() {
        terminal::note("nothing matches");
        return Ok(());
    }
    let rows = hits.into_iter().map(|hit| [hit.conversation, hit.seq.to_string(), hit.excerpt]);
    Ok(terminal::print_table(["NAME", "ENTRY", "TEXT"], rows)?)
}
