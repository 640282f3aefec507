//! `process`: a command that is running in the background.

use std::time::Duration;

use agentd_protocol::prompt::Tool;
use serde::Deserialize;
use serde_json::json;
use tokio::{io::AsyncWriteExt, time::timeout};

use super::{Finished, Toolbox};

pub const NAME: &str = "process";

const DEFAULT_WAIT_MS: f64 = 1000.0;
const MAX_WAIT_MS: f64 = 600_000.0;

/// For a command that does not read its input.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
pub struct Arguments {
    id: u64,
    wait_ms: Option<f64>,
    stdin: Option<String>,
    close_stdin: Option<bool>,
    stop: Option<bool>,
}

pub fn definition() -> Tool {
    Tool {
        name: NAME.into(),
        description: "Get a process's new output once it exits or after wait_ms (default 1000). Can first write to it, or stop it.".into(),
        parameters: json!({
            "type": "object",
            "properties": {
                "id": {"type": "integer"},
                "wait_ms": {"type": "integer"},
                "stdin": {"type": "string"},
                "close_stdin": {"type": "boolean"},
                "stop": {"type": "boolean"},
            },
            "required": ["id"],
        }),
    }
}

pub async fn run(
    toolbox: &Toolbox<'_>,
    arguments: Arguments,
    mut on_output: impl FnMut(&str),
) -> Result<Finished, String> {
    let mut running = toolbox.workbench.background.take(arguments.id).await?;
    let problem = match (arguments.stdin.filter(|text| !text.is_empty()), &mut running.process.input) {
        (None, _) => None,
        (Some(_), None) => Some("it has no stdin; only a command started with `background` has"),
        (Some(text), Some(input)) => {
            let written = timeout(WRITE_TIMEOUT, input.write_all(text.as_bytes())).await;
            (!matches!(written, Ok(Ok(())))).then_some("it did not read all of the input")
        }
    };
    if arguments.close_stdin == Some(true) {
        running.process.input = None;
    }
    if arguments.stop == Some(true) {
        running.stop("stopped").await;
    }
    on_output(running.unread());
    let wait = Duration::from_millis(arguments.wait_ms.unwrap_or(DEFAULT_WAIT_MS).min(MAX_WAIT_MS) as u64);
    let finished = running.report(toolbox, Some(wait), toolbox.limits.default, on_output).await;
    Ok(problem.map(String::from).into_iter().fold(finished, Finished::with_note))
}
