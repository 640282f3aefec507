use std::{
    fs::{self, File},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::{
    method::{DaemonInfo, DaemonStatus, GatewayStatus, Stop},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, bail};
use clap::Subcommand;
use serde_json::json;

use super::service::Service;
use crate::{
    connection::{self, Connection, Lost},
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
    /// Have systemd start the daemon when it is needed, and again after a crash
    Install,
    /// Remove the systemd service; running turns go on
    Uninstall,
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
        Arguments::Install => install(paths)?,
        Arguments::Uninstall => {
            let service = Service::of(paths)?;
            if !service.is_installed() {
                bail!(RpcError::invalid("the service is not installed"));
            }
            between_daemons(paths, || service.uninstall())?;
        }
        Arguments::Logs => {
            for log in [paths.previous_log_file(), paths.log_file()].iter().filter(|log| log.exists()) {
                terminal::print(&terminal::harmless(&String::from_utf8_lossy(&fs::read(log)?)))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn install(paths: &Paths) -> Result<()> {
    let (service, gateway) = (Service::of(paths)?, connection::query(paths, &GatewayStatus {})?);
    service.install(gateway.url.and_then(|url| url.rsplit(':').next()?.parse().ok()))?;
    between_daemons(paths, || service.listen())?;
    let lingering = service.check_lingering();
    terminal::note(&lingering.detail);
    Ok(())
}

/// Restarts the daemon, and does `work` while there is none.
fn between_daemons(paths: &Paths, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let lock = File::options().create(true).append(true).open(paths.lock_file())?;
    // A client whose turn is running starts the next daemon at once, unless the lock is taken first.
    while lock.try_lock().is_err() {
        stop(paths, &Stop { restart: true })?;
    }
    let done = work();
    drop(lock);
    done.and(start(paths))
}

/// systemd's socket takes a connection even with no daemon, and starts one for it.
fn connect_if_running(paths: &Paths) -> Result<Option<Connection>> {
    if is_locked(paths) { Connection::open_if_running(paths) } else { Ok(None) }
}

fn is_locked(paths: &Paths) -> bool {
    File::open(paths.lock_file()).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

fn start(paths: &Paths) -> Result<()> {
    let daemon = Connection::open(paths)?.call(&DaemonStatus {})?;
    terminal::note(&format!("agentd is running, with pid {}", daemon.pid));
    Ok(())
}

fn status(paths: &Paths) -> Result<Option<DaemonInfo>> {
    unless_lost(connect_if_running(paths)?.map(|mut daemon| daemon.call(&DaemonStatus {})))
}

/// Returns once the daemon has let go of its lock, with whether there was one.
pub(super) fn stop(paths: &Paths, request: &Stop) -> Result<bool> {
    let holder = || fs::read(paths.lock_file()).ok();
    let first_holder = holder();
    let was_running = unless_lost(connect_if_running(paths)?.map(|mut daemon| daemon.call(request)))?.is_some();
    let deadline = Instant::now() + STOP_WAIT;
    // Another client may start the next daemon before the lock is ever seen free.
    while was_running && holder() == first_holder && is_locked(paths) {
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
