//! `shell`: one command in the conversation's container.

use std::{sync::LazyLock, time::Duration};

use agentd_protocol::prompt::Tool;
use agentd_protocol::{approval::Subject, entry::SandboxMode};
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::json;

use super::{Finished, Toolbox, positive, running::Running};

pub const NAME: &str = "shell";

/// After this, a command with no timeout goes to the background, and the model decides whether to wait.
const PATIENCE: Duration = Duration::from_secs(30);

/// A small model has no `process` tool, so its commands cannot go to the background.
const LEAN_TIMEOUT_MS: u64 = 300_000;

/// Below this there is no room for the line that names what was omitted.
const MIN_OUTPUT_CHARS: usize = 64;

const NEEDS_WORKSPACE_MODE: &str = "--sandbox workspace";

#[derive(Deserialize)]
pub struct Arguments {
    command: String,
    timeout_ms: Option<f64>,
    max_output_length: Option<f64>,
    background: Option<bool>,
    outside_sandbox: Option<bool>,
}

pub fn definition() -> Tool {
    Tool {
        name: NAME.into(),
        description: "Run a bash command in a new shell in the workspace. Without timeout_ms, one that takes over 30 s goes on as a process.".into(),
        parameters: json!({
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout_ms": {"type": "integer"},
                "max_output_length": {"type": "integer", "description": "Characters of head and tail"},
                "background": {"type": "boolean", "description": "Return at once: for servers, and for input"},
                "outside_sandbox": {"type": "boolean", "description": "A last resort; the user is asked"},
            },
            "required": ["command"],
        }),
    }
}

pub async fn run(toolbox: &Toolbox<'_>, arguments: Arguments, on_output: impl FnMut(&str)) -> Result<Finished, String> {
    let Toolbox { workbench, policy, limits, .. } = toolbox;
    let (command, is_background) = (&arguments.command, arguments.background == Some(true));
    let is_let_out = arguments.outside_sandbox == Some(true) && policy.mode != SandboxMode::Off;
    let process = if is_let_out {
        ask(toolbox, Subject::OutsideSandbox { command: command.clone() }).await?;
        let (container, policy) = workbench.outside(policy).await.map_err(|error| format!("{error:#}"))?;
        container.spawn(&policy, command, is_background).await
    } else {
        workbench.container()?.spawn(policy, command, is_background).await
    };

    let timeout_ms = positive(arguments.timeout_ms).or(toolbox.is_lean.then_some(LEAN_TIMEOUT_MS));
    let patience = if is_background { Some(Duration::ZERO) } else { Some(PATIENCE).filter(|_| timeout_ms.is_none()) };
    let max_chars = positive(arguments.max_output_length)
        .map_or(limits.default, |chars| (chars as usize).min(limits.max).max(MIN_OUTPUT_CHARS));
    let running = Running::new(process.map_err(|error| format!("{error:#}"))?, timeout_ms);
    let finished = running.report(toolbox, patience, max_chars, on_output).await;
    let obstacle =
        if is_let_out || policy.mode == SandboxMode::Off { None } else { obstacle(toolbox, command, &finished).await };
    Ok(obstacle.into_iter().fold(finished, Finished::with_note))
}

/// A mount or a missing route gives the daemon no sign when it stops a command, so the output has to.
/// The command is never run again for the model, since part of it may have taken effect.
async fn obstacle(toolbox: &Toolbox<'_>, command: &str, finished: &Finished) -> Option<String> {
    static LOOPBACK_PORT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?:localhost|127\.0\.0\.1)(?::|/| port |\S* \S*,? port )(\d{2,5})\b"#)
            .expect("the pattern is valid")
    });
    let (output, policy) = (&finished.result.output, toolbox.policy);
    let has_failed = finished.result.exit_code? != 0;
    if let Some(line) = output.lines().find(|line| line.contains("Read-only file system")) {
        let is_git = (line.contains(".git/")
            || line.contains("repository database")
            || line.contains("unable to create temporary file"))
            && !policy.may_write_git;
        if is_git && policy.mode == SandboxMode::Workspace {
            return Some(
                ask(toolbox, Subject::Git)
                    .await
                    .map_or_else(|denial| denial, |()| "the user now allows git writes: run that part again".into()),
            );
        }
        let setting = if policy.mode == SandboxMode::ReadOnly {
            NEEDS_WORKSPACE_MODE
        } else {
            "`write` under [sandbox], but never for git's hooks or config"
        };
        return has_failed.then(|| format!("the sandbox allows no write there (the user can allow it with {setting})"));
    }

    let network = toolbox.workbench.container().ok()?.network.as_ref()?;
    if !(has_failed
        || ["onnection refused", "ECONNREFUSED", "Failed to connect"].iter().any(|sign| output.contains(sign)))
    {
        return None;
    }
    let mut ports = [command, output]
        .into_iter()
        .flat_map(|text| LOOPBACK_PORT.captures_iter(text))
        .filter_map(|found| found[1].parse().ok())
        .take(8);
    let port = ports.find(|port| network.could_bridge(*port))?;
    let tick = toolbox.workbench.approvals.tick();
    if network.ask_for_port(port).await {
        return Some(format!("the user now allows port {port} of their machine: run that part again"));
    }
    toolbox.workbench.approvals.denied_since(tick).pop().map(|denial| denial.to_string())
}

/// A read-only turn stays one, whatever was granted before.
pub async fn ask(toolbox: &Toolbox<'_>, subject: Subject) -> Result<(), String> {
    let approvals = &toolbox.workbench.approvals;
    let answer = match toolbox.policy.mode {
        SandboxMode::ReadOnly => Err(approvals.refuse(subject, NEEDS_WORKSPACE_MODE)),
        _ => approvals.ask(subject).await,
    };
    answer.map_err(|denial| denial.to_string())
}
