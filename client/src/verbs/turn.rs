//! What `send`, `resume` and `chat` share.

use std::{
    env,
    path::{self, Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use agentd_protocol::{
    entry::{GitAccess, Permits, SandboxMode, Terms},
    method::{Submit, Target},
    paths::{Paths, read_small_file},
    prompt::EFFORTS,
    rpc::RpcError,
};
use anyhow::{Context, Result};
use clap::{Args, value_parser};
use serde_json::{Value, json};

use crate::{
    connection,
    equipment::EquipmentOptions,
    follow::{Subject, follow},
    render::{self, Message, Renderer},
    terminal,
};

#[derive(Args)]
pub struct Destination {
    /// The conversation, which is created if absent
    #[arg(short, long, value_name = "NAME")]
    conversation: Option<String>,
    /// Go on in this folder's latest conversation
    #[arg(long = "continue", conflicts_with = "conversation")]
    latest: bool,
}

// clap would print a doc comment on a flattened struct in place of its verb's description.
#[derive(Args)]
pub struct TurnOptions {
    #[command(flatten)]
    pub settings: Settings,
    /// Answer with JSON that fits this JSON Schema, or exit with 6
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Run at most once: the same key again gives the first turn's result
    #[arg(long)]
    key: Option<String>,
    /// Print the conversation's name and return once the turn is on disk
    #[arg(long)]
    detach: bool,
    /// Print one JSON event a line; the last is turn_finished
    #[arg(long)]
    json: bool,
}

// The options that a chat takes too.
#[derive(Args, Default)]
pub struct Settings {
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
    /// Wait this long for an approval, a spent quota or a new login, rather than failing: 90s, 10m, 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// End the turn after this many replies of the model [default: 250]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
    /// End the turn this long after it starts: 90s, 10m, 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// How hard the model thinks in this turn
    #[arg(long, value_name = "LEVEL", value_parser = EFFORTS, ignore_case = true)]
    effort: Option<String>,
    /// Offer the model no tools, so that it only answers
    #[arg(long)]
    no_tools: bool,
    #[command(flatten)]
    pub equipment: EquipmentOptions,
}

impl Destination {
    pub fn target(self) -> Target {
        self.conversation.map_or(if self.latest { Target::Latest } else { Target::New }, Target::Named)
    }
}

impl TurnOptions {
    /// Starts a turn and shows it. A failure to get its message is reported like any other.
    pub fn run(self, paths: &Paths, target: Target, text: Result<Option<String>>) -> Result<ExitCode> {
        let name = if let Target::Named(name) = &target { Some(name.clone()) } else { None };
        let mut renderer = render::for_output(self.json, name, Message::Known);
        let ended = text.and_then(|text| self.submit(paths, target, text, &mut *renderer));
        ended.inspect_err(|error| renderer.fail(error))
    }

    fn submit(
        self,
        paths: &Paths,
        target: Target,
        text: Option<String>,
        renderer: &mut dyn Renderer,
    ) -> Result<ExitCode> {
        let mut submit = Submit {
            key: self.key.unwrap_or_else(fresh_key),
            target,
            text,
            follow: !self.detach,
            ..self.settings.into_submit()?
        };
        submit.terms.schema = self.schema.as_deref().map(read_schema).transpose()?;
        if submit.follow {
            return follow(paths, &Subject::Submit(&submit), renderer);
        }
        let receipt = connection::query(paths, &submit)?;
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

impl Settings {
    /// A request that still lacks its key, its target and its message.
    pub fn into_submit(self) -> Result<Submit> {
        Ok(Submit {
            model: self.model,
            equipment: self.equipment.wanted()?,
            workspace: self.workspace.map(path::absolute).transpose().context("cannot resolve -C")?,
            cwd: env::current_dir().ok(),
            sandbox: self.sandbox,
            permits: Permits {
                git: self.git,
                allow_hosts: self.allow_host,
                wait_secs: self.wait.map(|wait| wait.as_secs_f64().ceil() as u64),
            },
            terms: Terms {
                no_tools: self.no_tools,
                timeout_ms: self.timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX)),
                effort: self.effort.map(|effort| effort.to_lowercase()),
                ..Terms::default()
            },
            max_steps: self.max_steps,
            env: connection::environment(),
            umask: Some(connection::umask()),
            ..Submit::default()
        })
    }
}

pub fn fresh_key() -> String {
    format!("{}-{:032x}", std::process::id(), fastrand::u128(..))
}

fn read_schema(file: &Path) -> Result<Value, RpcError> {
    let problem = |problem| RpcError::invalid(format!("cannot use {} as a schema: {problem}", file.display()));
    let bytes = read_small_file(file).map_err(|error| problem(error.to_string()))?;
    let schema: Value = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|error| problem(format!("it is not JSON ({error})")))?;
    if schema.is_object() { Ok(schema) } else { Err(problem("it is not a JSON object".into())) }
}

fn parse_timeout(text: &str) -> Result<Duration> {
    Some(parse_duration(text)?).filter(|timeout| timeout.as_millis() > 0).context("leave it out for no limit")
}

/// A bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}
