//! The Agent Client Protocol on stdio, for editors.
//!
//! A session is a conversation, under the same name. The main thread takes the editor's messages in
//! order, and each session has a thread that follows its conversation.

mod bridge;
mod calls;
mod commands;
mod editor;
mod follower;
mod options;
mod prompt;
mod questions;
mod session;
mod updates;

use std::{
    env,
    io::{self, BufRead, Read},
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use agentd_protocol::{MAX_MESSAGE_BYTES, paths::Paths, rpc::RpcError};
use anyhow::Result;
use clap::Subcommand;
use serde_json::Value;

use self::bridge::Bridge;

#[derive(Subcommand)]
pub enum Verb {
    /// Speak the Agent Client Protocol on stdin and stdout, for Zed, JetBrains IDEs and other editors
    Acp {
        /// Run `agentctl login` instead. An editor can only add arguments to the command that it knows
        #[arg(long)]
        login: bool,
    },
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Acp { login: true } => Err(Command::new(env::current_exe()?).arg("login").exec().into()),
            Self::Acp { login: false } => serve(Bridge::new(paths)).map(|()| ExitCode::SUCCESS),
        }
    }
}

/// Returns when the editor closes stdin. Running turns belong to the daemon, and go on.
fn serve(mut bridge: Bridge) -> Result<()> {
    let mut input = io::stdin().lock();
    let refuse = |code, problem: String| editor::respond(&Value::Null, Err(RpcError::new(code, problem).into()));
    loop {
        let mut line = Vec::new();
        match input.by_ref().take(MAX_MESSAGE_BYTES as u64).read_until(b'\n', &mut line)? {
            0 => return Ok(()),
            MAX_MESSAGE_BYTES if !line.ends_with(b"\n") => {
                input.skip_until(b'\n')?;
                refuse(RpcError::INVALID_REQUEST, format!("a message may be {} MiB at most", MAX_MESSAGE_BYTES >> 20));
            }
            _ if line.trim_ascii().is_empty() => {}
            _ => match serde_json::from_slice(&line) {
                Ok(message) => bridge.take(message),
                Err(error) => refuse(RpcError::PARSE, format!("expected one JSON-RPC message a line: {error}")),
            },
        }
    }
}
