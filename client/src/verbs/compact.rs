use agentd_protocol::{method::Compact, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{
    connection::{self, Connection},
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// What the summary should dwell on
    focus: Vec<String>,
    /// Print the context afterwards, as `context --json` does
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { name, focus, json }: Arguments) -> Result<()> {
    let focus = Some(focus.join(" ")).filter(|focus| !focus.trim().is_empty());
    let report =
        Connection::open(paths)?.call(&Compact { conversation: name, focus, env: connection::environment() })?;
    if json {
        return terminal::print_json(&report);
    }
    let before = report.compactions.last().map_or(0, |compaction| compaction.tokens_before);
    terminal::note(&format!("compacted from about {before} tokens to {}", report.tokens));
    Ok(())
}
