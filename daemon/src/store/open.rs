//! Opening sled so that damage is neither missed nor made worse.
//!
//! sled takes a damaged record for the end of its log, and erases everything after it. So the number
//! of commits is kept both in sled and beside it, and the files are copied until the two agree.

use std::{
    fs::{self, File},
    io, panic,
    path::Path,
};

use anyhow::{Result, anyhow, bail, ensure};

use super::rows::{self, key};
use crate::files;

/// Written after each commit but never synced, so it may be behind sled and is never ahead.
pub const COMMITS_FILE: &str = "commits";

/// sled's default of 1 GB would stay resident once filled.
const CACHE_BYTES: u64 = 2 << 20;

/// The database, and the number of commits in it.
pub fn open(folder: &Path) -> Result<(sled::Db, u64)> {
    let format_file = folder.join("format");
    let format = files::if_present(fs::read_to_string(&format_file))?;
    if let Some(format) = format.as_deref().map(str::trim).filter(|format| *format != rows::FORMAT.to_string()) {
        bail!(
            "the store in {} has format {format:?}, and this agentd reads format {}: upgrade agentd",
            folder.display(),
            rows::FORMAT
        );
    }

    let spare = folder.join("before-open");
    // A full disk must not keep a sound store from opening.
    let has_spare = format.is_some() && copy_sled_files(folder, &spare).is_ok();
    let opened = panic::catch_unwind(|| open_whole(folder)).unwrap_or_else(|_| Err(anyhow!("its files are damaged")));
    if opened.is_err() && has_spare {
        restore_sled_files(folder, &spare)?;
    }
    files::remove_tree(&spare)?;

    let opened = opened.map_err(|error| {
        anyhow!(
            "cannot open the store in {}: {error}. If the disk is full, free some space. Otherwise restore that \
             folder from a backup, or move it aside to start with no conversations",
            folder.display()
        )
    })?;
    if format.is_none() {
        File::open(folder.join("db"))?.sync_all()?;
        files::replace_durably(&format_file, format!("{}\n", rows::FORMAT).as_bytes())?;
        folder.parent().map(files::sync_folder).transpose()?;
    }
    Ok(opened)
}

fn open_whole(folder: &Path) -> Result<(sled::Db, u64)> {
    fs::create_dir_all(folder.join("bodies"))?;
    let db = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?;
    let commits = db.get([key::COMMITS])?.map_or(Ok(0), |row| rows::decode(&row))?;
    let expected = fs::read_to_string(folder.join(COMMITS_FILE)).ok().and_then(|count| count.trim().parse().ok());
    ensure!(
        Some(commits) >= expected,
        "only {commits} of its {} commits can be read (to go on with those and lose the rest, delete the file `{COMMITS_FILE}` there)",
        expected.unwrap_or_default()
    );
    Ok((db, commits))
}

fn sled_files(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut files = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.file_name() == "db" || file.file_name().as_encoded_bytes().starts_with(b"snap."));
    Ok(files)
}

/// The copy is deleted before it would be written out, so it costs memory bandwidth and no disk time.
fn copy_sled_files(folder: &Path, spare: &Path) -> io::Result<()> {
    files::remove_tree(spare)?;
    fs::create_dir(spare)?;
    let copied =
        sled_files(folder)?.iter().try_for_each(|file| fs::copy(file.path(), spare.join(file.file_name())).map(drop));
    copied.or_else(|error| files::remove_tree(spare).and(Err(error)))
}

fn restore_sled_files(folder: &Path, spare: &Path) -> io::Result<()> {
    let snapshots = sled_files(folder)?.into_iter().filter(|file| file.file_name() != "db");
    snapshots.map(|file| file.path()).try_for_each(fs::remove_file)?;
    for file in sled_files(spare)? {
        File::open(file.path())?.sync_all()?;
        fs::rename(file.path(), folder.join(file.file_name()))?;
    }
    files::sync_folder(folder)
}
