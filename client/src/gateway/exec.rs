use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, Command, ExitCode},
};

use agentd_protocol::{
    method::{AddKey, NewKey},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use super::{KEY_VARIABLE, RightsFlags};
use crate::{connection, terminal};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    rights: RightsFlags,
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Becomes the command, so that its signals and its exit code are its own. The key is tied to the pid.
pub fn run(paths: &Paths, Arguments { rights, command }: Arguments) -> Result<ExitCode> {
    let program = Path::new(&command[0]);
    let name = format!("exec:{}", program.file_name().unwrap_or_default().display());
    let request = AddKey { name, rights: rights.into(), pid: Some(process::id()), env: connection::environment() };
    let NewKey { key, url } = connection::query(paths, &request)?;

    // A proxy could not reach this loopback, and would be handed the key.
    let exempt = ["no_proxy", "NO_PROXY"].iter().find_map(|name| env::var(name).ok().filter(|hosts| !hosts.is_empty()));
    let exempt = exempt.map_or("127.0.0.1".into(), |hosts| if hosts == "*" { hosts } else { hosts + ",127.0.0.1" });
    let error = Command::new(program)
        .args(&command[1..])
        .envs(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", KEY_VARIABLE].map(|name| (name, &key)))
        .envs(["OPENAI_BASE_URL", "OPENAI_API_BASE"].map(|name| (name, format!("{url}/v1"))))
        .env("ANTHROPIC_BASE_URL", url)
        .env_remove("ANTHROPIC_AUTH_TOKEN")
        .envs(["no_proxy", "NO_PROXY"].map(|name| (name, &exempt)))
        .exec();
    terminal::error(&format!("cannot run {}: {error}", program.display()));
    // As shells do.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}
