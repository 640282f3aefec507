use std::io::{self, IsTerminal, Read};

use agentd_protocol::{
    method::{ListSecrets, RemoveSecret, SetSecret},
    paths::Paths,
};
use anyhow::{Context, Result};
use clap::Subcommand;

use crate::{connection, terminal};

/// More than the daemon accepts.
const MAX_INPUT_BYTES: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum Action {
    /// Store a secret. Its value is read from stdin, or asked for
    Set {
        /// The variable that commands find its placeholder in, such as API_KEY
        name: String,
        /// A host that may be sent it: api.example.org, *.example.org or localhost:8000
        #[arg(long, value_name = "HOST", value_delimiter = ',', required = true)]
        host: Vec<String>,
    },
    /// List the secrets' names and hosts
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Delete a secret
    Rm { name: String },
}

pub fn run(paths: &Paths, action: Action) -> Result<()> {
    match action {
        Action::Set { name, host } => {
            let value = read_value(&name).context("cannot read the value")?;
            connection::query(paths, &SetSecret { name: name.clone(), hosts: host, value })?;
            terminal::note(&format!("stored: `agentctl send --secret {name}` lets a turn use it"));
        }
        Action::List { json: true } => terminal::print_json(&connection::query(paths, &ListSecrets {})?)?,
        Action::List { json: false } => {
            let secrets = connection::query(paths, &ListSecrets {})?;
            let rows = secrets.into_iter().map(|secret| [secret.name, secret.hosts.join(", ")]);
            terminal::print_table(["SECRET", "HOSTS"], rows)?;
        }
        Action::Rm { name } => _ = connection::query(paths, &RemoveSecret { name })?,
    }
    Ok(())
}

fn read_value(name: &str) -> io::Result<String> {
    if io::stdin().is_terminal() {
        return rpassword::prompt_password(format!("{name}: ")).map(|value| value.trim().to_owned());
    }
    let mut bytes = Vec::new();
    io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned())
}
