use agentd_protocol::{method::Steer, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    #[arg(required = true)]
    message: Vec<String>,
}

pub fn run(paths: &Paths, Arguments { name, message }: Arguments) -> Result<()> {
    let receipt = Connection::open(paths)?.call(&Steer { conversation: name, text: message.join(" ") })?;
    terminal::note(&format!("turn {} of {} gets it at its next step", receipt.turn, receipt.conversation));
    Ok(())
}
