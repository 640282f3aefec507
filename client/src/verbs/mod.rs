//! The verbs for turns and conversations, a module each.

mod attach;
mod cancel;
mod compact;
pub mod context;
mod diff;
mod export;
mod fork;
mod grants;
mod import;
mod list;
mod pin;
mod prune;
mod rename;
mod requests;
mod resume;
mod rm;
mod search;
mod send;
mod show;
mod steer;
pub mod turn;
mod undo;

use std::process::ExitCode;

use agentd_protocol::paths::Paths;
use anyhow::Result;
use clap::Subcommand;

use crate::{chat, completions};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run one turn and print its answer
    #[command(after_help = "Examples:
  agentctl send \"Fix the failing test\"
  git diff | agentctl send -c review --no-tools \"Review this\"
  agentctl send --schema verdict.json --timeout 5m \"Is it safe?\" | jq .safe
  agentctl send --detach --key \"nightly-$(date +%F)\" \"Update the dependencies\"")]
    Send(Box<send::Arguments>),
    /// Talk in the terminal; a bare `agentctl` does this too
    #[command(after_help = "Examples:
  agentctl chat --continue
  agentctl chat -c review --sandbox read-only \"Explain this project\"

/help in the chat lists its keys and commands.")]
    Chat(Box<chat::Arguments>),
    /// Follow a conversation's turn to its end; leaving only detaches
    Attach(attach::Arguments),
    /// Tell a running turn something, which the model gets at its next step
    #[command(after_help = "Examples:
  agentctl steer review \"Leave the tests alone\"")]
    Steer(steer::Arguments),
    /// Cancel a conversation's running and queued turns
    Cancel(cancel::Arguments),
    /// Continue a turn that did not finish
    Resume(Box<resume::Arguments>),
    /// List the conversations, newest first
    #[command(after_help = "Examples:
  agentctl list --limit 10
  agentctl list --json | jq -r '.[] | select(.status == \"failed\").name'")]
    List(list::Arguments),
    /// Print a conversation's whole log
    Show(show::Arguments),
    /// Start a conversation from another one's history, and print its name
    #[command(after_help = "Examples:
  agentctl fork review second-try --at 12")]
    Fork(fork::Arguments),
    /// Give a conversation another name
    Rename(rename::Arguments),
    /// Print a conversation as JSON Lines or Markdown
    #[command(after_help = "Examples:
  agentctl export review > review.jsonl
  agentctl export review --format markdown > review.md")]
    Export(export::Arguments),
    /// Make a conversation of an export, and print its name
    #[command(after_help = "Examples:
  agentctl import review.jsonl review
  ssh desk agentctl export review | agentctl import -")]
    Import(import::Arguments),
    /// Delete conversations, with their output and files
    Rm(rm::Arguments),
    /// Erase what was deleted from the disk, and return its space
    #[command(after_help = "Examples:
  agentctl prune --older-than 30d --dry-run
  agentctl rm leaked && agentctl prune")]
    Prune(prune::Arguments),
    /// Search all that was said and printed, in every conversation
    Search(search::Arguments),
    /// Show what a turn changed in the workspace
    Diff(diff::Arguments),
    /// Take back what a turn changed in the workspace
    Undo(undo::Arguments),
    /// Show what fills a conversation's window
    Context(context::Arguments),
    /// Compact a conversation now
    Compact(compact::Arguments),
    /// Keep a rule in a conversation word for word, or list those that are kept
    #[command(after_help = "Examples:
  agentctl pin review \"Never edit the migrations\"")]
    Pin(pin::Arguments),
    /// List or revoke the approvals that outlast their turn
    Grants(grants::Arguments),
    /// Print the script that completes verbs, conversations and models in a shell
    #[command(after_help = "Examples:
  source <(agentctl completions bash)    # in ~/.bashrc
  source <(agentctl completions zsh)     # in ~/.zshrc
  agentctl completions fish | source     # in config.fish")]
    Completions(completions::Arguments),
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Send(arguments) => return send::run(paths, *arguments),
            Self::Attach(arguments) => return attach::run(paths, &arguments),
            Self::Resume(arguments) => return resume::run(paths, *arguments),
            Self::Cancel(arguments) => cancel::run(paths, arguments),
            Self::List(arguments) => list::run(paths, &arguments),
            Self::Show(arguments) => show::run(paths, &arguments),
            Self::Fork(arguments) => fork::run(paths, arguments),
            Self::Search(arguments) => search::run(paths, arguments),
            Self::Diff(arguments) => diff::run(paths, arguments),
            Self::Undo(arguments) => undo::run(paths, arguments),
            Self::Context(arguments) => context::run(paths, arguments),
            Self::Compact(arguments) => compact::run(paths, arguments),
            Self::Pin(arguments) => pin::run(paths, arguments),
            Self::Grants(arguments) => grants::run(paths, arguments),
            Self::Steer(arguments) => steer::run(paths, arguments),
            Self::Rename(arguments) => rename::run(paths, arguments),
            Self::Export(arguments) => export::run(paths, arguments),
            Self::Import(arguments) => import::run(paths, arguments),
            Self::Prune(arguments) => prune::run(paths, arguments),
            Self::Chat(arguments) => chat::run(paths, *arguments),
            Self::Completions(arguments) => completions::run(&arguments),
            Self::Rm(arguments) => rm::run(paths, arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
