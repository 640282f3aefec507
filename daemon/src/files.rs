//! File operations that must survive a crash, or a hostile folder.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use agentd_protocol::method::Env;

/// Replaces a file, mode 0600, so that a power cut leaves either the old content or the new.
pub fn replace_durably(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_folder(folder)
}

/// Deletes a file, if it is there, so that a power cut does not bring it back.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    if_present(fs::remove_file(path))?.and(path.parent()).map_or(Ok(()), sync_folder)
}

/// Makes the names in a folder durable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Deletes a folder that commands wrote to, read-only subfolders included. No command may be running.
pub fn remove_tree(root: &Path) -> io::Result<()> {
    if if_present(fs::remove_dir_all(root)).is_ok() {
        return Ok(());
    }
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        for child in fs::read_dir(&folder)? {
            let child = child?;
            if child.file_type()?.is_dir() {
                folders.push(child.path());
            }
        }
    }
    fs::remove_dir_all(root)
}

/// A program by its absolute path, or by its name on a client's `PATH`. Folders that depend on
/// where the client stands are passed over.
pub fn find_program(program: &str, env: &Env) -> Option<PathBuf> {
    let folders = std::env::split_paths(env.get("PATH").map_or("", String::as_str));
    let can_run =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    folders.map(|folder| folder.join(program)).filter(|path| path.is_absolute()).find(can_run)
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
