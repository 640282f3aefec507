//! The tools that the model is offered. Whatever goes wrong in a call is a result for it to read.

mod capture;
mod shell;

use std::sync::LazyLock;

use agentd_protocol::entry::{Call, ToolResult};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::{
    provider::Tool,
    sandbox::{Container, Policy},
};

/// In an order that never changes, so that the provider's cache holds.
pub static DEFINITIONS: LazyLock<Vec<Tool>> = LazyLock::new(|| vec![shell::definition()]);

/// What the calls of one step have to work with.
pub struct Toolbox<'a> {
    /// Present if a call [`needs_container`].
    pub container: Option<&'a Container>,
    pub policy: &'a Policy,
    pub limits: OutputLimits,
    pub cancel: &'a CancellationToken,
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

pub fn needs_container(call: &Call) -> bool {
    call.name == shell::NAME
}

impl Toolbox<'_> {
    pub async fn run(&self, call: &Call, on_output: impl FnMut(&str)) -> Finished {
        let finished = match call.name.as_str() {
            _ if self.cancel.is_cancelled() => Err("the turn was stopped first".into()),
            shell::NAME => shell::run(self, &call.arguments, on_output).await,
            unknown => {
                let names: Vec<_> = DEFINITIONS.iter().map(|tool| tool.name).collect();
                Err(format!("there is no tool `{unknown}`; the tools are {}", names.join(", ")))
            }
        };
        let mut finished =
            finished.unwrap_or_else(|problem| Finished { result: not_run(call, &problem), whole_output: None });
        finished.result.call_id.clone_from(&call.id);
        finished
    }
}

pub fn not_run(call: &Call, reason: &str) -> ToolResult {
    ToolResult { call_id: call.id.clone(), note: Some(format!("not run: {reason}")), ..ToolResult::default() }
}

fn parse_arguments<T: DeserializeOwned>(arguments: &str) -> Result<T, String> {
    let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
    serde_json::from_str(arguments).map_err(|error| format!("invalid arguments: {error}"))
}
