//! Taking a turn's changes back. Every step is relative to an open folder, so no link can lead it
//! out of the workspace.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::Path,
};

use agentd_protocol::{method::FileChange, rpc::RpcError};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, fchmod, mkdirat, openat, renameat, statat, symlinkat, unlinkat};

use super::{
    Recorded,
    cache::hash,
    changes::{Change, State},
    walk::{MAX_FILE_BYTES, mode_of, read_link, stamp_of},
};
use crate::{
    sandbox::{Folders, beneath},
    text,
};

impl Recorded {
    /// Unless `is_partial`, one file that cannot be taken back leaves them all as they are.
    pub fn undo(&self, folders: &Folders, is_partial: bool) -> Result<Vec<FileChange>> {
        ensure!(
            self.workspace.canonicalize().ok().as_ref() == Some(&self.workspace),
            "{} is gone",
            self.workspace.display()
        );
        let root = File::open(&self.workspace)?;
        let (mut undone, mut skipped) = (Vec::new(), Vec::new());
        for change in &self.changes {
            let is_now =
                |state: &State| current_state(&root, change.path.as_ref(), state).is_ok_and(|now| now == *state);
            let has_copy = !matches!(change.before.state, State::File { .. } | State::UncopiedFile { .. })
                || change.before.content.is_some();
            match () {
                () if is_now(&change.before.state) => {}
                () if !is_now(&change.after.state) => skipped.push((change, "changed since")),
                () if !has_copy => skipped.push((change, "too large to have been kept")),
                () => undone.push(change),
            }
        }
        if !skipped.is_empty() && !is_partial {
            let names: Vec<_> = skipped.iter().map(|(change, why)| format!("{} ({why})", change.name())).collect();
            let names = text::one_line(&names.join(", "), 2000);
            bail!(RpcError::new(
                RpcError::FAILED,
                format!("nothing was undone, because of {names}. --partial takes back the other files")
            ));
        }

        // Folders are opened up first and get their modes last, since the turn may have closed them.
        let is_there = |state: &State| *state != State::Absent;
        let present = undone.iter().filter(|change| is_there(&change.after.state));
        let wanted = undone.iter().filter(|change| is_there(&change.before.state));
        let apply = |step: fn(&File, &OsStr, &Change) -> io::Result<()>, change: &Change| {
            let done = parent_of(&root, change.path.as_ref()).and_then(|(parent, name)| step(&parent, name, change));
            done.with_context(|| {
                format!("cannot restore {}; once that is mended, run this again with --partial", change.name())
            })
        };
        present.clone().try_for_each(|change| apply(unlock, change))?;
        present.rev().try_for_each(|change| apply(remove, change))?;
        wanted.clone().try_for_each(|change| apply(create, change))?;
        wanted.rev().try_for_each(|change| apply(set_folder_mode, change))?;
        fs::remove_file(folders.changes.join(self.turn.to_string()))?;

        let is_file = |change: &Change| {
            [&change.before, &change.after]
                .iter()
                .any(|side| !matches!(side.state, State::Absent | State::Folder { .. }))
        };
        let reported = undone.into_iter().filter(|change| is_file(change)).map(|change| (change, "restored"));
        let reported = reported.chain(skipped.into_iter().map(|(change, _)| (change, "skipped")));
        Ok(reported
            .map(|(change, status)| FileChange { path: change.name(), status: status.into(), diff: String::new() })
            .collect())
    }
}

fn parent_of<'a>(root: &File, path: &'a Path) -> io::Result<(File, &'a OsStr)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    Ok((beneath::open_folder(root, parent)?, name))
}

/// In the same terms as `like`, so that the two can be compared.
fn current_state(root: &File, path: &Path, like: &State) -> io::Result<State> {
    let found = parent_of(root, path)
        .and_then(|(parent, name)| Ok((statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)?, parent, name)));
    let (stat, parent, name) = match found {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(State::Absent);
        }
        found => found?,
    };
    let mode = mode_of(&stat);
    Ok(match (FileType::from_raw_mode(stat.st_mode), like) {
        (FileType::Directory, _) => State::Folder { mode },
        (FileType::Symlink, _) => State::Link { target: read_link(&parent, name)? },
        (_, State::File { .. }) => {
            State::File { mode, hash: hash(&beneath::read_child(&parent, name, MAX_FILE_BYTES + 1)?) }
        }
        _ => State::uncopied(mode, &stamp_of(&stat)),
    })
}

fn unlock(parent: &File, name: &OsStr, change: &Change) -> io::Result<()> {
    match change.after.state {
        State::Folder { mode } => Ok(fchmod(beneath::open_child_folder(parent, name)?, to_mode(mode | 0o700))?),
        _ => Ok(()),
    }
}

/// Removes what is in the way. A file that takes a file's place replaces it in one step instead.
fn remove(parent: &File, name: &OsStr, change: &Change) -> io::Result<()> {
    match (&change.after.state, &change.before.state) {
        (State::Absent, _) | (State::Folder { .. }, State::Folder { .. }) => Ok(()),
        // It stays if it holds ignored files, or the user's.
        (State::Folder { .. }, State::Absent) => unlinkat(parent, name, AtFlags::REMOVEDIR).or(Ok(())),
        (State::Folder { .. }, _) => Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?),
        (_, State::Absent | State::Folder { .. }) => Ok(unlinkat(parent, name, AtFlags::empty())?),
        _ => Ok(()),
    }
}

fn create(parent: &File, name: &OsStr, change: &Change) -> io::Result<()> {
    let draft = format!(".agentd-undo-{:x}", fastrand::u64(..));
    match (&change.before.state, &change.after.state) {
        (State::Absent | State::UncopiedFile { .. }, _) | (State::Folder { .. }, State::Folder { .. }) => return Ok(()),
        (State::Folder { .. }, _) => return Ok(mkdirat(parent, name, Mode::RWXU)?),
        (State::Link { target }, _) => symlinkat(target, parent, &draft)?,
        (State::File { mode, .. }, _) => {
            let mut file = File::from(openat(
                parent,
                &draft,
                OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                Mode::RUSR,
            )?);
            let written = file
                .write_all(change.before.content.as_deref().unwrap_or_default())
                .and_then(|()| Ok(fchmod(&file, to_mode(*mode))?));
            // The record that holds the only other copy is about to be deleted.
            written.and_then(|()| file.sync_data()).inspect_err(|_| _ = unlinkat(parent, &draft, AtFlags::empty()))?;
        }
    }
    Ok(renameat(parent, &draft, parent, name)?)
}

fn set_folder_mode(parent: &File, name: &OsStr, change: &Change) -> io::Result<()> {
    match change.before.state {
        State::Folder { mode } => Ok(fchmod(beneath::open_child_folder(parent, name)?, to_mode(mode))?),
        _ => Ok(()),
    }
}

fn to_mode(mode: u32) -> Mode {
    Mode::from_raw_mode(mode as _)
}
