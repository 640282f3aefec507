//! Starting the daemon, so that nothing about it depends on who did.

use std::{
    env,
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
    for (name, value) in
        paths::VARIABLES.iter().filter_map(|name| Some((*name, env::var_os(name).filter(|value| !value.is_empty())?)))
    {
        // It may be relative to this folder.
        command.env(name, if name == "AGENTD_HOME" { paths.config_dir.clone().into() } else { value });
    }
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
