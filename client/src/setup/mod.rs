//! The verbs for logins and the daemon, a module each.

mod apparmor;
mod daemon;
mod dialog;
mod doctor;
mod login;
mod logout;
mod man;
mod models;
mod probe;
mod service;
mod status;
mod token;
mod usage;

use std::{path::PathBuf, process::ExitCode};

use agentd_protocol::paths::Paths;
use anyhow::Result;
use clap::Subcommand;

pub use self::login::ensure_login;

#[derive(Subcommand)]
#[command(defer = true)]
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
    /// Total the tokens and cache hits by day and model
    Usage(usage::Arguments),
    /// Measure how well models hold the agent loop, and recommend their quirks
    Probe(probe::Arguments),
    /// Check the daemon, the config, the store, the sandbox and each login
    Doctor(doctor::Arguments),
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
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
            Self::Probe(arguments) => probe::run(paths, arguments),
            Self::Man { folder } => man::run(&folder),
            Self::Login(arguments) => login::run(paths, *arguments),
            Self::Logout(arguments) => logout::run(paths, arguments),
            Self::Token(arguments) => token::run(paths, arguments),
            Self::Usage(arguments) => usage::run(paths, &arguments),
            Self::Status(arguments) => status::run(paths, &arguments),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
