//! The tools that the model is offered. Whatever goes wrong in a call is a result for it to read.

mod capture;
mod edit;
mod lean;
mod mcp;
mod plan;
mod process;
mod recall;
mod running;
mod shell;
mod workbench;

use std::sync::{Arc, LazyLock};

use agentd_protocol::entry::{Call, ToolResult};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

pub use self::{shell::NAME as SHELL, workbench::Workbench};
use crate::{
    provider::{Model, Tools},
    sandbox::Policy,
    store::{Log, Searcher},
};

/// In an order that never changes, so that the provider's cache holds.
pub static DEFINITIONS: LazyLock<Tools> = LazyLock::new(|| {
    Tools::new(vec![
        shell::definition(),
        process::definition(),
        edit::definition(),
        plan::definition(),
        recall::definition(),
    ])
});

/// What the calls of one step have to work with.
pub struct Toolbox<'a> {
    /// Prepared, if a call [`needs_container`].
    pub workbench: &'a Workbench,
    pub policy: &'a Policy,
    pub log: &'a Arc<Log>,
    pub searcher: &'a Arc<Searcher>,
    pub limits: OutputLimits,
    pub cancel: &'a CancellationToken,
    /// Whether the model was offered the tools for small models.
    pub is_lean: bool,
}

/// In characters, for one result.
#[derive(Clone, Copy)]
pub struct OutputLimits {
    pub default: usize,
    /// The most that the model may ask for.
    pub max: usize,
}

#[derive(Default)]
pub struct Finished {
    pub result: ToolResult,
    /// Where the result holds only the head and tail of it.
    pub whole_output: Option<Bytes>,
}

pub fn definitions_for(model: &Model, is_compacted: bool) -> Tools {
    if model.is_lean() { lean::definitions(is_compacted) } else { DEFINITIONS.clone() }
}

pub fn needs_container(call: &Call) -> bool {
    [shell::NAME, process::NAME, edit::NAME, edit::WRITE].contains(&call.name.as_str())
}

impl Toolbox<'_> {
    pub async fn run(&self, call: &Call, on_output: impl FnMut(&str) + Send) -> Finished {
        let arguments = &call.arguments;
        let run = async {
            match call.name.as_str() {
                _ if self.cancel.is_cancelled() => Err("the turn was stopped first".into()),
                shell::NAME => shell::run(self, parse(arguments)?, on_output).await,
                process::NAME => process::run(self, parse(arguments)?, on_output).await,
                edit::NAME => edit::run(self, parse(arguments)?).await,
                edit::WRITE if self.is_lean => edit::write(self, parse(arguments)?).await,
                plan::NAME => plan::run(parse(arguments)?),
                recall::NAME => recall::run(self, parse(arguments)?).await,
                name => {
                    let servers = &self.workbench.mcp_servers;
                    let Some((server, tool)) = servers.route(name) else {
                        let names: Vec<_> =
                            DEFINITIONS.iter().map(|tool| tool.name.as_str()).chain(servers.names()).collect();
                        return Err(format!("there is no tool `{name}`; the tools are {}", names.join(", ")));
                    };
                    Box::pin(mcp::run(self, server, tool, parse(arguments)?)).await
                }
            }
        };
        match run.await {
            Ok(Finished { result, whole_output }) => Finished {
                result: ToolResult { call_id: call.id.clone(), name: call.name.clone(), ..result },
                whole_output,
            },
            Err(problem) => Finished {
                result: not_run(call, &crate::text::shorten(&problem, self.limits.default)),
                whole_output: None,
            },
        }
    }
}

impl Finished {
    fn saying(output: &str) -> Self {
        Self { result: ToolResult { output: output.to_owned(), ..ToolResult::default() }, whole_output: None }
    }

    fn with_note(mut self, note: String) -> Self {
        self.result.note = Some(self.result.note.map(|first| format!("{first}; {note}")).unwrap_or(note));
        self
    }
}

pub fn not_run(call: &Call, reason: &str) -> ToolResult {
    ToolResult {
        call_id: call.id.clone(),
        name: call.name.clone(),
        note: Some(format!("not run: {reason}")),
        ..ToolResult::default()
    }
}

fn parse<T: DeserializeOwned>(arguments: &str) -> Result<T, String> {
    let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
    serde_json::from_str(arguments).map_err(|error| format!("invalid arguments: {error}"))
}

/// Models write numbers as `1000.0` too, and 0 for one that they do not mean.
fn positive(number: Option<f64>) -> Option<u64> {
    number.filter(|number| *number >= 1.0).map(|number| number as u64)
}
