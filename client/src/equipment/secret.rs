use agentd_protocol::{
    method::{ListSecrets, RemoveSecret, SetSecret},
    paths::Paths,
};
use anyhow::Result;
use clap::Subcommand;

use crate::{connection, stdin, terminal};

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
            let value = stdin::read_secret(&name)?.trim().to_owned();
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
