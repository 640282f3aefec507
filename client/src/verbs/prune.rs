use std::time::Duration;

use agentd_protocol::{method::Prune, paths::Paths, text::human_size};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// First delete the conversations that have been idle this long: 12h, 30d, 1year
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Only print what would be deleted
    #[arg(long, requires = "older_than")]
    dry_run: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { older_than, dry_run, json }: Arguments) -> Result<()> {
    let pruned = Connection::open(paths)?.call(&Prune { idle_secs: older_than.map(|age| age.as_secs()), dry_run })?;
    if json {
        return terminal::print_json(&pruned);
    }
    terminal::print(&pruned.removed.iter().flat_map(|name| [name, "\n"]).collect::<String>())?;
    let count = terminal::count(pruned.removed.len(), "conversation");
    terminal::note(&match dry_run {
        true => format!("{count} would be deleted"),
        false => format!("deleted {count}, and freed {}", human_size(pruned.freed_bytes)),
    });
    Ok(())
}
