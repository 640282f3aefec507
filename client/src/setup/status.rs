use agentd_protocol::{
    method::{LoginSource, LoginStatus},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{
    connection::{self, Connection},
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let status = Connection::open(paths)?.call(&LoginStatus { env: connection::environment() })?;
    if arguments.json {
        return terminal::print_json(&status);
    }
    let model = status.model.as_deref().unwrap_or("none: pass -m PROVIDER/MODEL, or set `model` in the config");
    terminal::print(&terminal::harmless(&format!("config  {}\nmodel   {model}\n\n", status.config.display())))?;
    let rows = status.providers.into_iter().map(|provider| {
        let login = match provider.login {
            LoginSource::Stored => "stored key".into(),
            LoginSource::Environment { variable } => format!("${variable}"),
            LoginSource::NotNeeded => "not needed".into(),
            LoginSource::Missing => "none".into(),
        };
        [provider.name, login, provider.base_url]
    });
    Ok(terminal::print_table(["PROVIDER", "LOGIN", "ADDRESS"], rows)?)
}
