//! Replacing sled's file with one that holds only the live rows.
//!
//! The new file counts from the moment that it has its name. If the daemon dies before it has taken
//! the old one's place, the next one sees to that.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use super::open;
use crate::files;

const WORK_FOLDER: &str = "rewriting";
const NEW_FILE: &str = "db.rewritten";

/// Nothing may write to `db` from here on, unless this fails.
pub fn prepare(db: &sled::Db, folder: &Path) -> Result<()> {
    let work = folder.join(WORK_FOLDER);
    let copy = || {
        files::remove_tree(&work)?;
        let new = open::open_sled(&work)?;
        for row in db.iter() {
            let (key, value) = row?;
            new.insert(key, value)?;
        }
        new.flush()?;
        ensure!(fs::read_dir(work.join("blobs"))?.next().is_none(), "a row is too large");
        // A copy, since sled lets go of its file's lock only some time after it is dropped.
        drop(new);
        fs::copy(work.join("db"), work.join(NEW_FILE))?;
        File::open(work.join(NEW_FILE))?.sync_all()?;
        Ok(fs::rename(work.join(NEW_FILE), folder.join(NEW_FILE))?)
    };
    copy()
        .inspect_err(|_| drop(files::remove_tree(&work)))
        .with_context(|| format!("cannot rewrite the store in {}, which is as it was", folder.display()))
}

/// Puts the new file in place, if there is one.
pub fn finish(folder: &Path) -> io::Result<()> {
    if folder.join(NEW_FILE).exists() {
        files::sync_folder(folder)?;
        open::remove_snapshots(folder)?;
        files::sync_folder(folder)?;
        fs::rename(folder.join(NEW_FILE), folder.join("db"))?;
        files::sync_folder(folder)?;
    }
    files::remove_tree(&folder.join(WORK_FOLDER))
}
