//! The files that a sandboxed command sees: an allow-list, with the secrets in it covered.

mod arguments;
mod caches;
mod repository;
mod settings;

use std::{
    collections::{BTreeMap, VecDeque},
    env, fs,
    os::unix::fs::FileTypeExt,
    path::{Component, Path, PathBuf},
};

use agentd_protocol::{entry::SandboxMode, rpc::RpcError};
use anyhow::{Result, bail};

pub use self::{arguments::Prepared, settings::without_credentials};
use self::{
    caches::Fallback,
    repository::{Guard, Repository},
};
use super::{Hidden, Policy, ROOTS, helper, hidden::is_env_file, network};
use crate::tables;

const SYSTEM: &[&str] = &["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store"];

/// What belongs to a toolchain beside its `bin`.
const TOOLCHAIN_PARTS: &[&str] = &["lib", "lib64", "libexec", "include", "conf", "pkg", "pyvenv.cfg"];

/// How far a shared folder is searched for `.env` files, sockets and repositories.
const SCAN_DEPTH: usize = 3;
const SCAN_ENTRIES: usize = 20_000;
const NOT_SCANNED: &[&str] = &["node_modules", "target", ".venv", "__pycache__"];

/// Interpreters that a virtualenv in the workspace links to, within the home folder.
const INTERPRETERS: &[&str] = &[".local/share/uv/python", ".pyenv/versions"];

#[derive(Clone, PartialEq)]
pub struct Mounts {
    /// By path in the container, which sorts every mount after the one that it lies in.
    table: BTreeMap<PathBuf, Mount>,
    cache_root: PathBuf,
    pub guard: Guard,
}

#[derive(Clone, PartialEq)]
enum Mount {
    /// The host's own file or folder at that path.
    Read,
    Write,
    /// A folder of this conversation's.
    Private(PathBuf),
    /// This file or folder of the host's, read-only.
    Lent(PathBuf),
    Link(PathBuf),
    /// A read-only file with this text.
    Text(String),
    /// The host's folder at that path, with writes kept apart.
    Cache(Fallback),
    HiddenFile,
    HiddenFolder,
    Devices,
    Processes,
}

impl Mounts {
    pub fn plan(policy: &Policy) -> Result<Self> {
        let hidden = Hidden::new(&policy.paths);
        let cache_root = policy.folders.caches(&policy.paths, policy.workspace.as_deref());
        let mut mounts = Self { table: BTreeMap::new(), cache_root, guard: Guard::default() };
        let writable = if policy.mode == SandboxMode::ReadOnly { Mount::Read } else { Mount::Write };
        let mut shared = Vec::new();
        let asked = policy
            .read
            .iter()
            .map(|path| (path, &Mount::Read))
            .chain(policy.write.iter().chain(&policy.workspace).map(|path| (path, &writable)));
        for (path, mount) in asked {
            let Some(real) = real_path(path, policy) else { continue };
            if hidden.covers(&real) {
                bail!(RpcError::invalid(format!(
                    "{} holds credentials or agentd's own files: work in another folder with -C",
                    real.display()
                )));
            }
            mounts.table.insert(real.clone(), mount.clone());
            shared.push(real);
        }

        if let Some(repository) =
            policy.workspace.as_ref().and_then(|workspace| Repository::find(workspace, &policy.home(), &hidden))
        {
            // From a subfolder, git and most build tools need to see the rest.
            if mounts.holder(&repository.root).is_none() && !is_too_wide(&repository.root, policy) {
                mounts.table.insert(repository.root.clone(), Mount::Read);
                shared.push(repository.root.clone());
            }
            let (own, guard) = repository.mounts(policy.may_write_git && writable == Mount::Write, &hidden);
            mounts.table.extend(own);
            mounts.guard = guard;
        }

        mounts.add_system();
        for (path, source) in [(policy.home(), policy.folders.home()), ("/tmp".into(), policy.folders.tmp())] {
            if !mounts.table.contains_key(&path)
                && (path == Path::new("/tmp") || !shared.iter().any(|shared| path.starts_with(shared)))
            {
                mounts.table.insert(path, Mount::Private(source));
            }
        }
        mounts.table.insert(policy.data_folder(), Mount::Private(policy.folders.data.clone()));
        if policy.has_user_tools {
            mounts.add_user_tools(policy, &hidden);
        }
        mounts.add_equipment(policy);
        for path in hidden.paths() {
            mounts.hide_for_good(path);
        }
        shared.iter().for_each(|root| mounts.scan(root));
        Ok(mounts)
    }

    fn add_system(&mut self) {
        let has_root = self.table.contains_key(Path::new("/"));
        for path in SYSTEM.iter().map(Path::new) {
            let mount = match fs::read_link(path) {
                Ok(target) if !has_root => Mount::Link(target),
                Err(_) if path.exists() => Mount::Read,
                _ => continue,
            };
            self.table.entry(path.into()).or_insert(mount);
        }
        self.table.extend([("/dev".into(), Mount::Devices), ("/proc".into(), Mount::Processes)]);
        if has_root {
            // The desktop's sockets are there, and a socket takes no notice of a read-only mount.
            self.table.insert("/run".into(), Mount::HiddenFolder);
        }
    }

    fn add_user_tools(&mut self, policy: &Policy, hidden: &Hidden) {
        for (path, fallback) in caches::find(policy) {
            if self.is_free(&path) && !self.has_mounts_in(&path) && !hidden.covers(&path) {
                self.table.insert(path, Mount::Cache(fallback));
            }
        }
        // After the caches, since Go keeps one inside its toolchain.
        for path in toolchains(policy) {
            self.add_toolchain(&path, policy, hidden);
        }

        // Where the home folder is the workspace, commands see the real files, or nothing.
        let has_private_home = matches!(self.holder(&policy.home()), Some((_, Mount::Private(_))));
        for (path, text) in settings::copies(policy).into_iter().filter(|_| has_private_home) {
            if self.is_free(&path) || (path.starts_with("/etc") && !path.is_symlink()) {
                self.table.insert(path, Mount::Text(text));
            }
        }
    }

    fn add_equipment(&mut self, policy: &Policy) {
        self.table.extend(helper().map(|program| (policy.helper_folder().join(tables::PROGRAM), Mount::Lent(program))));
        if !policy.secrets.is_empty() {
            self.table.insert(ROOTS.into(), Mount::Text(network::trusted_roots(&policy.env)));
        }
        for (name, folder) in &policy.skills {
            // It may have gone since it was found, or become a link.
            let is_unchanged = folder.canonicalize().is_ok_and(|real| real == *folder);
            let Some(shown) = policy.skill_folder(name).filter(|_| is_unchanged) else { continue };
            for child in fs::read_dir(folder).into_iter().flatten().flatten() {
                if is_env_file(&child.file_name()) && child.file_type().is_ok_and(|kind| kind.is_file()) {
                    self.table.insert(shown.join(child.file_name()), Mount::HiddenFile);
                }
            }
            self.table.insert(shown, Mount::Lent(folder.clone()));
        }
    }

    fn add_toolchain(&mut self, path: &Path, policy: &Policy, hidden: &Hidden) {
        let Some(real) = real_path(path, policy).filter(|real| !hidden.covers(real) && !is_too_wide(real, policy))
        else {
            return;
        };
        if self.is_free(&real) {
            self.table.insert(real.clone(), Mount::Read);
        }
        if real != path
            && self.is_free(path)
            && !self.has_mounts_in(path)
            && !path.components().any(|step| step == Component::ParentDir)
        {
            self.table.insert(path.into(), Mount::Link(real));
        }
    }

    /// Whether nothing of the host's shows at this path yet.
    fn is_free(&self, path: &Path) -> bool {
        matches!(self.holder(path), None | Some((_, Mount::Private(_)))) && !self.table.contains_key(path)
    }

    fn has_mounts_in(&self, path: &Path) -> bool {
        self.table.range(path.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(path))
    }

    /// The innermost mount that holds this path.
    fn holder(&self, path: &Path) -> Option<(&PathBuf, &Mount)> {
        path.ancestors().find_map(|ancestor| self.table.get_key_value(ancestor))
    }

    fn hide(&mut self, path: &Path) {
        if let Some((_, Mount::Read | Mount::Write)) = self.holder(path) {
            self.table.insert(path.into(), if path.is_dir() { Mount::HiddenFolder } else { Mount::HiddenFile });
        }
    }

    /// Also makes the folders above it mount points, which cannot be renamed. Otherwise a command
    /// could move `~/.config` aside and write a config of its own.
    fn hide_for_good(&mut self, path: &Path) {
        if let Some((root, Mount::Write)) = self.holder(path) {
            let between: Vec<_> =
                path.ancestors().skip(1).take_while(|folder| folder.starts_with(root)).map(Path::to_owned).collect();
            self.table.extend(between.into_iter().map(|folder| (folder, Mount::Write)));
        }
        self.hide(path);
    }

    fn scan(&mut self, root: &Path) {
        let mut folders = VecDeque::from([(root.to_owned(), 1)]);
        let mut seen = 0;
        while let Some((folder, depth)) = folders.pop_front().filter(|_| seen < SCAN_ENTRIES) {
            if !matches!(self.holder(&folder), Some((_, Mount::Read | Mount::Write))) {
                continue;
            }
            for child in fs::read_dir(folder).into_iter().flatten().flatten() {
                seen += 1;
                let (Ok(kind), name) = (child.file_type(), child.file_name()) else { continue };
                if name == ".git" && !kind.is_symlink() {
                    // Its hooks and config run on the host.
                    self.table.entry(child.path()).or_insert(Mount::Read);
                } else if kind.is_dir() {
                    if depth < SCAN_DEPTH && !NOT_SCANNED.iter().any(|skipped| name == *skipped) {
                        folders.push_back((child.path(), depth + 1));
                    }
                } else if (kind.is_socket() || is_env_file(&name))
                    && let Some(real) = child.path().canonicalize().ok().filter(|real| !real.is_dir())
                {
                    self.hide(&real);
                }
            }
        }
    }
}

/// The folders on the client's `PATH`, each with the rest of its toolchain.
fn toolchains(policy: &Policy) -> Vec<PathBuf> {
    let variable = |name: &str| policy.env.get(name).map(PathBuf::from);
    let mut paths: Vec<_> = INTERPRETERS.iter().map(|name| policy.home().join(name)).collect();
    for folder in env::split_paths(&variable("PATH").unwrap_or_default()).filter(|folder| folder.is_absolute()) {
        let prefix = folder.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
        let Some(prefix) = prefix.filter(|_| real_path(&folder, policy).is_some()) else { continue };
        if folder.ends_with("shims") {
            // pyenv, rbenv, asdf and mise keep every version beside their shims.
            paths.push(prefix);
        } else if folder.ends_with("bin") && prefix != policy.home() {
            // `~/.local/share` is everybody's.
            let share = Some("share").filter(|_| !is_too_wide(&prefix, policy));
            let parts = TOOLCHAIN_PARTS.iter().copied().chain(share).map(|part| prefix.join(part));
            paths.extend(parts.filter(|part| part.canonicalize().is_ok_and(|real| real.starts_with(&prefix))));
        }
        if folder.join("rustup").exists() {
            paths.push(variable("RUSTUP_HOME").unwrap_or_else(|| policy.home().join(".rustup")));
        }
        paths.push(folder);
    }
    paths.sort();
    paths
}

fn is_too_wide(path: &Path, policy: &Policy) -> bool {
    let home = policy.home();
    let shared_by_all = [".local/share", ".config", ".cache"].map(|name| home.join(name));
    shared_by_all.iter().any(|folder| folder.starts_with(path))
        || ["/tmp", "/run", "/var/tmp"].iter().any(|folder| Path::new(folder).starts_with(path))
}

/// The real path, unless it is reached by a link in the workspace, where commands can make links.
fn real_path(path: &Path, policy: &Policy) -> Option<PathBuf> {
    let real = path.canonicalize().ok()?;
    let escapes = |workspace: &PathBuf| {
        let enters = path
            .strip_prefix(workspace)
            .is_ok_and(|inside| matches!(inside.components().next(), Some(Component::Normal(_))));
        enters && !real.starts_with(workspace)
    };
    (!policy.workspace.as_ref().is_some_and(escapes)).then_some(real)
}
