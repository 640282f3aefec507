use agentd_protocol::{method::Cancel, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// Cancel only the turn with this number
    #[arg(long, value_name = "N")]
    turn: Option<u32>,
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    let cancelled = Connection::open(paths)?.call(&Cancel { conversation: arguments.name, turn: arguments.turn })?;
    if cancelled.turns.is_empty() {
        terminal::note("there was nothing to cancel");
    }
    cancelled.turns.iter().for_each(|turn| terminal::note(&format!("cancelled turn {turn}")));
    Ok(())
}
