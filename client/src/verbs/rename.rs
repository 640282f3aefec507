use agentd_protocol::{method::Rename, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    new_name: String,
    /// Print the conversation as `list --json` would
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { name, new_name, json }: Arguments) -> Result<()> {
    let renamed = Connection::open(paths)?.call(&Rename { conversation: name, name: new_name })?;
    if json { terminal::print_json(&renamed) } else { Ok(()) }
}
