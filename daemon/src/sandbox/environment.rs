//! The variables that commands get.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use agentd_protocol::{entry::SandboxMode, method::Env};
use rustls_pki_types::{CertificateDer, pem::PemObject};

use super::{Policy, ROOTS, mounts::without_credentials};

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
    "SSL_CERT_DIR",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];

/// Each names a file of certificates that some programs trust. They are allowed too.
const ROOT_FILES: &[&str] = &[
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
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
    let is_allowed = |name: &str| ALLOWED.contains(&name) || ROOT_FILES.contains(&name) || name.starts_with("LC_");
    let mut env: Env =
        client.iter().filter(|(name, _)| is_allowed(name)).map(|(name, value)| (name.clone(), value.clone())).collect();
    env.extend(MIRRORS.iter().filter_map(|name| Some((name.to_string(), without_credentials(client.get(*name)?)))));
    env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    env
}

/// `PATH` without the folders that a command could have put a program in.
pub fn path_outside(variables: &Env, writable: &[PathBuf]) -> String {
    let is_writable = |folder: &Path| {
        writable
            .iter()
            .any(|root| folder.starts_with(root) || folder.canonicalize().is_ok_and(|real| real.starts_with(root)))
    };
    let path = env::split_paths(variables.get("PATH").map_or("", String::as_str))
        .filter(|folder| folder.is_absolute() && !is_writable(folder));
    env::join_paths(path).unwrap_or_default().to_string_lossy().into()
}

/// The certificates that the user's variables add to the system's.
pub fn own_roots(env: &Env) -> Vec<CertificateDer<'static>> {
    let files: BTreeSet<_> = ROOT_FILES.iter().filter_map(|name| env.get(*name)).map(Path::new).collect();
    let files = files.into_iter().filter(|file| file.is_absolute() && file.is_file());
    files.flat_map(CertificateDer::pem_file_iter).flat_map(|roots| roots.map_while(Result::ok)).collect()
}

pub(super) fn for_commands(policy: &Policy, proxy_port: Option<u16>) -> Env {
    let mut env: Env = NON_INTERACTIVE.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    env.insert("HOME".into(), policy.home().to_string_lossy().into());
    env.insert("AGENTD_DATA".into(), policy.data_folder().to_string_lossy().into());
    if policy.mode == SandboxMode::Off {
        env.extend(policy.upstream.variables());
    } else {
        env.insert("TMPDIR".into(), "/tmp".into());
    }
    env.extend(policy.env.clone());
    env.entry("PATH".into()).and_modify(|path| *path += &format!(":{}", policy.helper_folder().display()));
    if let Some(port) = proxy_port {
        let proxy = format!("http://127.0.0.1:{port}");
        // The container's own servers are reached directly, and so are the bridged ports.
        for (name, value) in
            [("http_proxy", proxy.as_str()), ("https_proxy", &proxy), ("no_proxy", "localhost,127.0.0.1,::1")]
        {
            env.extend([name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned())));
        }
        env.insert("NODE_USE_ENV_PROXY".into(), "1".into());
        if !policy.secrets.is_empty() {
            env.extend(policy.secrets.iter().map(|secret| (secret.name.clone(), secret.placeholder())));
            env.extend(ROOT_FILES.iter().map(|name| (name.to_string(), ROOTS.into())));
        }
    }
    env
}
