//! `agentd`: one daemon for each user, which owns the logins, the conversations and their sandboxes.
//!
//! A module uses only those that ARCHITECTURE.md lists below it.

mod approval;
mod auth;
mod config;
mod context;
mod conversation;
mod dialog;
mod files;
mod http;
mod onboarding;
mod provider;
mod sandbox;
mod server;
mod snapshot;
mod store;
mod text;
mod tools;

use std::{io::Write, process::ExitCode};

use agentd_protocol::rpc;
use clap::{Parser, Subcommand};

use crate::server::Launch;

/// Runs the daemon in the foreground. agentctl starts it by itself when it is needed.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    role: Option<Role>,
}

/// The ways in which the program is run by our own.
#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Background,
    #[command(hide = true, name = sandbox::init::SUBCOMMAND)]
    ContainerInit,
}

fn main() -> ExitCode {
    let result = match Arguments::parse().role {
        None => server::run(Launch::Foreground),
        Some(Role::Background) => server::run(Launch::Background),
        Some(Role::ContainerInit) => sandbox::init::run(),
    };
    result.map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "{error:#}");
            rpc::status_of(error.chain()).exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}
