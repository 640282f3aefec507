//! `shell`: one command in the conversation's container.

use std::time::Duration;

use agentd_protocol::entry::ToolResult;
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::{Finished, Toolbox, capture::Capture, parse_arguments};
use crate::{provider::Tool, text};

pub const NAME: &str = "shell";

const DEFAULT_TIMEOUT_MS: u64 = 10 * 60 * 1000;

/// Below this there is no room for the line that names what was omitted.
const MIN_OUTPUT_CHARS: usize = 64;

/// Models write numbers as `1000.0` too.
#[derive(Deserialize)]
struct Arguments {
    command: String,
    timeout_ms: Option<f64>,
    max_output_length: Option<f64>,
}

pub fn definition() -> Tool {
    Tool {
        name: NAME,
        description: "Run a bash command in the workspace and get its output. Each call is a new shell with no stdin.",
        parameters: json!({
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout_ms": {"type": "integer", "description": format!("Default {DEFAULT_TIMEOUT_MS}")},
                "max_output_length": {"type": "integer", "description": "Characters. Longer output is cut to its head and tail"},
            },
            "required": ["command"],
        }),
    }
}

pub async fn run(toolbox: &Toolbox<'_>, arguments: &str, mut on_output: impl FnMut(&str)) -> Result<Finished, String> {
    let arguments: Arguments = parse_arguments(arguments)?;
    let container = toolbox.container.ok_or("there is no container")?;
    let positive = |number: Option<f64>| number.filter(|number| *number >= 1.0);
    let timeout_ms = positive(arguments.timeout_ms).map_or(DEFAULT_TIMEOUT_MS, |ms| ms as u64);
    let max_chars = positive(arguments.max_output_length)
        .map_or(toolbox.limits.default, |chars| (chars as usize).min(toolbox.limits.max).max(MIN_OUTPUT_CHARS));

    let mut capture = Capture::new();
    let mut stopped = None;
    let stop = async {
        stopped = Some(tokio::select! {
            () = sleep(Duration::from_millis(timeout_ms)) => format!("timed out after {timeout_ms} ms, and was stopped"),
            () = toolbox.cancel.cancelled() => "cancelled, and stopped before it finished".to_owned(),
        });
    };
    let exit = container.run(toolbox.policy, &arguments.command, |bytes| on_output(capture.push(bytes)), stop).await;

    let (exit_code, note) = match exit {
        Err(error) => (None, Some(format!("{error:#}"))),
        Ok(_) if stopped.is_some() => (None, stopped),
        Ok(exit) if exit.left_running.is_empty() => (Some(exit.code), None),
        Ok(exit) => {
            let names = text::one_line(&exit.left_running.join(", "), 200);
            (Some(exit.code), Some(format!("still running in the background, with further output discarded: {names}")))
        }
    };
    let captured = capture.finish(max_chars);
    Ok(Finished {
        result: ToolResult {
            output: captured.shown,
            omitted_bytes: captured.omitted_bytes,
            exit_code,
            note,
            ..ToolResult::default()
        },
        whole_output: captured.whole.map(Into::into),
    })
}
