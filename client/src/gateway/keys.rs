use agentd_protocol::{
    method::{AddKey, DescribeEndpoint, Env, GatewayInfo, GatewayStatus, RevokeKey},
    paths::Paths,
};
use anyhow::Result;
use clap::{Args, Subcommand};

use super::{KEY_VARIABLE, RightsFlags, settings::Tool};
use crate::{
    connection::{self, Connection},
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print a JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show the address and the keys, as `gateway` alone does
    List,
    /// Make a lasting key and print it, once
    Add {
        name: String,
        #[command(flatten)]
        rights: RightsFlags,
    },
    /// End a key, and delete what it has stored
    Revoke { name: String },
    /// Print ready settings for a tool
    Settings {
        tool: Tool,
        /// [default: the config's]
        #[arg(short, long, value_name = "PROVIDER/MODEL")]
        model: Option<String>,
    },
}

pub fn run(paths: &Paths, Arguments { action, json }: Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    match action.unwrap_or(Action::List) {
        Action::List => {
            let info = daemon.call(&GatewayStatus {})?;
            if json { terminal::print_json(&info) } else { list(info) }
        }
        Action::Add { name, rights } => {
            let new = daemon.call(&AddKey { name, rights: rights.into(), pid: None, env: Env::new() })?;
            if json {
                return terminal::print_json(&new);
            }
            terminal::note(&format!(
                "This key for {}/v1 is shown only once. Export it as {KEY_VARIABLE} for `agentctl gateway settings TOOL`.",
                new.url
            ));
            Ok(terminal::print(&format!("{}\n", new.key))?)
        }
        Action::Revoke { name } => daemon.call(&RevokeKey { name }).map(drop),
        Action::Settings { tool, model } => {
            let endpoint = daemon.call(&DescribeEndpoint { model, env: connection::environment() })?;
            if json {
                return terminal::print_json(&endpoint);
            }
            terminal::note(tool.advice());
            Ok(terminal::print(&tool.settings(&endpoint))?)
        }
    }
}

fn list(GatewayInfo { url, keys }: GatewayInfo) -> Result<()> {
    let Some(url) = url else {
        terminal::note("the gateway is off: `agentctl exec -- CMD` or `agentctl gateway add NAME` turns it on");
        return Ok(());
    };
    terminal::print(&format!("{url}/v1\n\n"))?;
    let rows = keys.into_iter().map(|key| {
        [
            key.name,
            key.rights.model.unwrap_or("the config's".into()),
            if key.rights.only.is_empty() { "all".into() } else { key.rights.only.join(", ") },
            if key.rights.hosted { "yes" } else { "no" }.into(),
            key.pid.map_or("when revoked".into(), |pid| format!("with process {pid}")),
        ]
    });
    Ok(terminal::print_table(["KEY", "DEFAULT", "MODELS", "HOSTED", "ENDS"], rows)?)
}
