//! `agentctl`: a thin client. Whatever outlives a command belongs to the daemon.

mod acp;
mod approval;
mod chat;
mod completions;
mod connection;
mod equipment;
mod follow;
mod gateway;
mod launch;
mod render;
mod setup;
mod stdin;
mod terminal;
mod verbs;
mod view;

use std::{env, io, process::ExitCode};

use agentd_protocol::{paths::Paths, rpc};
use anyhow::Result;
use clap::{
    CommandFactory, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};

const EXAMPLES: &str = "\
Examples:
  agentctl login
  agentctl
  agentctl send \"Fix the failing test\"
  git diff | agentctl send --continue \"Review this\"

Exit codes: 0 done, 1 failed, 2 usage or config, 3 login needed, 4 refused by the provider,
5 a limit was reached, 6 the answer breaks the schema, 130 cancelled.";

/// Send turns to agentd and follow them. The daemon is started when it is needed.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    #[command(flatten)]
    Conversation(verbs::Verb),
    #[command(flatten)]
    Equipment(equipment::Verb),
    #[command(flatten)]
    Gateway(gateway::Verb),
    #[command(flatten)]
    Editors(acp::Verb),
    #[command(flatten)]
    Setup(setup::Verb),
}

fn main() -> ExitCode {
    completions::serve();
    let chat = (env::args_os().len() == 1 && chat::is_possible()).then(|| "chat".into());
    let arguments = Arguments::try_parse_from(env::args_os().chain(chat)).unwrap_or_else(|mut error| {
        let first = env::args_os().nth(1).unwrap_or_default();
        let has_events = ["send", "resume", "attach"].iter().any(|verb| first == *verb);
        if error.use_stderr() && has_events && env::args_os().any(|argument| argument == "--json") {
            let error = rpc::RpcError::invalid(error.to_string().trim_end());
            render::for_output(true, None, render::Message::Known).fail(&error.into());
        }
        // Other agents take a prompt in place of a verb.
        if error.kind() == ErrorKind::InvalidSubcommand && first.to_string_lossy().contains(' ') {
            let tip = "to send that as a message, put `send` or `chat` before it";
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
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

/// With their arguments, which are otherwise made only for the verb that is run.
fn all_verbs() -> clap::Command {
    let mut command = Arguments::command();
    command.build();
    command
}

fn run(verb: Verb) -> Result<ExitCode> {
    let paths = &Paths::from_env()?;
    match verb {
        Verb::Conversation(verb) => verb.run(paths),
        Verb::Equipment(verb) => verb.run(paths),
        Verb::Gateway(verb) => verb.run(paths),
        Verb::Editors(verb) => verb.run(paths),
        Verb::Setup(verb) => verb.run(paths),
    }
}
