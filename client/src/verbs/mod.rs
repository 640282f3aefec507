//! The verbs for turns and conversations, a module each.

mod attach;
mod cancel;
mod compact;
mod context;
mod diff;
mod fork;
mod grants;
mod list;
mod pin;
mod resume;
mod rm;
mod search;
mod send;
mod show;
mod turn;
mod undo;

use std::process::ExitCode;

use agentd_protocol::paths::Paths;
use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Verb {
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
    Pin(pin::Arguments),
    /// List or revoke the approvals that outlast their turn
    Grants(grants::Arguments),
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Send(arguments) => return send::run(paths, arguments),
            Self::Attach(arguments) => return attach::run(paths, &arguments),
            Self::Resume(arguments) => return resume::run(paths, arguments),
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
            Self::Rm(arguments) => rm::run(paths, arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
