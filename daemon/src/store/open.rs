//! Opening sled so that damage is neither missed nor made worse.
//!
//! sled takes a damaged record for the end of its log, and erases everything after it. So the number
//! of commits is kept both in sled and beside it, and the files are copied until the two agree.

use std::{
    fs::{self, File},
    io, panic,
    path::Path,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};

use super::{
    rewrite,
    rows::{self, key},
};
use crate::files;

/// Written after each commit but never synced, so it may be behind sled and is never ahead.
pub const COMMITS_FILE: &str = "commits";

/// sled's default of 1 GB would stay resident once filled.
const CACHE_BYTES: u64 = 2 << 20;

/// The database, and the number of commits in it.
pub fn open(folder: &Path) -> Result<(sled::Db, u64)> {
    let has_format = has_format(folder)?;
    rewrite::finish(folder)?;
    let spare = folder.join("before-open");
    // A full disk must not keep a sound store from opening.
    let has_spare = has_format && copy_sled_files(folder, &spare).is_ok();
    let opened = panic::catch_unwind(|| open_whole(folder)).unwrap_or_else(|_| Err(anyhow!("its files are damaged")));
    if opened.is_err() && has_spare {
        restore_sled_files(folder, &spare)?;
    }
    files::remove_tree(&spare)?;

    let opened = opened.map_err(|error| {
        anyhow!(
            "cannot open the store in {}: {error}. If the disk is full, free some space. Otherwise restore that \
             folder from a backup, or run `agentctl doctor --repair` to go on with what can be read",
            folder.display()
        )
    })?;
    if !has_format {
        File::open(folder.join("db"))?.sync_all()?;
        files::replace_durably(&folder.join("format"), format!("{}\n", rows::FORMAT).as_bytes())?;
        folder.parent().map(files::sync_folder).transpose()?;
    }
    Ok(opened)
}

/// False for a store that is still to be made. A format that this program cannot read is an error.
pub fn has_format(folder: &Path) -> Result<bool> {
    let format = files::if_present(fs::read_to_string(folder.join("format")))?;
    if let Some(format) = format.as_deref().map(str::trim).filter(|format| *format != rows::FORMAT.to_string()) {
        bail!(
            "the store in {} has format {format:?}, and this agentd reads format {}: upgrade agentd",
            folder.display(),
            rows::FORMAT
        );
    }
    Ok(format.is_some())
}

pub fn expected_commits(folder: &Path) -> u64 {
    fs::read_to_string(folder.join(COMMITS_FILE)).ok().and_then(|count| count.trim().parse().ok()).unwrap_or(0)
}

pub fn open_sled(folder: &Path) -> sled::Result<sled::Db> {
    // sled starts seven threads here, and each wakes every second to find no work. With the slack that
    // they inherit, they sleep until they are called.
    set_timer_slack(Duration::from_secs(24 * 60 * 60));
    let db = sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).flush_every_ms(None).open();
    set_timer_slack(Duration::ZERO);
    db
}

/// How late this thread's timeouts may end. Zero brings back the default.
fn set_timer_slack(_slack: Duration) {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_current_timer_slack((_slack.as_nanos() as u64).try_into().ok());
}

pub fn open_whole(folder: &Path) -> Result<(sled::Db, u64)> {
    fs::create_dir_all(folder.join("bodies"))?;
    let db = open_sled(folder)?;
    let commits = db.get([key::COMMITS])?.map_or(Ok(0), |row| rows::decode(&row))?;
    let expected = expected_commits(folder);
    ensure!(commits >= expected, "only {commits} of its {expected} commits can be read");
    Ok((db, commits))
}

fn sled_files(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut files = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.file_name() == "db" || file.file_name().as_encoded_bytes().starts_with(b"snap."));
    Ok(files)
}

/// The copy is deleted before it would be written out, so it costs memory bandwidth and no disk time.
pub fn copy_sled_files(folder: &Path, spare: &Path) -> io::Result<()> {
    files::remove_tree(spare)?;
    fs::create_dir(spare)?;
    let copied =
        sled_files(folder)?.iter().try_for_each(|file| fs::copy(file.path(), spare.join(file.file_name())).map(drop));
    copied.or_else(|error| files::remove_tree(spare).and(Err(error)))
}

/// They belong to one `db` file, and must go before another takes its place.
pub fn remove_snapshots(folder: &Path) -> io::Result<()> {
    let snapshots = sled_files(folder)?.into_iter().filter(|file| file.file_name() != "db");
    snapshots.map(|file| file.path()).try_for_each(fs::remove_file)
}

fn restore_sled_files(folder: &Path, spare: &Path) -> io::Result<()> {
    remove_snapshots(folder)?;
    for file in sled_files(spare)? {
        File::open(file.path())?.sync_all()?;
        fs::rename(file.path(), folder.join(file.file_name()))?;
    }
    files::sync_folder(folder)
}
