//! A conversation's data folder, and the daemon's own record of what is in it.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use agentd_protocol::{
    entry::TurnNumber,
    equipment::{Delivery, Produced},
};
use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Destination, Inbox,
    tree::{self, Stamp},
};
use crate::{files, sandbox::Folders, tables};

/// No result of a turn's, though it may have made them.
const WORKING_FOLDERS: &[&str] = &["node_modules", "__pycache__", "venv"];

/// `files put` may come during a turn. A change is short, so all records share the lock.
static CHANGING: Mutex<()> = Mutex::new(());

/// Its methods block.
#[derive(Clone)]
pub struct Shelf {
    pub folder: PathBuf,
    record_file: PathBuf,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// The user's files, in the order that they came.
    given: Vec<Given>,
    /// Each file as it was last seen, and the turn that made it so. The user is turn 0.
    seen: BTreeMap<PathBuf, (Stamp, TurnNumber)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Given {
    pub name: String,
    pub is_piped: bool,
    /// What the model is told. Absent until a turn has looked at it.
    pub description: Option<String>,
}

impl Shelf {
    pub fn new(folders: &Folders) -> Self {
        Self { folder: folders.data.clone(), record_file: folders.records.join("files.json") }
    }

    /// Takes in a delivery, unless that has been done. A file replaces one of the same name.
    pub fn take(&self, inbox: &Inbox, delivery: &Delivery) -> Result<()> {
        let source = inbox.folder(delivery);
        let waiting: Vec<_> = delivery.files.iter().filter(|file| source.join(&file.name).exists()).collect();
        if waiting.is_empty() {
            return Ok(());
        }
        // The record comes first, since a crash between the two then only repeats both.
        self.change(|record| {
            for file in &waiting {
                record.given.retain(|given| given.name != file.name);
                record.given.push(Given { name: file.name.clone(), is_piped: file.is_piped, description: None });
                record.seen.insert(file.name.clone().into(), (Stamp::of(&source.join(&file.name).metadata()?), 0));
            }
            Ok(())
        })?;
        fs::create_dir_all(&self.folder)?;
        for name in waiting.iter().map(|file| &file.name) {
            fs::rename(source.join(name), self.folder.join(name)).with_context(|| format!("cannot stage {name}"))?;
        }
        files::sync_folder(&self.folder)?;
        inbox.discard(delivery);
        Ok(())
    }

    pub fn given(&self) -> Result<Vec<Given>> {
        Ok(self.read()?.given)
    }

    pub fn set_descriptions(&self, described: &[Given]) -> Result<()> {
        self.change(|record| {
            for given in &mut record.given {
                if let Some(described) = described.iter().find(|each| each.name == given.name) {
                    given.clone_from(described);
                }
            }
            Ok(())
        })
    }

    pub fn open(&self, name: &str) -> io::Result<File> {
        tree::open(&self.folder, name.as_ref())
    }

    /// Cheap enough for every turn.
    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.folder).map_or(true, |mut children| children.next().is_none())
    }

    /// By relative path.
    pub fn list(&self) -> Vec<Produced> {
        tree::walk(&self.folder, |_| false)
            .into_iter()
            .map(|(path, Stamp { bytes, .. })| Produced { path, bytes })
            .collect()
    }

    /// The files that this turn has written, by relative path.
    pub fn produced(&self, turn: TurnNumber) -> Result<Vec<Produced>> {
        let is_working_file = |name: &OsStr| {
            let name = name.to_string_lossy();
            let is_sqlites_own = ["-journal", "-wal", "-shm"].iter().any(|ending| name.ends_with(ending));
            name.starts_with('.') || name == tables::DATABASE || is_sqlites_own || WORKING_FOLDERS.contains(&&*name)
        };
        self.change(|record| {
            let writer = |(path, stamp)| {
                let seen = record.seen.get(&path).filter(|(seen, _)| *seen == stamp);
                (path, seen.copied().unwrap_or((stamp, turn)))
            };
            record.seen = tree::walk(&self.folder, is_working_file).into_iter().map(writer).collect();
            let written = record.seen.iter().filter(|(_, (_, writer))| *writer == turn);
            Ok(written.map(|(path, (stamp, _))| Produced { path: path.clone(), bytes: stamp.bytes }).collect())
        })
    }

    /// Returns them with the paths of their copies.
    pub fn copy_out(&self, files: Vec<Produced>, folder: &Path, umask: u32) -> Result<Vec<Produced>> {
        let copy_all = || {
            let destination = Destination::open(folder, umask)?;
            let copy = |file: Produced| Ok(Produced { path: destination.copy(&self.folder, &file.path)?, ..file });
            files.into_iter().map(copy).collect::<io::Result<_>>()
        };
        copy_all()
            .with_context(|| format!("cannot copy the files in {} to {}", self.folder.display(), folder.display()))
    }

    /// Gives a fork its own copy of everything.
    pub fn copy_to(&self, other: &Self) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut copied = self.read()?;
        copied.seen.values_mut().for_each(|(_, writer)| *writer = 0);
        self.copy_out(self.list(), &Destination::resolve(&other.folder)?, 0o077)?;
        other.change(|record| {
            *record = copied;
            Ok(())
        })
    }

    fn read(&self) -> Result<Record> {
        let json = files::if_present(fs::read(&self.record_file))?;
        // Without it, the files are still there.
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    fn change<T>(&self, change: impl FnOnce(&mut Record) -> Result<T>) -> Result<T> {
        let _changing = CHANGING.lock();
        let before = self.read()?;
        let mut record = before.clone();
        let result = change(&mut record)?;
        if record != before {
            files::replace_durably(&self.record_file, &serde_json::to_vec(&record)?)?;
        }
        Ok(result)
    }
}
