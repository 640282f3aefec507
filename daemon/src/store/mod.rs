//! Conversations on disk.
//!
//! sled holds a header for each conversation, a row for each entry, and the indexes. Anything large
//! goes to one append-only file for each conversation, since sled neither syncs nor frees large
//! values. One thread does all the writing.

mod header;
mod index;
mod log;
mod open;
mod rows;
mod search;
mod terms;
mod writer;

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
};

use agentd_protocol::entry::{Seq, TurnNumber};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use tokio::sync::{SetOnce, oneshot};

pub use self::{
    header::{Header, Id, now},
    log::Log,
    rows::{KeyHash, Submitted},
    search::{Searcher, readable_text},
};
use self::{
    rows::{Row, Stored, key},
    writer::{Job, Writer},
};

#[derive(Clone)]
pub struct Store {
    tables: Tables,
    jobs: mpsc::Sender<Job>,
    failure: Arc<SetOnce<String>>,
}

/// Read access, for any thread.
#[derive(Clone)]
struct Tables {
    db: sled::Db,
    folder: Arc<Path>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let (db, commits) = open::open(folder)?;
        let tables = Tables { db, folder: folder.into() };
        let (jobs, inbox) = mpsc::channel();
        let failure = Arc::new(SetOnce::new());
        let writer = Writer::new(tables.clone(), commits, failure.clone())?;
        thread::Builder::new().name("store".into()).spawn(move || writer.run(&inbox))?;
        Ok(Self { tables, jobs, failure })
    }

    /// Resolves once a write has failed. Nothing is written after that: what sled holds in memory
    /// may be ahead of the disk, so only a new process can go on.
    pub async fn failure(&self) -> anyhow::Error {
        anyhow!(self.failure.wait().await.clone())
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(anyhow!(failure.clone())))
    }

    pub fn find(&self, name: &str) -> Result<Option<Id>> {
        self.tables.get(&key::name(name))
    }

    pub fn find_submit(&self, hash: &KeyHash) -> Result<Option<Submitted>> {
        self.tables.get(&key::submit(hash))
    }

    /// The conversation of this workspace that was last sent a turn. The empty path stands for none.
    pub fn latest_in(&self, path_or_id: &OsStr) -> Result<Option<Id>> {
        let newest = self.tables.db.scan_prefix(key::workspace(path_or_id)).values().next_back();
        newest.map(|value| rows::decode(&value?)).transpose()
    }

    /// The conversations that have a turn running or queued.
    pub fn unfinished(&self) -> Result<Vec<Id>> {
        self.tables.scan(&[key::UNFINISHED]).collect()
    }

    /// Every conversation, by name, so that a damaged header is listed rather than skipped.
    pub fn list(&self) -> Result<Vec<(String, Result<Header>)>> {
        let named = self.tables.db.scan_prefix([key::NAME]).map(|row| {
            let (key, id) = row?;
            let header = rows::decode(&id).and_then(|id| self.tables.header(id));
            Ok((String::from_utf8_lossy(&key[1..]).into_owned(), header))
        });
        named.collect()
    }

    /// Deletes a conversation. The entries that its forks share stay until those go too.
    pub async fn remove(&self, id: Id) -> Result<()> {
        self.wait_for(Some(Job::Remove(id))).await
    }

    /// The last entry that the store holds for a conversation, removed or not.
    fn last_seq(&self, id: Id) -> Seq {
        self.tables.header(id).map_or(0, |header| header.last_seq)
    }

    /// Waits until everything appended so far is on disk.
    pub async fn flush(&self) -> Result<()> {
        self.wait_for(None).await
    }

    async fn wait_for(&self, job: Option<Job>) -> Result<()> {
        let (done, synced) = oneshot::channel();
        job.into_iter().chain([Job::Sync(Some(done))]).for_each(|job| self.send(job));
        match synced.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.failure().await),
        }
    }

    fn send(&self, job: Job) {
        // The writer is gone only after a failure, which every waiter is told of.
        let _ = self.jobs.send(job);
    }
}

impl Tables {
    fn get<T: serde::de::DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        self.db.get(key)?.map(|value| rows::decode(&value)).transpose()
    }

    fn scan<T: serde::de::DeserializeOwned>(&self, prefix: &[u8]) -> impl Iterator<Item = Result<T>> + use<T> {
        self.db.scan_prefix(prefix).values().map(|value| rows::decode(&value?))
    }

    fn header(&self, id: Id) -> Result<Header> {
        self.get(&key::header(id))?.context("its header is missing")
    }

    /// Rows are read one by one: sled's scans ignore the cache limit.
    fn row(&self, id: Id, seq: Seq) -> Result<Row> {
        self.get(&key::entry(id, seq))?.context("its row is missing")
    }

    fn load(&self, id: Id, stored: Stored) -> Result<Bytes> {
        match stored {
            Stored::Inline(bytes) => Ok(bytes.into()),
            Stored::File { offset, length, checksum } => {
                let path = self.bodies(id);
                let mut bytes = vec![0; length as usize];
                let read = File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset));
                read.with_context(|| format!("cannot read {}", path.display()))?;
                ensure!(rows::checksum(&bytes) == checksum, "{} was altered", path.display());
                Ok(bytes.into())
            }
        }
    }

    fn bodies(&self, id: Id) -> PathBuf {
        self.folder.join("bodies").join(id.to_string())
    }
}

/// A turn and the entry with which it begins.
pub type TurnStart = (TurnNumber, Seq);
