//! The verbs for logins and the daemon, a module each.

mod daemon;
mod login;
mod status;

use std::process::ExitCode;

use agentd_protocol::paths::Paths;
use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Verb {
    /// Store a provider's API key
    Login(login::Arguments),
    /// Show the default model and each provider's login
    Status(status::Arguments),
    /// Control the daemon
    #[command(subcommand)]
    Daemon(daemon::Arguments),
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Daemon(arguments) => return daemon::run(paths, &arguments),
            Self::Login(arguments) => login::run(paths, arguments),
            Self::Status(arguments) => status::run(paths, &arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
