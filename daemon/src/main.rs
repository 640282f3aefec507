//! `agentd`: one daemon for each user, which owns the logins, the conversations and their sandboxes.
//!
//! A module uses only those that ARCHITECTURE.md lists below it.

mod approval;
mod auth;
mod clock;
mod config;
mod context;
mod conversation;
mod dialog;
mod equipment;
mod files;
mod gateway;
mod http;
mod onboarding;
mod probe;
mod provider;
mod sandbox;
mod server;
mod snapshot;
mod store;
mod tables;
mod text;
mod tools;

use std::{env, io::Write, path::Path, process::ExitCode};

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
    #[command(hide = true)]
    Repair,
    #[command(hide = true, name = sandbox::init::SUBCOMMAND)]
    ContainerInit,
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "{error:#}");
            rpc::status_of(error.chain()).exit_code().into()
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> anyhow::Result<()> {
    if env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(tables::PROGRAM)) {
        return tables::run();
    }
    match Arguments::parse().role {
        None => server::run(Launch::Foreground),
        Some(Role::Background) => server::run(Launch::Background),
        Some(Role::Repair) => server::repair_store(),
        Some(Role::ContainerInit) => sandbox::init::run(),
    }
}
