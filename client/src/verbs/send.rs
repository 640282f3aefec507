use std::{
    env,
    io::{self, IsTerminal, Read},
    path::{self, PathBuf},
    process::ExitCode,
};

use agentd_protocol::{
    entry::SandboxMode,
    method::{Submit, Target},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use clap::{Args, value_parser};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::Mode,
    process::umask,
};
use serde_json::json;

use crate::{
    connection::{self, Connection},
    follow::{Subject, follow},
    render::Renderer,
    terminal,
};

/// Half of a message, which leaves room for JSON's escapes.
const MAX_INPUT_BYTES: usize = agentd_protocol::MAX_MESSAGE_BYTES / 2;

#[derive(Args)]
pub struct Arguments {
    /// The message. Piped input is added after it
    prompt: Vec<String>,
    /// Send to this conversation, which is created if absent
    #[arg(short, long, value_name = "NAME")]
    conversation: Option<String>,
    /// Send to this folder's latest conversation
    #[arg(long = "continue", conflicts_with = "conversation")]
    latest: bool,
    /// Keep nothing once the turn has ended
    #[arg(long, conflicts_with_all = ["conversation", "latest", "detach", "key"])]
    ephemeral: bool,
    /// Do not read stdin
    #[arg(short, long)]
    no_stdin: bool,
    #[command(flatten)]
    turn: TurnOptions,
}

/// The options of any verb that starts a turn.
#[derive(Args)]
pub struct TurnOptions {
    /// The model, which stays with the conversation
    #[arg(short, long, value_name = "PROVIDER/MODEL")]
    model: Option<String>,
    /// The workspace, which stays with the conversation [default: this folder]
    #[arg(short = 'C', long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// What commands may do in this turn: read-only, workspace or off
    #[arg(long, value_name = "MODE")]
    sandbox: Option<SandboxMode>,
    /// End the turn after this many replies of the model [default: 250]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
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

pub fn run(paths: &Paths, arguments: Arguments) -> Result<ExitCode> {
    let text = message(&arguments).map(Some);
    let target = match arguments.conversation {
        Some(name) => Target::Named(name),
        None if arguments.latest => Target::Latest,
        None if arguments.ephemeral => Target::Ephemeral,
        None => Target::New,
    };
    arguments.turn.run(paths, target, text)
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

fn message(arguments: &Arguments) -> Result<String> {
    let input = if arguments.no_stdin || io::stdin().is_terminal() { String::new() } else { read_stdin()? };
    let parts: Vec<_> =
        [arguments.prompt.join(" "), input].into_iter().filter(|part| !part.trim().is_empty()).collect();
    if parts.is_empty() {
        bail!(RpcError::invalid("there is nothing to send: give a prompt, or pipe one in"));
    }
    Ok(parts.join("\n\n"))
}

fn read_stdin() -> Result<String> {
    let stdin = io::stdin();
    if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 })) == Ok(0) {
        terminal::note("waiting for stdin to close; pass -n to send without it");
    }
    let mut bytes = Vec::new();
    stdin.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let problem = match () {
        () if bytes.len() > MAX_INPUT_BYTES => format!("larger than {} MiB", MAX_INPUT_BYTES >> 20),
        () if text.contains('\0') => "not text".into(),
        () => return Ok(text.into_owned()),
    };
    bail!(RpcError::invalid(format!(
        "stdin is {problem}: put it in a file in the workspace, and name that in the prompt"
    )))
}
