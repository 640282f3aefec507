//! A conversation's own folders on the host.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use agentd_protocol::paths::Paths;

use crate::files;

const SCRATCH_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone)]
pub struct Folders {
    /// Lasts as long as the conversation.
    pub(super) data: PathBuf,
    /// Holds the private `/tmp` and `$HOME`.
    scratch: PathBuf,
}

impl Folders {
    pub fn new(paths: &Paths, id: &str, is_ephemeral: bool) -> Self {
        let root = if is_ephemeral { paths.state_dir.join("ephemeral") } else { paths.state_dir.clone() };
        Self { data: root.join("data").join(id), scratch: root.join("scratch").join(id) }
    }

    pub(super) fn tmp(&self) -> PathBuf {
        self.scratch.join("tmp")
    }

    pub(super) fn home(&self) -> PathBuf {
        self.scratch.join("home")
    }

    pub(super) fn create(&self) -> io::Result<()> {
        [&self.data, &self.tmp(), &self.home()].into_iter().try_for_each(fs::create_dir_all)?;
        File::open(&self.scratch)?.set_modified(SystemTime::now())
    }

    /// Deletes them. The container must have stopped.
    pub fn remove(&self) -> io::Result<()> {
        files::remove_tree(&self.scratch)?;
        files::remove_tree(&self.data)
    }

    /// Deletes what ephemeral conversations left when a daemon died. No turn may have started.
    pub fn remove_ephemeral(paths: &Paths) -> io::Result<()> {
        files::remove_tree(&paths.state_dir.join("ephemeral"))
    }

    /// Deletes the scratch folders in which no container has started for a week.
    pub fn remove_idle_scratch(paths: &Paths, is_in_use: impl Fn(&str) -> bool) -> io::Result<()> {
        for folder in files::if_present(fs::read_dir(paths.state_dir.join("scratch")))?.into_iter().flatten() {
            let folder = folder?;
            let is_idle = folder.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > SCRATCH_LIFETIME);
            if is_idle && !is_in_use(&folder.file_name().to_string_lossy()) {
                files::remove_tree(&folder.path())?;
            }
        }
        Ok(())
    }
}
