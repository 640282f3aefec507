//! The variables that commands get.

use agentd_protocol::{entry::SandboxMode, method::Env};

use super::Policy;

/// Who and where the user is, and which toolchain is active. None of these holds a secret.
const ALLOWED: &[&str] = &[
    "PATH",
    "USER",
    "LOGNAME",
    "LANG",
    "LANGUAGE",
    "TZ",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "JAVA_HOME",
    "GOROOT",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
];

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Nobody is there to answer a pager, an editor or a password prompt.
const NON_INTERACTIVE: &[(&str, &str)] = &[
    ("TERM", "dumb"),
    ("NO_COLOR", "1"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("EDITOR", "false"),
    ("GIT_EDITOR", "false"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

/// The part of a client's environment that is safe to log and to give to any command.
pub fn allowed_variables(client: &Env) -> Env {
    let is_allowed = |name: &str| ALLOWED.contains(&name) || name.starts_with("LC_");
    let mut env: Env =
        client.iter().filter(|(name, _)| is_allowed(name)).map(|(name, value)| (name.clone(), value.clone())).collect();
    env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    env
}

pub(super) fn for_commands(policy: &Policy) -> Env {
    let mut env: Env = NON_INTERACTIVE.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    env.insert("HOME".into(), policy.home().to_string_lossy().into());
    env.insert("AGENTD_DATA".into(), policy.data_folder().to_string_lossy().into());
    if policy.mode != SandboxMode::Off {
        env.insert("TMPDIR".into(), "/tmp".into());
    }
    env.extend(policy.env.clone());
    env
}
