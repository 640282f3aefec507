use std::{
    io::{self, IsTerminal, Read},
    process::ExitCode,
};

use agentd_protocol::{
    entry::Seq,
    method::{self, Target},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::turn::TurnOptions;
use crate::{connection, setup, terminal};

/// Half of a message, which leaves room for JSON's escapes.
const MAX_INPUT_BYTES: usize = agentd_protocol::MAX_MESSAGE_BYTES / 2;

/// Beside a prompt, more than this is a file. The daemon, which knows the window, includes it if it fits.
const MAX_JOINED_BYTES: usize = 32 << 10;

#[derive(Args)]
pub struct Arguments {
    /// The message. Piped input is added after it or, if large or not text, given as a file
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

pub fn run(paths: &Paths, mut arguments: Arguments) -> Result<ExitCode> {
    let text = message(&mut arguments).and_then(|text| lead_into_login(paths, &arguments).map(|()| Some(text)));
    let target = match arguments.conversation {
        Some(name) => Target::Named(name),
        None if arguments.latest => Target::Latest,
        None if arguments.ephemeral => Target::Ephemeral,
        None => Target::New,
    };
    arguments.turn.run(paths, target, text)
}

/// On a terminal, a first send signs in and then carries on. A script that is set up pays for no check.
fn lead_into_login(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let model = arguments.turn.model.as_deref();
    if !terminal::has_person() && (model.is_some() || paths.config_file().exists()) {
        return Ok(());
    }
    let exists = |name: &String| {
        connection::query(paths, &method::Read { conversation: name.clone(), from: Some(Seq::MAX) }).is_ok()
    };
    let has_own_model = model.is_none() && (arguments.latest || arguments.conversation.as_ref().is_some_and(exists));
    if has_own_model { Ok(()) } else { setup::ensure_login(paths, model) }
}

fn message(arguments: &mut Arguments) -> Result<String> {
    let input = if arguments.no_stdin || io::stdin().is_terminal() { String::new() } else { read_stdin(arguments)? };
    let parts: Vec<_> =
        [arguments.prompt.join(" "), input].into_iter().filter(|part| !part.trim().is_empty()).collect();
    if parts.is_empty() {
        bail!(RpcError::invalid("there is nothing to send: give a prompt, or pipe one in"));
    }
    Ok(parts.join("\n\n"))
}

fn read_stdin(arguments: &mut Arguments) -> Result<String> {
    let stdin = io::stdin();
    if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 })) == Ok(0) {
        terminal::note("waiting for stdin to close; pass -n to send without it");
    }
    let has_prompt = arguments.prompt.iter().any(|word| !word.trim().is_empty());
    let (limit, mut bytes) = (if has_prompt { MAX_JOINED_BYTES } else { MAX_INPUT_BYTES }, Vec::new());
    (&stdin).take(limit as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let problem = match () {
        () if bytes.len() > limit => format!("larger than {} MiB", MAX_INPUT_BYTES >> 20),
        () if text.contains('\0') => "not text".into(),
        () => return Ok(text.into_owned()),
    };
    if !has_prompt {
        bail!(RpcError::invalid(format!("stdin is {problem}: add a prompt, and it is given as a file")));
    }
    arguments.turn.equipment.add_piped(bytes.chain(stdin)).map(|()| String::new())
}
