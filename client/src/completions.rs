//! Completing conversations and models, in a shell and in the chat.

use std::{env, ffi::OsStr, io};

use agentd_protocol::{
    method::{List, ListModels},
    paths::Paths,
};
use anyhow::{Context, Result};
use clap::{Arg, Args, Command};
use clap_complete::{ArgValueCompleter, CompleteEnv, CompletionCandidate, env::Shells};

use crate::{connection, terminal};

/// A shell asks for completions by running this program with the variable set to its own name.
const VARIABLE: &str = "AGENTCTL_COMPLETE";

/// A value, and a few words on it.
pub type Choice = (String, String);

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish"])]
    shell: String,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (shells, program) = (Shells::builtins(), env::current_exe()?);
    let shell = shells.completer(&arguments.shell).context("this shell is not supported")?;
    Ok(shell.write_registration(VARIABLE, "agentctl", "agentctl", &program.to_string_lossy(), &mut io::stdout())?)
}

/// If a shell is asking, answers it and exits.
pub fn serve() {
    CompleteEnv::with_factory(|| crate::all_verbs().mut_subcommands(with_completers)).var(VARIABLE).complete();
}

/// The first argument of a verb that acts on one conversation.
pub fn conversation_argument(verb: &Command) -> Option<&Arg> {
    verb.get_positionals().next().filter(|argument| ["name", "conversation"].contains(&argument.get_id().as_str()))
}

pub fn conversations(paths: &Paths) -> Result<Vec<Choice>> {
    let listed = connection::query(paths, &List::default())?.into_iter();
    Ok(listed.map(|info| (info.name, format!("{:>6}  {}", terminal::age(info.updated), info.title))).collect())
}

pub fn models(paths: &Paths) -> Result<Vec<Choice>> {
    let listed = connection::query(paths, &ListModels { provider: None, env: connection::environment() })?.models;
    let window = |tokens: Option<u64>| tokens.map(|tokens| format!("{}k tokens", tokens / 1000)).unwrap_or_default();
    Ok(listed
        .into_iter()
        .map(|model| (format!("{}/{}", model.provider, model.name), window(model.context_window)))
        .collect())
}

fn with_completers(verb: Command) -> Command {
    let subject = conversation_argument(&verb).map(|argument| argument.get_id().clone());
    verb.mut_args(|argument| match argument.get_id().as_str() {
        "model" => argument.add(completer(models)),
        "conversation" | "names" => argument.add(completer(conversations)),
        _ if Some(argument.get_id()) == subject.as_ref() => argument.add(completer(conversations)),
        _ => argument,
    })
}

fn completer(load: fn(&Paths) -> Result<Vec<Choice>>) -> ArgValueCompleter {
    ArgValueCompleter::new(move |typed: &OsStr| {
        let choices = Paths::from_env().ok().and_then(|paths| load(&paths).ok()).unwrap_or_default();
        // A shell may put a value on the command line unquoted, and a provider names its models as it likes.
        let is_plain = |value: &str| value.chars().all(|c| c.is_alphanumeric() || "-_./:@+".contains(c));
        let matches =
            choices.into_iter().filter(|(value, _)| value.starts_with(&*typed.to_string_lossy()) && is_plain(value));
        matches
            .map(|(value, about)| CompletionCandidate::new(value).help(Some(terminal::harmless(about.trim()).into())))
            .collect()
    })
}
