use std::{
    io::{self, IsTerminal, Read},
    os::fd::AsFd,
    process::ExitCode,
    time::Duration,
};

use agentd_protocol::{
    entry::Seq,
    method::{self, Target},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use clap::Args;

use super::turn::{Destination, TurnOptions};
use crate::{connection, setup, terminal};

/// Half of a message, which leaves room for JSON's escapes.
const MAX_INPUT_BYTES: usize = agentd_protocol::MAX_MESSAGE_BYTES / 2;

/// Beside a prompt, more than this is a file. The daemon, which knows the window, includes it if it fits.
const MAX_JOINED_BYTES: usize = 32 << 10;

#[derive(Args)]
pub struct Arguments {
    /// The message. Piped input is added after it or, if large or not text, given as a file
    prompt: Vec<String>,
    #[command(flatten)]
    destination: Destination,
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
    let text = message(&mut arguments);
    let target = if arguments.ephemeral { Target::Ephemeral } else { arguments.destination.target() };
    let model = arguments.turn.settings.model.as_deref();
    let text = text.and_then(|text| lead_into_login(paths, &target, model).map(|()| Some(text)));
    arguments.turn.run(paths, target, text)
}

/// On a terminal, a first send signs in and then carries on. A script that is set up pays for no check.
fn lead_into_login(paths: &Paths, target: &Target, model: Option<&str>) -> Result<()> {
    if !terminal::has_person() && (model.is_some() || paths.config_file().exists()) {
        return Ok(());
    }
    let has_own_model = match target {
        Target::Named(name) if model.is_none() => {
            connection::query(paths, &method::Read { conversation: name.clone(), from: Some(Seq::MAX) }).is_ok()
        }
        _ => model.is_none() && *target == Target::Latest,
    };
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
    if !connection::wait([stdin.as_fd()], Some(Duration::from_secs(1)))?[0] {
        terminal::note("waiting for stdin to close; pass -n to send without it");
    }
    let has_prompt = arguments.prompt.iter().any(|word| !word.trim().is_empty());
    let (limit, mut bytes) = (if has_prompt { MAX_JOINED_BYTES } else { MAX_INPUT_BYTES }, Vec::new());
    (&stdin).take(limit as u64 + 1).read_to_end(&mut bytes).context("cannot read stdin")?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let problem = match () {
        () if bytes.len() > limit => format!("larger than {} MiB", MAX_INPUT_BYTES >> 20),
        () if text.contains('\0') => "not text".into(),
        () => {
            if is_malformed {
                terminal::note("stdin is not all UTF-8, so the model gets \u{fffd} in places; `iconv` converts it");
            }
            return Ok(text.into_owned());
        }
    };
    if !has_prompt {
        bail!(RpcError::invalid(format!("stdin is {problem}: add a prompt, and it is given as a file")));
    }
    arguments.turn.settings.equipment.add_piped(bytes.chain(stdin)).map(|()| String::new())
}
