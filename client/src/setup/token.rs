use agentd_protocol::{method::GetToken, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection, terminal};

#[derive(Args)]
pub struct Arguments {
    provider: String,
    /// Print a JSON object, with the expiry
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { provider, json }: Arguments) -> Result<()> {
    let fresh = connection::query(paths, &GetToken { provider, env: connection::environment() })?;
    if json { terminal::print_json(&fresh) } else { Ok(terminal::print(&format!("{}\n", fresh.token))?) }
}
