use std::{
    fs::{self, File},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::{
    method::{DaemonInfo, DaemonStatus, Stop},
    paths::Paths,
};
use anyhow::{Result, bail};
use clap::Subcommand;
use serde_json::json;

use crate::{
    connection::{Connection, Lost},
    terminal,
};

/// Longer than the daemon gives its turns.
const STOP_WAIT: Duration = Duration::from_secs(45);

#[derive(Subcommand)]
pub enum Arguments {
    /// Start the daemon, unless it is running
    Start,
    /// Stop the daemon; running turns end as interrupted
    Stop,
    /// Replace the daemon with the one on disk; running turns go on
    Restart,
    /// Describe the daemon, or fail if none runs
    Status {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the daemon's log
    Logs,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<ExitCode> {
    match arguments {
        Arguments::Start => match status(paths)? {
            Some(daemon) => terminal::note(&format!("agentd is running already, with pid {}", daemon.pid)),
            None => start(paths)?,
        },
        Arguments::Stop => terminal::note(if stop(paths, &Stop { restart: false })? {
            "agentd has stopped"
        } else {
            "agentd is not running"
        }),
        Arguments::Restart => {
            stop(paths, &Stop { restart: true })?;
            start(paths)?;
        }
        Arguments::Status { json } => {
            let daemon = status(paths)?;
            match (&daemon, json) {
                (Some(daemon), true) => terminal::print_json(daemon)?,
                (Some(daemon), false) => terminal::print(&terminal::harmless(&describe(daemon)))?,
                (None, true) => terminal::print_json(&json!({"pid": null}))?,
                (None, false) => terminal::note("agentd is not running"),
            }
            return Ok(if daemon.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Arguments::Logs => {
            for log in [paths.previous_log_file(), paths.log_file()].iter().filter(|log| log.exists()) {
                terminal::print(&terminal::harmless(&String::from_utf8_lossy(&fs::read(log)?)))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn start(paths: &Paths) -> Result<()> {
    let daemon = Connection::open(paths)?.call(&DaemonStatus {})?;
    terminal::note(&format!("agentd is running, with pid {}", daemon.pid));
    Ok(())
}

fn status(paths: &Paths) -> Result<Option<DaemonInfo>> {
    unless_lost(Connection::open_if_running(paths)?.map(|mut daemon| daemon.call(&DaemonStatus {})))
}

/// Returns once the daemon has let go of its lock, with whether there was one.
fn stop(paths: &Paths, request: &Stop) -> Result<bool> {
    let holder = || fs::read(paths.lock_file()).ok();
    let first_holder = holder();
    let was_running =
        unless_lost(Connection::open_if_running(paths)?.map(|mut daemon| daemon.call(request)))?.is_some();
    let deadline = Instant::now() + STOP_WAIT;
    // Another client may start the next daemon before the lock is ever seen free.
    while was_running
        && holder() == first_holder
        && File::open(paths.lock_file()).is_ok_and(|lock| lock.try_lock_shared().is_err())
    {
        if Instant::now() > deadline {
            bail!(
                "agentd has not stopped within {} s: its pid is in {}",
                STOP_WAIT.as_secs(),
                paths.lock_file().display()
            );
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(was_running)
}

fn unless_lost(answer: Option<Result<DaemonInfo>>) -> Result<Option<DaemonInfo>> {
    answer.filter(|answer| !answer.as_ref().is_err_and(|error| error.is::<Lost>())).transpose()
}

fn describe(daemon: &DaemonInfo) -> String {
    let DaemonInfo { pid, version, running_turns, .. } = daemon;
    let (uptime, socket) = (terminal::rough_duration(daemon.uptime_secs), daemon.socket.display());
    let outdated = if daemon.outdated { " (replaced on disk: `agentctl daemon restart` switches)" } else { "" };
    format!(
        "pid      {pid}\nversion  {version}{outdated}\nuptime   {uptime}\nturns    {running_turns} running\nsocket   {socket}\n"
    )
}
