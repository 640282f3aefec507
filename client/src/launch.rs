//! Starting the daemon, so that nothing about it depends on who did.

use std::{
    env,
    ffi::OsString,
    io::Read,
    path::PathBuf,
    process::{Command, Stdio},
};

use agentd_protocol::{
    paths::{self, Paths},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};

/// Returns once a daemon listens, which may be one that another client started at the same moment.
pub fn start_daemon(paths: &Paths) -> Result<()> {
    let program = find_daemon()?;
    let mut command = Command::new(&program);
    command.arg("background").current_dir("/").env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
    command.envs(daemon_variables(paths).into_iter().filter(|(_, value)| !value.is_empty()));
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut daemon = spawned.with_context(|| format!("cannot run {}", program.display()))?;

    let mut complaint = String::new();
    daemon.stderr.take().map(|mut stderr| stderr.read_to_string(&mut complaint)).transpose()?;
    if !complaint.is_empty() {
        let code = daemon.wait()?.code().unwrap_or(RpcError::FAILED);
        bail!(RpcError::new(code, format!("the daemon cannot start: {}", complaint.trim())));
    }
    Ok(())
}

/// Those that lead a daemon to the same folders. One that is not set is empty.
pub fn daemon_variables(paths: &Paths) -> [(&'static str, OsString); paths::VARIABLES.len()] {
    paths::VARIABLES.map(|name| match env::var_os(name).unwrap_or_default() {
        // It may be relative to this folder.
        value if name == "AGENTD_HOME" && !value.is_empty() => (name, paths.config_dir.clone().into()),
        value => (name, value),
    })
}

/// The one beside this program, which is of the same version, or else the first on `PATH`.
pub fn find_daemon() -> Result<PathBuf> {
    let own_folder = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = own_folder.into_iter().chain(env::split_paths(&path).filter(|folder| folder.is_absolute()));
    folders
        .map(|folder| folder.join("agentd"))
        .find(|program| program.is_file())
        .context("cannot find agentd: install it beside agentctl")
}
