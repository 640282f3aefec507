//! Walking a folder that commands write to, and copying out of it. No link is followed on either side.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, fchmod, mkdirat, openat},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::alternatives;
use crate::sandbox::beneath;

/// It changes when a file is written.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub bytes: u64,
    pub modified_ns: i64,
}

/// A folder that files are copied to.
pub struct Destination {
    /// Its real path.
    path: PathBuf,
    folder: File,
    umask: u32,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let modified_ns = metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
        Self { bytes: metadata.len(), modified_ns }
    }
}

/// The regular files, by relative path, apart from those at or below a name that `is_skipped`.
pub fn walk(root: &Path, is_skipped: impl Fn(&OsStr) -> bool) -> BTreeMap<PathBuf, Stamp> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for child in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            let name = child.file_name();
            // JSON cannot hold another name.
            match child.metadata().ok().filter(|_| name.to_str().is_some() && !is_skipped(&name)) {
                Some(metadata) if metadata.is_dir() => folders.push(folder.join(name)),
                Some(metadata) if metadata.is_file() => drop(found.insert(folder.join(name), Stamp::of(&metadata))),
                _ => {}
            }
        }
    }
    found
}

pub fn open(root: &Path, path: &Path) -> io::Result<File> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    beneath::open_child(beneath::open_folder(&File::open(root)?, folder)?, name)
}

impl Destination {
    /// The real path that a folder has, or will have once it is created.
    pub fn resolve(path: &Path) -> io::Result<PathBuf> {
        let existing = path.ancestors().find(|folder| folder.exists()).filter(|folder| folder.is_absolute());
        let existing = existing.ok_or_else(|| io::Error::other("the path must be absolute"))?;
        if !existing.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        Ok(existing.canonicalize()?.join(path.strip_prefix(existing).unwrap_or(path)).components().collect())
    }

    /// Creates the folder at a real path. It fails if a link has since taken the place of any part.
    pub fn open(path: &Path, umask: u32) -> io::Result<Self> {
        let root = Self { path: "/".into(), folder: File::open("/")?, umask };
        Ok(Self { path: path.into(), folder: root.subfolder(path.strip_prefix("/").unwrap_or(path))?, umask })
    }

    /// Copies a file to the same relative path or, where that is taken, beside it. Returns where it is.
    pub fn copy(&self, root: &Path, path: &Path) -> io::Result<PathBuf> {
        let mut source = open(root, path)?;
        let (parent, metadata) = (path.parent().unwrap_or(path), source.metadata()?);
        let folder = self.subfolder(parent)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        for name in alternatives(&path.file_name().unwrap_or_default().to_string_lossy()) {
            let mut copy = match openat(&folder, &name, flags, Mode::RUSR | Mode::WUSR) {
                Err(Errno::EXIST) => continue,
                opened => File::from(opened?),
            };
            io::copy(&mut source, &mut copy)?;
            copy.set_modified(metadata.modified()?)?;
            fchmod(&copy, self.mode(0o666 | metadata.mode() & 0o111))?;
            return copy.sync_all().map(|()| self.path.join(parent).join(name));
        }
        unreachable!("the names never end")
    }

    fn subfolder(&self, path: &Path) -> io::Result<File> {
        path.iter().try_fold(self.folder.try_clone()?, |parent, name| {
            let is_new = mkdirat(&parent, name, Mode::RWXU).is_ok();
            let folder = beneath::open_folder(&parent, name.as_ref())?;
            // The daemon's own umask is not the user's.
            is_new.then(|| fchmod(&folder, self.mode(0o777))).transpose()?;
            Ok(folder)
        })
    }

    fn mode(&self, mode: u32) -> Mode {
        Mode::from_raw_mode((mode & !self.umask) as _)
    }
}
