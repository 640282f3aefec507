//! Opening files in a folder that commands can write to, where any name may turn into a link at any time.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::fd::AsFd,
    path::{Component, Path},
};

use rustix::fs::{Mode, OFlags, openat};

/// Without the last flag, a FIFO would block.
const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC).union(OFlags::NONBLOCK);

/// Opens the folder at a path relative to `root`, following no link on the way.
pub fn open_folder(root: &File, path: &Path) -> io::Result<File> {
    path.components().try_fold(root.try_clone()?, |folder, step| match step {
        Component::Normal(name) => open_child_folder(&folder, name),
        _ => Err(io::Error::other("the path leaves its folder")),
    })
}

pub fn open_child_folder(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(folder, name, FLAGS | OFlags::DIRECTORY, Mode::empty())?.into())
}

/// Opens a regular file.
pub fn open_child(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    let file = File::from(openat(folder, name, FLAGS, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

/// Up to `limit` bytes of a regular file.
pub fn read_child(folder: impl AsFd, name: &OsStr, limit: u64) -> io::Result<Vec<u8>> {
    let file = open_child(folder, name)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize);
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}
