use std::path;

use agentd_protocol::{
    equipment::McpServer,
    method::{AddMcpServer, ListMcpServers, McpServerInfo, RemoveMcpServer},
    paths::Paths,
};
use anyhow::Result;
use clap::Subcommand;

use crate::{
    connection::{self, Connection},
    terminal,
};

#[derive(Subcommand)]
pub enum Action {
    /// Add a server to the config, or replace it, and try it
    Add {
        name: String,
        /// The program and its arguments, after --
        #[arg(last = true, required_unless_present = "url", conflicts_with = "url")]
        command: Vec<String>,
        /// The address of a server that speaks HTTP
        #[arg(long)]
        url: Option<String>,
        /// A variable for the program. '${NAME}' in the value stands for your own at each turn
        #[arg(long, value_name = "NAME=VALUE", value_parser = |text: &str| pair(text, '='))]
        env: Vec<(String, String)>,
        /// A header for the address, in which '${NAME}' works too
        #[arg(long, value_name = "NAME:VALUE", value_parser = |text: &str| pair(text, ':'))]
        header: Vec<(String, String)>,
        /// Let the model call its tools without asking
        #[arg(long)]
        trust: bool,
    },
    /// List the servers and their tools
    List {
        /// Ask each server again
        #[arg(long)]
        refresh: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Take a server out of the config
    Rm { name: String },
}

pub fn run(paths: &Paths, action: Action) -> Result<()> {
    match action {
        Action::Add { name, command, url, env, header, trust } => {
            let mut words = command.into_iter();
            let absolute = |word: String| {
                if word.contains('/') { path::absolute(word).map(|path| path.display().to_string()) } else { Ok(word) }
            };
            let server = McpServer {
                command: words.next().map(absolute).transpose()?,
                args: words.collect(),
                env: env.into_iter().collect(),
                url,
                headers: header.into_iter().collect(),
            };
            print(vec![connection::query(
                paths,
                &AddMcpServer { name, server, trust, env: connection::environment() },
            )?])
        }
        Action::List { refresh, json } => {
            let servers = connection::query(paths, &ListMcpServers { refresh, env: connection::environment() })?;
            if json { terminal::print_json(&servers) } else { print(servers) }
        }
        Action::Rm { name } => Connection::open(paths)?.call(&RemoveMcpServer { name }).map(drop),
    }
}

fn print(servers: Vec<McpServerInfo>) -> Result<()> {
    let rows = servers.into_iter().map(|server| {
        let tools: Vec<_> = server.tools.into_iter().map(|tool| tool.name).collect();
        let calls = if server.is_trusted { "trusted" } else { "asked for" };
        [
            server.name,
            calls.into(),
            server.problem.map_or_else(|| tools.join(", "), |problem| format!("none: {problem}")),
        ]
    });
    Ok(terminal::print_table(["SERVER", "CALLS", "TOOLS"], rows)?)
}

fn pair(text: &str, separator: char) -> Result<(String, String), String> {
    let (name, value) = text.split_once(separator).ok_or_else(|| format!("write it as NAME{separator}VALUE"))?;
    Ok((name.trim().into(), value.trim().into()))
}
