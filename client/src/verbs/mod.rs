//! The verbs for turns and conversations, a module each.

mod attach;
mod cancel;
mod fork;
mod list;
mod resume;
mod rm;
mod send;
mod show;
mod turn;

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
            Self::Rm(arguments) => rm::run(paths, arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
