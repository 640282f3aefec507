use agentd_protocol::{method::Undo, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, render, terminal};

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    changes: super::diff::Arguments,
    /// Leave out the files that have changed since, rather than refusing
    #[arg(long)]
    partial: bool,
}

pub fn run(paths: &Paths, Arguments { changes, partial }: Arguments) -> Result<()> {
    let undone = Connection::open(paths)?.call(&Undo { changes: changes.selection(), partial })?;
    if changes.json {
        return terminal::print_json(&undone);
    }
    terminal::note(&format!("undid turn {} of {}", undone.turn.unwrap_or_default(), undone.conversation));
    Ok(terminal::print(&terminal::harmless(&render::statuses(&undone)))?)
}
