//! A token from a helper program.

use std::{path::PathBuf, pin::pin, process::Stdio, time::Duration};

use agentd_protocol::{method::Env, rpc::RpcError};
use futures_util::future::join;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    time::timeout,
};

use super::{
    Error, ErrorKind, exchange, jwt,
    login::{self, Token},
};
use crate::{files, http::Network, text};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// How long output is read after the exit. An agent that the helper has started may never close the pipes.
const LAST_OUTPUT: Duration = Duration::from_millis(500);

/// What helpers need to find their own settings, keyring and agent.
const VARIABLES: [&str; 7] = ["PATH", "HOME", "USER", "LANG", "GNUPGHOME", "SSH_AUTH_SOCK", "DBUS_SESSION_BUS_ADDRESS"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Helper {
    /// As the config has it.
    pub(super) command: Vec<String>,
    pub(super) program: PathBuf,
    env: Env,
    lifetime_secs: u32,
}

impl Helper {
    /// Records where the program is for this client, since the daemon's own `PATH` is bare.
    pub(super) fn find(command: Vec<String>, lifetime_secs: u32, env: &Env) -> Result<Self, RpcError> {
        let name = command.first().map_or("", String::as_str);
        let program = files::find_program(name, env)
            .ok_or_else(|| RpcError::invalid(format!("cannot find the program `{name}` on PATH")))?;
        let is_kept = |name: &str| VARIABLES.contains(&name) || name.starts_with("XDG_");
        let env = env.clone().into_iter().filter(|(name, _)| is_kept(name)).collect();
        Ok(Self { command, program, env, lifetime_secs })
    }

    /// The last line that it prints. No failure ends the login, since the helper has one of its own.
    pub(super) async fn run(&self, network: &Network) -> Result<Token, Error> {
        let failed = |problem: &str| Error::new(ErrorKind::NeedsUser, format!("{} {problem}", self.program.display()));
        let mut command = Command::new(&self.program);
        command.args(self.command.iter().skip(1)).env_clear().envs(&self.env).envs(network.variables());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
        let mut child = command.spawn().map_err(|error| failed(&format!("cannot be run: {error}")))?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));

        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let pipes = join(read(child.stdout.take(), &mut stdout), read(child.stderr.take(), &mut stderr));
        let exit = async {
            let mut pipes = pin!(pipes);
            tokio::select! {
                _ = &mut pipes => child.wait().await,
                status = child.wait() => {
                    let _ = timeout(LAST_OUTPUT, pipes).await;
                    status
                }
            }
        };
        let Ok(status) = timeout(exchange::TIMEOUT, exit).await else {
            group.map(|group| kill_process_group(group, Signal::KILL));
            return Err(failed(&format!(
                "gave no token within {} s: it may be waiting for you to sign in to it",
                exchange::TIMEOUT.as_secs()
            )));
        };
        let (token, complaint) = (last_line(&stdout), last_line(&stderr));
        if !status.is_ok_and(|status| status.success()) {
            let complaint = exchange::redact(&complaint, [token.as_str()].into_iter());
            return Err(failed(&format!("failed: {}", text::one_line(&complaint, 300))));
        }
        let expires_at = jwt::unverified_claims(&token)["exp"].as_u64().map(|seconds| seconds.saturating_mul(1000));
        let expires_at = expires_at.unwrap_or_else(|| login::after(Duration::from_secs(self.lifetime_secs.into())));
        Token::new(Some(&token), expires_at)
            .map_err(|_| failed("printed no token: its last line must be the token alone"))
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, bytes: &mut Vec<u8>) {
    if let Some(pipe) = pipe {
        let mut pipe = pipe.take(MAX_OUTPUT_BYTES);
        while let Ok(1..) = pipe.read_buf(bytes).await {}
    }
}

fn last_line(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default().to_owned()
}
