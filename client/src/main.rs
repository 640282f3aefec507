//! `agentctl`: a thin client. Whatever outlives a command belongs to the daemon.

mod connection;
mod follow;
mod launch;
mod render;
mod terminal;
mod verbs;

use std::{io, process::ExitCode};

use agentd_protocol::{paths::Paths, rpc};
use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::verbs::*;

const EXAMPLES: &str = "\
Examples:
  agentctl login openai --with-key
  agentctl send -m openai/gpt-5.5 \"Fix the failing test\"
  git diff | agentctl send --continue \"Review this\"

Exit codes: 0 done, 1 failed, 2 usage or config, 3 login needed, 4 refused by the provider,
5 a limit was reached, 130 cancelled.";

/// Send turns to agentd and follow them. The daemon is started when it is needed.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Run one turn and print its answer
    Send(send::Arguments),
    /// Follow a conversation's turn to its end; leaving only detaches
    Attach(attach::Arguments),
    /// Cancel a conversation's running and queued turns
    Cancel(cancel::Arguments),
    /// Continue a turn that did not finish
    Resume(resume::Arguments),
    /// List the conversations, newest first
    List(list::Arguments),
    /// Print a conversation's whole log
    Show(show::Arguments),
    /// Start a conversation from another one's history, and print its name
    Fork(fork::Arguments),
    /// Delete conversations, with their output and files
    Rm(rm::Arguments),
    /// Store a provider's API key
    Login(login::Arguments),
    /// Show the default model and each provider's login
    Status(status::Arguments),
    /// Control the daemon
    #[command(subcommand)]
    Daemon(daemon::Arguments),
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        let has = |word| std::env::args_os().any(|argument| argument == word);
        if error.use_stderr() && has("send") && has("--json") {
            let error = rpc::RpcError::invalid(error.to_string().trim_end());
            render::print_failure_event(None, &error.into());
        }
        error.exit()
    });
    match run(arguments.verb) {
        Ok(code) => code,
        // The reader has seen enough, as `head` does.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            terminal::error(&format!("{error:#}"));
            rpc::status_of(error.chain()).exit_code().into()
        }
    }
}

fn run(verb: Verb) -> Result<ExitCode> {
    let paths = &Paths::from_env()?;
    match verb {
        Verb::Send(arguments) => return send::run(paths, arguments),
        Verb::Attach(arguments) => return attach::run(paths, &arguments),
        Verb::Resume(arguments) => return resume::run(paths, arguments),
        Verb::Daemon(arguments) => return daemon::run(paths, &arguments),
        Verb::Cancel(arguments) => cancel::run(paths, arguments),
        Verb::List(arguments) => list::run(paths, &arguments),
        Verb::Show(arguments) => show::run(paths, &arguments),
        Verb::Fork(arguments) => fork::run(paths, arguments),
        Verb::Rm(arguments) => rm::run(paths, arguments),
        Verb::Login(arguments) => login::run(paths, arguments),
        Verb::Status(arguments) => status::run(paths, &arguments),
    }
    .map(|()| ExitCode::SUCCESS)
}
