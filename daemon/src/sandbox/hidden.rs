//! The files that no command sees, and that the daemon never reads on a command's behalf.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use agentd_protocol::paths::Paths;

use super::beneath;

const IN_HOME: &[&str] = &[
    ".ssh",
    ".gnupg",
    ".aws",
    ".azure",
    ".kube",
    ".docker",
    ".netrc",
    ".git-credentials",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".password-store",
    ".vault-token",
    ".codex",
    ".claude",
    ".claude.json",
    ".mozilla",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".gem/credentials",
    ".m2/settings.xml",
    ".gradle/gradle.properties",
    ".terraform.d/credentials.tfrc.json",
    ".cache/huggingface/token",
    ".config/gh",
    ".config/gcloud",
    ".config/git/credentials",
    ".config/yandex-cloud",
    ".config/google-chrome",
    ".config/chromium",
    ".local/share/keyrings",
    ".bash_history",
    ".zsh_history",
];

/// Hidden only from a daemon that could read them, which saves the others their mounts.
const IN_SYSTEM: &[&str] = &[
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/pki/tls/private",
    "/etc/letsencrypt",
    "/etc/wireguard",
    "/etc/krb5.keytab",
    "/etc/apt/auth.conf",
    "/etc/apt/auth.conf.d",
    "/etc/NetworkManager/system-connections",
];

/// Real paths, of what exists now.
pub struct Hidden {
    secrets: Vec<PathBuf>,
    /// Hidden too, but `AGENTD_HOME` may have a workspace in it.
    config_dirs: Vec<PathBuf>,
}

impl Hidden {
    pub fn new(paths: &Paths) -> Self {
        let instances = [Some(paths.clone()), Paths::per_user()].into_iter().flatten();
        let own = instances.clone().flat_map(|paths| [paths.config_file(), paths.state_dir]);
        let in_home = paths.user_home.iter().flat_map(|home| IN_HOME.iter().map(|name| home.join(name)));
        let in_system = IN_SYSTEM.iter().map(PathBuf::from).filter(|path| File::open(path).is_ok());
        let real = |path: PathBuf| path.exists().then(|| path.canonicalize().ok()).flatten();
        Self {
            secrets: own.chain(in_home).chain(in_system).filter_map(real).collect(),
            config_dirs: instances.map(|paths| paths.config_dir).filter_map(real).collect(),
        }
    }

    /// Whether a real path is hidden, or lies in a hidden folder.
    pub fn covers(&self, path: &Path) -> bool {
        self.secrets.iter().any(|secret| path.starts_with(secret))
            || self.config_dirs.iter().any(|folder| path == folder)
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.config_dirs.iter().chain(&self.secrets)
    }

    /// Reads up to `limit` bytes of a file that a command may have written, or replaced with a link.
    /// `root` must be a real path.
    pub fn read_beneath(&self, root: &Path, name: &str, limit: usize) -> io::Result<Vec<u8>> {
        let real = root.join(name).canonicalize()?;
        let relative =
            real.strip_prefix(root).map_err(|_| io::Error::other("it is a link that leads out of its folder"))?;
        if self.covers(&real) || real.file_name().is_some_and(is_env_file) {
            return Err(io::Error::other("it leads to a hidden file"));
        }
        // With no links this time, so that one swapped in since the check fails.
        let (folder, name) = relative.parent().zip(relative.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        beneath::read_child(beneath::open_folder(&File::open(root)?, folder)?, name, limit as u64)
    }
}

/// `.env`, `.env.local` and their like, but not `.env.example`.
pub fn is_env_file(name: &OsStr) -> bool {
    if !name.as_encoded_bytes().get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".env")) {
        return false;
    }
    let name = name.to_string_lossy().to_lowercase();
    let is_example = ["example", "sample", "template", "dist", "defaults"]
        .iter()
        .any(|word| name.split('.').any(|part| part == *word));
    (name == ".env" || name == ".envrc" || name.starts_with(".env.")) && !is_example
}
