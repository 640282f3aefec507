//! Ranked search over whole logs, for `recall` and `agentctl search`.
//!
//! The index is brought up to date in the background, and a search adds whatever is still missing.

use std::{
    collections::HashMap,
    fs, mem,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agentd_protocol::{entry::Seq, method::Hit};
use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::ErrorCode;
use tokio::task::spawn_blocking;

use super::{
    Changes, Id, Log, Store,
    hits::{chunks, holder, query_terms, read, to_hits},
    index::Index,
    terms::Terms,
};

/// Added in one transaction, during which a search has to wait.
const BATCH_BYTES: usize = 256 << 10;

/// Lets the turns that end together share a transaction.
const GATHER: Duration = Duration::from_millis(500);

pub struct Searcher {
    store: Store,
    folder: PathBuf,
    /// Opened when first needed.
    index: Mutex<Option<Index>>,
    /// The logs that the background task has yet to add. `None` while no such task runs.
    behind: Mutex<Option<HashMap<Id, Arc<Log>>>>,
    /// Since the last search of all conversations.
    changes: Changes,
    /// One such search at a time, since the next relies on what this one adds.
    searching_all: Mutex<()>,
}

impl Searcher {
    pub fn new(store: Store, folder: &Path) -> Self {
        Self {
            changes: store.watch_changes(),
            store,
            folder: folder.to_owned(),
            index: Mutex::default(),
            behind: Mutex::default(),
            searching_all: Mutex::default(),
        }
    }

    /// Has the log's new entries added soon.
    pub fn notice(self: &Arc<Self>, log: &Arc<Log>) {
        if log.is_ephemeral() {
            return;
        }
        let mut behind = self.behind.lock();
        if behind.is_none() {
            tokio::spawn(self.clone().catch_up());
        }
        behind.get_or_insert_default().insert(log.id(), log.clone());
    }

    async fn catch_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(GATHER).await;
            let logs: Vec<_> = {
                let mut behind = self.behind.lock();
                behind.take_if(|logs| logs.is_empty());
                let Some(logs) = behind.as_mut() else { return };
                mem::take(logs).into_values().collect()
            };
            let searcher = self.clone();
            if let Ok(Err(error)) = spawn_blocking(move || searcher.with_index(|| Ok(&logs), |_| Ok(()))).await {
                tracing::warn!("cannot update the search index: {error:#}");
            }
        }
    }

    /// Searches one conversation, with what it shares with its parents.
    pub async fn search(self: &Arc<Self>, log: &Arc<Log>, query: &str, limit: usize) -> Result<Vec<Hit>> {
        log.sync(log.last_seq()).await?;
        let (searcher, logs, terms) = (self.clone(), [log.clone()], query_terms(query));
        spawn_blocking(move || {
            let search = |index: &Index| {
                let found = logs[0].segments().into_iter().map(|segment| index.search(&terms, Some(segment), limit));
                Ok(found.collect::<rusqlite::Result<Vec<_>>>()?.into_iter().flatten().collect())
            };
            let matches = match () {
                () if terms.is_empty() => Vec::new(),
                () if logs[0].is_ephemeral() => {
                    let index = Index::open(None)?;
                    while add_batch(&index, &mut &logs[..])? {}
                    search(&index)?
                }
                () => searcher.with_index(|| Ok(&logs), search)?,
            };
            Ok(to_hits(matches, &terms, limit, |_| Some(logs[0].clone())))
        })
        .await?
    }

    pub async fn search_all(self: &Arc<Self>, query: &str, limit: usize) -> Result<Vec<Hit>> {
        let (searcher, terms) = (self.clone(), query_terms(query));
        if terms.is_empty() {
            return Ok(Vec::new());
        }
        spawn_blocking(move || {
            let (store, _alone) = (&searcher.store, searcher.searching_all.lock());
            let matches = searcher.with_index(|| searcher.changed_logs(), |index| index.search(&terms, None, limit));
            let matches = matches.inspect_err(|_| searcher.changes.forget())?;
            Ok(to_hits(matches, &terms, limit, |found| holder(store, found.conversation, found.seq)))
        })
        .await?
    }

    fn changed_logs(&self) -> Result<Vec<Arc<Log>>> {
        let headers: Vec<_> = match self.changes.take() {
            Some(ids) => ids.into_iter().filter_map(|id| Some(self.store.named_header(id).ok()??.1)).collect(),
            None => self.store.list()?.into_iter().filter_map(|(_, header)| header.ok()).collect(),
        };
        Ok(headers.into_iter().filter_map(|header| Log::with_header(&self.store, header).ok()).collect())
    }

    /// Drops from the index whatever the store no longer holds of a removed log and its parents.
    pub async fn purge(self: &Arc<Self>, log: &Log) -> Result<()> {
        self.behind.lock().iter_mut().for_each(|behind| drop(behind.remove(&log.id())));
        let (searcher, segments) = (self.clone(), log.segments());
        let purge = move || {
            let truncate = |index: &Index| {
                segments.iter().try_for_each(|(id, _)| index.truncate(*id, searcher.store.last_seq(*id)))
            };
            searcher.with_index(|| Ok([]), |index| index.batch(|| truncate(index)))
        };
        spawn_blocking(purge).await?
    }

    pub async fn shrink(self: &Arc<Self>) -> Result<()> {
        let searcher = self.clone();
        spawn_blocking(move || searcher.with_index(|| Ok([]), Index::shrink)).await?
    }

    /// Runs `work` once the index has all of `logs`. A damaged index is built anew.
    fn with_index<T, L: AsRef<[Arc<Log>]>>(
        &self,
        logs: impl Fn() -> Result<L>,
        work: impl Fn(&Index) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let attempt = || -> Result<T> {
            let logs = logs()?;
            let (mut slot, mut logs) = (self.index.lock(), logs.as_ref());
            loop {
                let index = match &mut *slot {
                    Some(index) => index,
                    empty => {
                        fs::create_dir_all(&self.folder)?;
                        empty.insert(Index::open(Some(&self.folder.join("index.sqlite")))?)
                    }
                };
                if !add_batch(index, &mut logs)? {
                    return Ok(work(index)?);
                }
                MutexGuard::bump(&mut slot);
            }
        };
        attempt().or_else(|error| {
            let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
            if !matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
                return Err(error);
            }
            let mut slot = self.index.lock();
            *slot = None;
            self.changes.forget();
            fs::remove_dir_all(&self.folder)?;
            drop(slot);
            attempt()
        })
    }
}

/// Adds some of what is missing, drops the logs that are complete, and returns whether any is left.
fn add_batch(index: &Index, logs: &mut &[Arc<Log>]) -> rusqlite::Result<bool> {
    let (mut terms, mut bytes) = (Terms::default(), 0);
    let mut add = |log: &Log, (id, seqs): (Id, RangeInclusive<Seq>)| -> rusqlite::Result<bool> {
        for seq in (index.last_seq(id)? + 1).max(*seqs.start())..=*seqs.end() {
            if bytes > BATCH_BYTES {
                return Ok(false);
            }
            // A damaged or removed entry ends its log here, so that the others can be searched.
            let Ok((text, is_indexed)) = read(log, seq) else { break };
            let text = if is_indexed { text.as_str() } else { "" };
            let chunks = chunks(text).map(|chunk| terms.of(chunk).into_iter().map(|(_, term)| term).collect());
            index.add(id, seq, chunks)?;
            bytes += text.len() + 100;
        }
        Ok(true)
    };
    index.batch(|| {
        while let Some(log) = logs.first() {
            for segment in log.segments() {
                if !add(log, segment)? {
                    return Ok(true);
                }
            }
            *logs = &logs[1..];
        }
        Ok(false)
    })
}
