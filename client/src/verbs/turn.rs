//! What `send` and `resume` share.

use std::{
    env,
    path::{self, PathBuf},
    process::ExitCode,
    time::Duration,
};

use agentd_protocol::{
    entry::{GitAccess, Permits, SandboxMode},
    method::{Submit, Target},
    paths::Paths,
};
use anyhow::{Context, Result};
use clap::{Args, value_parser};
use rustix::{fs::Mode, process::umask};
use serde_json::json;

use crate::{
    connection::{self, Connection},
    follow::{Subject, follow},
    render::Renderer,
    terminal,
};

/// The options of any verb that starts a turn.
#[derive(Args)]
pub struct TurnOptions {
    /// The model, which stays with the conversation
    #[arg(short, long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    /// The workspace, which stays with the conversation [default: this folder]
    #[arg(short = 'C', long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// What commands may do in this turn: read-only, workspace or off
    #[arg(long, value_name = "MODE")]
    sandbox: Option<SandboxMode>,
    /// Let this turn write to the git repository, though never to its hooks or config: read or write
    #[arg(long, value_name = "ACCESS")]
    git: Option<GitAccess>,
    /// Let this turn's commands reach a host: example.org, *.example.org, localhost:5432 or @packages
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// With nobody to ask for an approval, wait this long for somebody to attach: 90s, 10m, 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// End the turn after this many replies of the model [default: 250]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
    /// Run at most once: the same key again gives the first turn's result
    #[arg(long)]
    key: Option<String>,
    /// Print the conversation's name and return once the turn is on disk
    #[arg(long)]
    pub detach: bool,
    /// Print one JSON event a line; the last is turn_finished
    #[arg(long)]
    pub json: bool,
}

impl TurnOptions {
    /// Starts a turn and shows it. A failure to get its message is reported like any other.
    pub fn run(self, paths: &Paths, target: Target, text: Result<Option<String>>) -> Result<ExitCode> {
        let name = if let Target::Named(name) = &target { Some(name.clone()) } else { None };
        let mut renderer = Renderer::new(self.json, name);
        let ended = text.and_then(|text| self.submit(paths, target, text, &mut renderer));
        ended.inspect_err(|error| renderer.fail(error))
    }

    fn submit(self, paths: &Paths, target: Target, text: Option<String>, renderer: &mut Renderer) -> Result<ExitCode> {
        let submit = Submit {
            key: self.key.unwrap_or_else(|| format!("{}-{:032x}", std::process::id(), fastrand::u128(..))),
            target,
            text,
            model: self.model,
            workspace: self.workspace.map(path::absolute).transpose().context("cannot resolve -C")?,
            cwd: env::current_dir().ok(),
            sandbox: self.sandbox,
            permits: Permits {
                git: self.git,
                allow_hosts: self.allow_host,
                wait_secs: self.wait.map(|wait| wait.as_secs_f64().ceil() as u64),
            },
            max_steps: self.max_steps,
            env: connection::environment(),
            // It can be read only by setting it, and this process creates no file.
            umask: Some(umask(Mode::from_raw_mode(0o077)).bits() as _),
            follow: !self.detach,
        };
        if submit.follow {
            return follow(paths, &Subject::Submit(&submit), renderer);
        }
        let receipt = Connection::open(paths)?.call(&submit)?;
        if self.json {
            terminal::print_json(
                &json!({"type": "turn_accepted", "conversation": receipt.conversation, "turn": receipt.turn}),
            )?;
        } else {
            terminal::print(&format!("{}\n", receipt.conversation))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}
