//! The verbs for logins and the daemon, a module each.

mod apparmor;
mod daemon;
mod dialog;
mod doctor;
mod login;
mod logout;
mod models;
mod status;
mod token;

use std::process::ExitCode;

use agentd_protocol::paths::Paths;
use anyhow::Result;
use clap::Subcommand;

pub use self::login::ensure_login;

#[derive(Subcommand)]
pub enum Verb {
    /// Sign in to a provider, or set up a local model
    Login(Box<login::Arguments>),
    /// Delete a login, and revoke it at its provider
    Logout(logout::Arguments),
    /// Print a fresh token of a provider, for another tool
    Token(token::Arguments),
    /// Show the default model and each provider's login
    Status(status::Arguments),
    /// List the models and their context windows
    Models(models::Arguments),
    /// Check the daemon, the config, the store, the sandbox and each login
    Doctor(doctor::Arguments),
    /// Control the daemon
    #[command(subcommand)]
    Daemon(daemon::Arguments),
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Daemon(arguments) => return daemon::run(paths, &arguments),
            Self::Doctor(arguments) => return doctor::run(paths, &arguments),
            Self::Models(arguments) => return models::run(paths, arguments),
            Self::Login(arguments) => login::run(paths, *arguments),
            Self::Logout(arguments) => logout::run(paths, arguments),
            Self::Token(arguments) => token::run(paths, arguments),
            Self::Status(arguments) => status::run(paths, &arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
