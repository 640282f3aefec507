//! A conversation's own folders on the host.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use agentd_protocol::paths::Paths;

use crate::files;

const SCRATCH_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone)]
pub struct Folders {
    /// Lasts as long as the conversation.
    pub data: PathBuf,
    /// The daemon's own notes on that.
    pub records: PathBuf,
    /// Holds the private `/tmp` and `$HOME`.
    scratch: PathBuf,
    /// What its turns changed in the workspace.
    pub changes: PathBuf,
    is_ephemeral: bool,
}

impl Folders {
    pub fn new(paths: &Paths, id: &str, is_ephemeral: bool) -> Self {
        let root = if is_ephemeral { paths.state_dir.join("ephemeral") } else { paths.state_dir.clone() };
        Self {
            data: root.join("data").join(id),
            records: root.join("records").join(id),
            scratch: root.join("scratch").join(id),
            changes: root.join("changes").join(id),
            is_ephemeral,
        }
    }

    pub(super) fn tmp(&self) -> PathBuf {
        self.scratch.join("tmp")
    }

    pub(super) fn home(&self) -> PathBuf {
        self.scratch.join("home")
    }

    /// Holds the helper, for commands that are not sandboxed.
    pub(super) fn programs(&self) -> PathBuf {
        self.scratch.join("bin")
    }

    pub(super) fn settings(&self) -> PathBuf {
        self.scratch.join("settings")
    }

    /// Where writes to the package caches go: to the workspace's own folder, if they are to last.
    pub(super) fn caches(&self, paths: &Paths, workspace: Option<&Path>) -> PathBuf {
        match workspace.filter(|_| !self.is_ephemeral) {
            Some(workspace) => Self::of_workspace(paths, "caches", workspace),
            None => self.scratch.join("caches"),
        }
    }

    /// A folder of this kind that all conversations in a workspace share.
    pub fn of_workspace(paths: &Paths, kind: &str, workspace: &Path) -> PathBuf {
        paths.state_dir.join(kind).join(&blake3::hash(workspace.as_os_str().as_encoded_bytes()).to_hex()[..16])
    }

    pub(super) fn create(&self) -> io::Result<()> {
        [&self.data, &self.tmp(), &self.home(), &self.settings()].into_iter().try_for_each(fs::create_dir_all)?;
        File::open(&self.scratch)?.set_modified(SystemTime::now())
    }

    /// Deletes them. The container must have stopped.
    pub fn remove(&self) -> io::Result<()> {
        [&self.scratch, &self.changes, &self.data, &self.records]
            .into_iter()
            .try_for_each(|folder| files::remove_tree(folder))
    }

    /// Deletes only the private `/tmp` and `$HOME`.
    pub fn remove_scratch(&self) -> io::Result<()> {
        files::remove_tree(&self.scratch)
    }

    /// Deletes what ephemeral conversations left when a daemon died. No turn may have started.
    pub fn remove_ephemeral(paths: &Paths) -> io::Result<()> {
        files::remove_tree(&paths.state_dir.join("ephemeral"))
    }

    /// Deletes the scratch folders, caches, snapshots, undo records and stranded files that have not been used for a week.
    pub fn remove_idle_scratch(paths: &Paths, is_in_use: impl Fn(&str) -> bool) -> io::Result<()> {
        let kinds = ["scratch", "caches", "snapshots", "changes", "inbox", "spool"]
            .into_iter()
            .filter_map(|kind| fs::read_dir(paths.state_dir.join(kind)).ok());
        for folder in kinds.flatten() {
            let folder = folder?;
            let is_idle = folder.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > SCRATCH_LIFETIME);
            if is_idle && !is_in_use(&folder.file_name().to_string_lossy()) {
                files::remove_tree(&folder.path())?;
            }
        }
        Ok(())
    }
}
