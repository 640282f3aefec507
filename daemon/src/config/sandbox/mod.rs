//! The `[sandbox]` table, and the `[projects]` tables that adjust it.

mod hosts;

use std::{
    num::{NonZeroU16, NonZeroU32, NonZeroU64},
    path::{Path, PathBuf},
};

use agentd_protocol::entry::{GitAccess, SandboxMode};
use serde::Deserialize;

pub use self::hosts::{Host, HostRule, Hosts, Ports, Target};
use super::{Config, resolve_path};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub mode: Option<SandboxMode>,
    /// The client's variables that commands get beyond the built-in list.
    pub env: Vec<String>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub git: Option<GitAccess>,
    pub allow_hosts: Vec<HostRule>,
    pub deny_hosts: Vec<HostRule>,
    /// Ports of the host's loopback. Once merged, they are among `allow_hosts`.
    ports: Vec<NonZeroU16>,
    pub max_processes: Option<NonZeroU32>,
    pub max_memory_mib: Option<NonZeroU64>,
    /// The `bwrap` program, where it is not in a system folder.
    pub bubblewrap: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Project {
    sandbox: Sandbox,
}

impl Config {
    /// `[sandbox]` with the tables of the projects that hold this workspace laid over it, and with
    /// absolute paths.
    pub fn sandbox(&self, workspace: Option<&Path>) -> Sandbox {
        let home = self.user_home.as_deref();
        let config_dir = self.path.parent().unwrap_or(&self.path);
        let mut tables = vec![(config_dir.to_owned(), &self.sandbox)];
        for (root, project) in &self.projects {
            if let Ok(root) = resolve_path(root, config_dir, home).canonicalize()
                && workspace.is_some_and(|workspace| workspace.starts_with(&root))
            {
                tables.push((root, &project.sandbox));
            }
        }
        tables[1..].sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut merged = Sandbox::default();
        for (base, table) in tables {
            let resolve = |path: &PathBuf| resolve_path(path, &base, home);
            merged.mode = table.mode.or(merged.mode);
            merged.bubblewrap = table.bubblewrap.as_ref().map(resolve).or(merged.bubblewrap);
            merged.git = table.git.or(merged.git);
            merged.max_processes = table.max_processes.or(merged.max_processes);
            merged.max_memory_mib = table.max_memory_mib.or(merged.max_memory_mib);
            let ports = table.ports.iter().map(|port| Target { host: Host::LOOPBACK, port: port.get() }.into());
            merged.allow_hosts.extend(table.allow_hosts.iter().cloned().chain(ports));
            merged.deny_hosts.extend_from_slice(&table.deny_hosts);
            merged.env.extend_from_slice(&table.env);
            merged.read.extend(table.read.iter().map(resolve));
            merged.write.extend(table.write.iter().map(resolve));
        }
        merged
    }
}
