use std::process::ExitCode;

use agentd_protocol::{method::Target, paths::Paths};
use anyhow::Result;
use clap::Args;

use super::turn::TurnOptions;

#[derive(Args)]
pub struct Arguments {
    name: String,
    #[command(flatten)]
    turn: TurnOptions,
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<ExitCode> {
    arguments.turn.run(paths, Target::Named(arguments.name), Ok(None))
}
