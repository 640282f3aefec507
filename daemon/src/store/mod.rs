//! Conversations on disk.
//!
//! sled holds a header for each conversation, a row for each entry, and the indexes. Anything large
//! goes to one append-only file for each conversation, since sled neither syncs nor frees large
//! values. One thread does all the writing.

mod changes;
mod header;
mod hits;
mod index;
mod log;
mod open;
mod repair;
mod rewrite;
mod rows;
mod search;
mod terms;
mod writer;

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
};

use agentd_protocol::entry::{Seq, TurnNumber};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{SetOnce, oneshot};

pub use self::{
    changes::Changes,
    header::{Header, Id},
    hits::readable_text,
    log::Log,
    repair::repair,
    rows::{KeyHash, Submitted},
    search::Searcher,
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
    /// Only a rewrite replaces it.
    db: Arc<RwLock<sled::Db>>,
    folder: Arc<Path>,
    watchers: Arc<Mutex<Vec<Changes>>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let (db, commits) = open::open(folder)?;
        let tables = Tables::new(db, folder);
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

    /// The names that start with `prefix`, in order.
    pub fn names_from(&self, prefix: &str) -> impl Iterator<Item = Result<String>> + use<> {
        self.tables.db.read().scan_prefix(key::name(prefix)).keys().map(|key| Ok(String::from_utf8(key?[1..].into())?))
    }

    /// This workspace's conversations, from the one that was last sent a turn. The empty path stands for none.
    pub fn latest_in(&self, path_or_id: &OsStr) -> impl Iterator<Item = Result<Id>> + use<> {
        self.tables.scan(&key::workspace(path_or_id)).rev()
    }

    /// The conversations that have a turn running or queued.
    pub fn unfinished(&self) -> Result<Vec<Id>> {
        self.tables.scan(&[key::UNFINISHED]).collect()
    }

    /// Every conversation, with its name.
    pub fn list(&self) -> Result<Vec<(String, Result<Header>)>> {
        if let Ok(headers) = self.tables.scan(&[key::HEADER]).collect::<Result<Vec<Header>>>() {
            return Ok(headers.into_iter().filter_map(|header| Some((header.name.clone()?, Ok(header)))).collect());
        }
        // Going by name is several times slower, but lists a damaged header rather than skipping it.
        let header = |name: &str| self.tables.header(self.find(name)?.context("it is being removed")?);
        self.names_from("").map(|name| name.map(|name| (name.clone(), header(&name)))).collect()
    }

    pub fn watch_changes(&self) -> Changes {
        self.tables.watchers.lock().push_mut(Changes::default()).clone()
    }

    /// `None` once it is removed.
    pub fn named_header(&self, id: Id) -> Result<Option<(String, Header)>> {
        Ok(self.tables.get::<Header>(&key::header(id))?.and_then(|header| Some((header.name.clone()?, header))))
    }

    /// Rewrites sled's file, which otherwise neither shrinks nor forgets. Writes wait meanwhile. No log
    /// may be on its way to a name: one that has neither a name nor a fork is deleted.
    pub async fn rewrite(&self) -> Result<()> {
        let (done, rewritten) = oneshot::channel();
        self.wait_for(Some(Job::Rewrite(done))).await?;
        rewritten.await?
    }

    pub fn bytes_on_disk(&self) -> Result<u64> {
        let files = fs::read_dir(&self.tables.folder)?.chain(fs::read_dir(self.tables.folder.join("bodies"))?);
        Ok(files.filter_map(|file| file.ok()?.metadata().ok()).map(|file| file.blocks() * 512).sum())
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
    fn new(db: sled::Db, folder: &Path) -> Self {
        Self { db: Arc::new(RwLock::new(db)), folder: folder.into(), watchers: Arc::default() }
    }

    fn get<T: serde::de::DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        self.db.read().get(key)?.map(|value| rows::decode(&value)).transpose()
    }

    fn scan<T: serde::de::DeserializeOwned>(
        &self,
        prefix: &[u8],
    ) -> impl DoubleEndedIterator<Item = Result<T>> + use<T> {
        self.db.read().scan_prefix(prefix).values().map(|value| rows::decode(&value?))
    }

    /// Each with the last entry that it shares. Damaged rows are left out.
    fn forks(&self, parent: Id) -> impl Iterator<Item = (Id, Seq)> + use<> {
        let rows = self.db.read().scan_prefix(key::forks(parent)).map_while(Result::ok);
        rows.filter_map(|(key, seq)| Some((Id(u64::from_be_bytes(*key.last_chunk()?)), rows::decode(&seq).ok()?)))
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
