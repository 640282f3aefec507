//! The variables that commands get.

use agentd_protocol::{entry::SandboxMode, method::Env};

use super::{Policy, mounts::without_credentials};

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
    "CARGO_HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];

/// Allowed once any password is taken out of their addresses.
const MIRRORS: &[&str] = &[
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "NPM_CONFIG_REGISTRY",
    "npm_config_registry",
    "GOPROXY",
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
    env.extend(MIRRORS.iter().filter_map(|name| Some((name.to_string(), without_credentials(client.get(*name)?)))));
    env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    env
}

pub(super) fn for_commands(policy: &Policy, proxy_port: Option<u16>) -> Env {
    let mut env: Env = NON_INTERACTIVE.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    env.insert("HOME".into(), policy.home().to_string_lossy().into());
    env.insert("AGENTD_DATA".into(), policy.data_folder().to_string_lossy().into());
    if policy.mode == SandboxMode::Off {
        env.extend(policy.upstream.0.clone());
    } else {
        env.insert("TMPDIR".into(), "/tmp".into());
    }
    env.extend(policy.env.clone());
    if let Some(port) = proxy_port {
        let proxy = format!("http://127.0.0.1:{port}");
        // The container's own servers are reached directly, and so are the bridged ports.
        for (name, value) in
            [("http_proxy", proxy.as_str()), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
        {
            env.extend([name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned())));
        }
        env.insert("NODE_USE_ENV_PROXY".into(), "1".into());
    }
    env
}
