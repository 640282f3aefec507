//! The container in which commands run: bubblewrap around a small init of our own.
//!
//! The init is this same program. The daemon hands it a pipe and a socket for each command, so
//! output needs no relay, and a closed socket ends whatever depends on it.

pub mod beneath;
mod container;
mod environment;
mod folders;
mod hidden;
pub mod init;
mod mounts;
mod network;
mod process;
mod wire;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use agentd_protocol::{entry::SandboxMode, method::Env, paths::Paths};
use anyhow::{Result, ensure};
use tokio::time::timeout;

use self::mounts::Mounts;
pub use self::{
    container::Container,
    environment::{allowed_variables, own_roots, path_outside},
    folders::Folders,
    hidden::{Hidden, is_env_file},
    network::{Rules, Secret, Upstream},
    process::Process,
    wire::{Edit, Exit, Glance, Limits},
};
use crate::config::sandbox::HostRule;

/// Where the sandbox shows the helper, the skills, and the roots that make commands trust the proxy.
const PROGRAMS: &str = "/run/agentd/bin";
const SKILLS: &str = "/run/agentd/skills";
const ROOTS: &str = "/run/agentd/roots.pem";

/// What a turn's commands may see and do.
#[derive(Clone)]
pub struct Policy {
    pub mode: SandboxMode,
    pub workspace: Option<PathBuf>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub may_write_git: bool,
    /// Whether commands get the user's toolchains, package caches and their settings.
    pub has_user_tools: bool,
    pub hosts: Rules,
    /// Allowed only while the turn runs.
    pub turn_hosts: Vec<HostRule>,
    /// Usable only while the turn runs, and their hosts allowed for as long.
    pub secrets: Vec<Secret>,
    /// The real paths of folders to show read-only, by a name that is safe as a file's.
    pub skills: BTreeMap<String, PathBuf>,
    pub upstream: Upstream,
    /// The client's variables that commands get.
    pub env: Env,
    pub umask: u32,
    pub limits: Limits,
    pub bubblewrap: Option<PathBuf>,
    pub folders: Folders,
    pub paths: Paths,
}

impl Policy {
    /// A sandbox with no workspace, no network, nothing of the user's, and folders of its own.
    pub fn bare(paths: &Paths, bubblewrap: Option<PathBuf>) -> Self {
        Self {
            mode: SandboxMode::Workspace,
            workspace: None,
            read: Vec::new(),
            write: Vec::new(),
            may_write_git: false,
            has_user_tools: false,
            hosts: Rules::default(),
            turn_hosts: Vec::new(),
            secrets: Vec::new(),
            skills: BTreeMap::new(),
            upstream: Upstream::default(),
            env: allowed_variables(&Env::new()),
            umask: 0o077,
            limits: Limits::default(),
            bubblewrap,
            folders: Folders::new(paths, &format!("bare-{}", fastrand::u64(..)), true),
            paths: paths.clone(),
        }
    }

    /// Where commands find the conversation's data folder.
    pub fn data_folder(&self) -> PathBuf {
        let usual = Path::new("/mnt/data");
        let mut shared = self.workspace.iter().chain(&self.read).chain(&self.write);
        match self.mode {
            SandboxMode::Off => self.folders.data.clone(),
            _ if shared.any(|path| usual.starts_with(path)) => "/tmp/agentd-data".into(),
            _ => usual.into(),
        }
    }

    /// Where commands find `tables`. It comes last on their `PATH`.
    pub fn helper_folder(&self) -> PathBuf {
        if self.mode == SandboxMode::Off { self.folders.programs() } else { PROGRAMS.into() }
    }

    /// Where commands find one of `skills`.
    pub fn skill_folder(&self, name: &str) -> Option<PathBuf> {
        let folder = self.skills.get(name)?;
        Some(if self.mode == SandboxMode::Off { folder.clone() } else { Path::new(SKILLS).join(name) })
    }

    /// The user's folders that commands may write to.
    pub fn writable(&self) -> Vec<PathBuf> {
        self.workspace.iter().chain(&self.write).cloned().collect()
    }

    pub fn working_folder(&self) -> PathBuf {
        self.workspace.clone().unwrap_or_else(|| self.data_folder())
    }

    /// The user's home folder by its real path. In the sandbox, a private one stands there.
    fn home(&self) -> PathBuf {
        let home =
            self.paths.user_home.as_ref().filter(|_| self.has_user_tools).and_then(|home| home.canonicalize().ok());
        home.filter(|home| home.parent().is_some()).unwrap_or_else(|| "/home/agentd".into())
    }

    async fn mounts(&self) -> Result<Option<Mounts>> {
        let policy = self.clone();
        let plan = move || (policy.mode != SandboxMode::Off).then(|| Mounts::plan(&policy)).transpose();
        tokio::task::spawn_blocking(plan).await?
    }
}

/// This program or, after an upgrade, the one that has taken its place.
fn helper() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let replaced = program.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map(PathBuf::from);
    Some(replaced.unwrap_or(program)).filter(|program| program.exists())
}

/// Runs a command in a real sandbox, to see whether one can start here.
pub async fn trial(paths: &Paths, bubblewrap: Option<PathBuf>) -> Result<()> {
    let said = run_once(&Policy::bare(paths, bubblewrap), "echo works").await?;
    ensure!(said.ends_with("works\n"), "the sandbox starts, but no command runs in it: {said}");
    Ok(())
}

/// The output of one of our own scripts, from a container that leaves nothing behind.
async fn run_once(policy: &Policy, script: &str) -> Result<String> {
    let mut output = Vec::new();
    let run = async {
        let container = Container::start(policy, None).await?;
        let exit =
            async { container.spawn(policy, script, false).await?.wait(|bytes| output.extend_from_slice(bytes)).await };
        let exit = timeout(container::START_TIMEOUT, exit).await;
        container.stop().await;
        exit?
    };
    let exit = run.await;
    policy.folders.remove()?;
    exit.map(|_| String::from_utf8_lossy(&output).into_owned())
}
