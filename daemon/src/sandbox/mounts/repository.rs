//! The git repository that a workspace belongs to. Its hooks and config run on the host, so commands
//! never get to write those.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::{Mount, settings};
use crate::sandbox::Hidden;

const MAX_FILE_BYTES: usize = 1 << 20;

/// In a git folder: what runs code, leads git to another folder, or holds the same for another work tree.
const PROTECTED: &[&str] = &["hooks", "config", "config.worktree", "commondir", "gitdir", "modules", "worktrees"];

/// Those of them that take effect merely by being created, which no mount can prevent.
const GUARDED: &[&str] = &["hooks", "config", "config.worktree", "commondir"];

pub struct Repository {
    /// The top of the work tree.
    pub root: PathBuf,
    git_folder: PathBuf,
    /// Another folder, for a linked work tree.
    common_folder: PathBuf,
}

/// The guarded names that have no mount, each with the link that stood there, if any.
#[derive(Clone, Default, PartialEq)]
pub struct Guard(Vec<(PathBuf, Option<PathBuf>)>);

impl Repository {
    /// A repository in the home folder, or above it, holds too much to count.
    pub fn find(workspace: &Path, home: &Path, hidden: &Hidden) -> Option<Self> {
        let mut candidates =
            workspace.ancestors().take_while(|folder| *folder == workspace || !home.starts_with(folder));
        let (root, kind) =
            candidates.find_map(|folder| Some((folder.to_owned(), folder.join(".git").symlink_metadata().ok()?)))?;
        let dot_git = root.join(".git");
        if kind.is_dir() {
            return Some(Self { root, git_folder: dot_git.clone(), common_folder: dot_git });
        }

        // A command may have written this file, so it counts only if the other side agrees.
        let path_in = |folder: &Path, name| {
            let text = String::from_utf8(hidden.read_beneath(folder, name, MAX_FILE_BYTES).ok()?).ok()?;
            folder.join(text.trim().trim_start_matches("gitdir: ")).canonicalize().ok()
        };
        let git_folder =
            path_in(&root, ".git").filter(|folder| !folder.starts_with(&root) && !root.starts_with(folder))?;
        let is_submodule = root
            .ancestors()
            .skip(1)
            .any(|outer| !home.starts_with(outer) && git_folder.starts_with(outer.join(".git/modules")));
        let common_folder = match path_in(&git_folder, "gitdir") {
            Some(back) if back == dot_git && git_folder.parent()?.ends_with("worktrees") => {
                git_folder.ancestors().nth(2)?.to_owned()
            }
            _ => Some(git_folder.clone()).filter(|_| is_submodule)?,
        };
        (common_folder.join("objects").is_dir() && common_folder.join("HEAD").is_file()).then_some(Self {
            root,
            git_folder,
            common_folder,
        })
    }

    pub(super) fn mounts(&self, may_write: bool, hidden: &Hidden) -> (Vec<(PathBuf, Mount)>, Guard) {
        let (mut mounts, mut guard) = (Vec::new(), Guard::default());
        for folder in [&self.common_folder, &self.git_folder] {
            mounts.push((folder.clone(), if may_write { Mount::Write } else { Mount::Read }));
            for (name, path) in PROTECTED.iter().filter(|_| may_write).map(|name| (name, folder.join(name))) {
                match path.symlink_metadata() {
                    Ok(metadata) if !metadata.is_symlink() => mounts.push((path, Mount::Read)),
                    _ if GUARDED.contains(name) => guard.0.push((path.clone(), fs::read_link(path).ok())),
                    _ => {}
                }
            }
        }
        // A CI checkout keeps its token there.
        let config = hidden.read_beneath(&self.common_folder, "config", MAX_FILE_BYTES).unwrap_or_default();
        let (config, path) = (String::from_utf8_lossy(&config), self.common_folder.join("config"));
        let copy = settings::without_credentials(&config);
        mounts.extend((copy != config && !path.is_symlink()).then_some((path, Mount::Text(copy))));
        (mounts, guard)
    }
}

impl Guard {
    /// Renames rather than deletes, in case it was the user who made one.
    pub fn enforce(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for (path, link) in &self.0 {
            if path.symlink_metadata().is_ok() && (link.is_none() || fs::read_link(path).ok() != *link) {
                let _ = fs::rename(path, path.with_added_extension(format!("blocked-{:x}", fastrand::u32(..))));
                found.push(path.clone());
            }
            link.iter().for_each(|target| drop(symlink(target, path)));
        }
        found
    }
}
