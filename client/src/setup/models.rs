use std::process::ExitCode;

use agentd_protocol::{method::ListModels, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Only this provider's [default: every provider that is in use]
    provider: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { provider, json }: Arguments) -> Result<ExitCode> {
    let list = connection::query(paths, &ListModels { provider, env: connection::environment() })?;
    if json {
        terminal::print_json(&list.models)?;
    } else if !list.models.is_empty() {
        let rows = list.models.iter().map(|model| {
            [
                format!("{}/{}", model.provider, model.name),
                model.context_window.map_or("unknown".into(), |tokens| tokens.to_string()),
            ]
        });
        terminal::print_table(["MODEL", "WINDOW"], rows)?;
    } else if list.problems.is_empty() {
        terminal::note("there are no models: `agentctl login` adds a provider");
    }
    list.problems.iter().for_each(|problem| terminal::error(problem));
    Ok(if list.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
