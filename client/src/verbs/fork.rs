use agentd_protocol::{entry::Seq, method::Fork, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// The fork's name [default: a generated one]
    new_name: Option<String>,
    /// The last entry to share, as `show` numbers them [default: the newest]
    #[arg(long, value_name = "SEQ")]
    at: Option<Seq>,
    /// Print the fork as `list --json` would
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    let fork = Connection::open(paths)?.call(&Fork {
        conversation: arguments.name,
        name: arguments.new_name,
        at: arguments.at,
    })?;
    if arguments.json { terminal::print_json(&fork) } else { Ok(terminal::print(&format!("{}\n", fork.name))?) }
}
