use agentd_protocol::{approval::Scope, method::Grants, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Revoke the grants with these numbers
    #[arg(long, value_name = "N", num_args = 1..)]
    revoke: Vec<u64>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { revoke, json }: Arguments) -> Result<()> {
    let grants = Connection::open(paths)?.call(&Grants { revoke })?;
    if json {
        return terminal::print_json(&grants);
    }
    if grants.is_empty() {
        terminal::note("there are no grants");
        return Ok(());
    }
    let rows = grants.into_iter().map(|grant| {
        let scope = match grant.scope {
            Scope::Conversation(name) => format!("conversation {name}"),
            Scope::Workspace(path) => path.display().to_string(),
        };
        [grant.id.to_string(), scope, grant.subject.to_string()]
    });
    Ok(terminal::print_table(["GRANT", "IN", "MAY"], rows)?)
}
