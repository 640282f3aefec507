//! The user's package caches. Commands read the real ones, and their writes stay with the workspace.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{files, sandbox::Policy};

/// Where the host's caches show when there are no overlays.
pub const LINKED_ROOT: &str = "/var/cache/host";

/// What stands in for an overlay where there are none.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    /// Projects build from it in place, so it is mirrored: folders down to this depth, then links.
    Links(usize),
    /// It only saves downloads, and what a project needs is in the workspace.
    Empty,
}

const IN_HOME: &[(&str, Fallback)] = &[
    (".npm/_cacache", Fallback::Empty),
    (".cache/pip", Fallback::Empty),
    (".cache/uv", Fallback::Empty),
    (".cache/yarn", Fallback::Empty),
    (".cache/go-build", Fallback::Empty),
    (".local/share/pnpm/store", Fallback::Empty),
    (".gradle/caches", Fallback::Empty),
    ("go/pkg/mod", Fallback::Links(3)),
    (".m2/repository", Fallback::Links(4)),
];

/// The caches that the user has, or would get from a tool that they have.
pub fn find(policy: &Policy) -> Vec<(PathBuf, Fallback)> {
    let (home, cargo) = (policy.home(), cargo_home(policy));
    let in_cargo = [("registry", Fallback::Links(3)), ("git", Fallback::Links(3))]
        .map(|(name, fallback)| (cargo.join(name), fallback));
    let in_home = IN_HOME.iter().map(|(name, fallback)| (home.join(name), *fallback));
    in_cargo.into_iter().filter(|_| cargo.is_dir()).chain(in_home.filter(|(path, _)| path.is_dir())).collect()
}

pub fn cargo_home(policy: &Policy) -> PathBuf {
    policy
        .env
        .get("CARGO_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .unwrap_or_else(|| policy.home().join(".cargo"))
}

/// One container's hold on a folder of private writes. Two overlays must not share one, so a second
/// container in the same workspace gets the next.
pub struct Layer {
    pub folder: PathBuf,
    _lock: File,
}

impl Layer {
    pub fn take(root: &Path) -> io::Result<Self> {
        for number in 0.. {
            let folder = root.join(number.to_string());
            fs::create_dir_all(&folder)?;
            let lock = File::open(&folder)?;
            match lock.try_lock() {
                Ok(()) => {
                    return File::open(root)?.set_modified(SystemTime::now()).map(|()| Self { folder, _lock: lock });
                }
                Err(fs::TryLockError::WouldBlock) => {}
                Err(fs::TryLockError::Error(error)) => return Err(error),
            }
        }
        Err(io::Error::other("too many containers"))
    }
}

/// Adds to `private` what is new in `host`, which shows in the container at `shown`.
pub fn link_tree(host: &Path, shown: &Path, private: &Path, depth: usize) -> io::Result<()> {
    for child in fs::read_dir(host).into_iter().flatten() {
        let (kind, name) = child.and_then(|child| Ok((child.file_type()?, child.file_name())))?;
        let (source, shown, copy) = (host.join(&name), shown.join(&name), private.join(&name));
        let existing = files::if_present(copy.symlink_metadata())?;
        if kind.is_dir() && depth > 1 {
            // A command may have put a link in its place, which is never followed.
            if existing.map_or_else(|| fs::create_dir(&copy).map(|()| true), |existing| Ok(existing.is_dir()))? {
                link_tree(&source, &shown, &copy, depth - 1)?;
            }
        } else if existing.is_none() {
            symlink(shown, copy)?;
        }
    }
    Ok(())
}
