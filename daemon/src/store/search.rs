//! Ranked search over whole logs, for `recall` and `agentctl search`.
//!
//! The index is brought up to date in the background, and a search adds whatever is still missing.

use std::{
    collections::{HashMap, HashSet},
    fs, mem,
    ops::{Range, RangeInclusive},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agentd_protocol::{
    entry::{Body, Seq},
    method::Hit,
};
use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::ErrorCode;
use tokio::task::spawn_blocking;

use super::{
    Id, Log, Store,
    index::{Index, Match},
    terms::{Term, Terms},
};
use crate::text;

/// Long output is ranked in chunks, so that one line in it can stand out. They overlap by a line or so.
const CHUNK_BYTES: usize = 2000;
const OVERLAP_BYTES: usize = 200;
const EXCERPT_BYTES: usize = 300;
const MAX_QUERY_TERMS: usize = 32;

/// Added in one transaction, during which a search has to wait.
const BATCH_BYTES: usize = 256 << 10;

/// Lets the turns that end together share a transaction.
const GATHER: Duration = Duration::from_millis(500);

/// The searches' own traces would outrank what they look for.
const UNINDEXED_TOOL: &str = "recall";

pub struct Searcher {
    store: Store,
    folder: PathBuf,
    /// Opened when first needed.
    index: Mutex<Option<Index>>,
    /// The logs that the background task has yet to add. `None` while no such task runs.
    behind: Mutex<Option<HashMap<Id, Arc<Log>>>>,
}

impl Searcher {
    pub fn new(store: Store, folder: &Path) -> Self {
        Self { store, folder: folder.to_owned(), index: Mutex::new(None), behind: Mutex::new(None) }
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
            if let Ok(Err(error)) = spawn_blocking(move || searcher.with_index(&logs, |_| Ok(()))).await {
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
                () => searcher.with_index(&logs, search)?,
            };
            Ok(to_hits(matches, &terms, limit, |_| Some(&logs[0])))
        })
        .await?
    }

    pub async fn search_all(self: &Arc<Self>, query: &str, limit: usize) -> Result<Vec<Hit>> {
        let (searcher, terms) = (self.clone(), query_terms(query));
        if terms.is_empty() {
            return Ok(Vec::new());
        }
        spawn_blocking(move || {
            let headers = searcher.store.list()?.into_iter().filter_map(|(_, header)| header.ok());
            let logs: Vec<_> = headers.filter_map(|header| Log::with_header(&searcher.store, header).ok()).collect();
            let matches = searcher.with_index(&logs, |index| index.search(&terms, None, limit))?;
            // The entries of a removed parent are shown under a fork that shares them.
            let reaches = |log: &Log, found: &Match| {
                log.segments().iter().any(|(id, seqs)| *id == found.conversation && seqs.contains(&found.seq))
            };
            let holder = |found: &Match| {
                logs.iter()
                    .find(|log| log.id() == found.conversation)
                    .or_else(|| logs.iter().find(|log| reaches(log, found)))
            };
            Ok(to_hits(matches, &terms, limit, holder))
        })
        .await?
    }

    /// Drops from the index whatever the store no longer holds of a removed log and its parents.
    pub async fn purge(self: &Arc<Self>, log: &Log) -> Result<()> {
        self.behind.lock().iter_mut().for_each(|behind| drop(behind.remove(&log.id())));
        let (searcher, segments) = (self.clone(), log.segments());
        let purge = move || {
            let truncate = |index: &Index| {
                segments.iter().try_for_each(|(id, _)| index.truncate(*id, searcher.store.last_seq(*id)))
            };
            searcher.with_index(&[], |index| index.batch(|| truncate(index)))
        };
        spawn_blocking(purge).await?
    }

    pub async fn shrink(self: &Arc<Self>) -> Result<()> {
        let searcher = self.clone();
        spawn_blocking(move || searcher.with_index(&[], Index::shrink)).await?
    }

    /// Runs `work` once the index has all of `logs`. A damaged index is built anew.
    fn with_index<T>(&self, logs: &[Arc<Log>], work: impl Fn(&Index) -> rusqlite::Result<T>) -> Result<T> {
        let attempt = || -> Result<T> {
            let (mut slot, mut logs) = (self.index.lock(), logs);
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
            let chunks = (0..text.len().div_ceil(CHUNK_BYTES))
                .map(|number| terms.of(&text[chunk(text, number)]).into_iter().map(|(_, term)| term).collect());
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

/// An entry's text in full, as `recall` shows it. Offsets count in this.
pub fn readable_text(log: &Log, seq: Seq) -> Result<String> {
    Ok(read(log, seq)?.0)
}

/// Also returns whether the text is original, and not a repeat of what other entries hold.
fn read(log: &Log, seq: Seq) -> Result<(String, bool)> {
    let whole = |part: String| log.output(seq)?.map_or(anyhow::Ok(part), |whole| Ok(String::from_utf8(whole.into())?));
    Ok(match log.entry(seq)?.body {
        Body::TurnStarted(spec) => (spec.text.unwrap_or_default(), true),
        Body::Reply(reply) => {
            let calls = reply.calls().filter(|call| call.name != UNINDEXED_TOOL).map(|call| call.describe());
            (
                Some(reply.text())
                    .filter(|text| !text.is_empty())
                    .into_iter()
                    .chain(calls)
                    .collect::<Vec<_>>()
                    .join("\n"),
                true,
            )
        }
        Body::ToolResult(result) => {
            let plan = result.plan.iter().flatten().map(ToString::to_string);
            let mut text = whole(result.output)?;
            result.diff.into_iter().chain(plan).chain(result.note).for_each(|part| text.extend(["\n", &part]));
            (text, result.name != UNINDEXED_TOOL)
        }
        Body::Instructions { text, outline, .. } => (whole(text)?, outline),
        Body::Pinned { text } | Body::Steered { text, .. } | Body::Attached { text, .. } => (text, true),
        Body::Compaction(compaction) => (compaction.summary, false),
        other => (serde_json::to_string(&other)?, false),
    })
}

/// A chunk starts after white space where there is some nearby, so that no word is split.
fn chunk(text: &str, number: usize) -> Range<usize> {
    let boundary = |position: usize| {
        let position = text.ceil_char_boundary(position);
        let nearby = text.as_bytes()[position..].iter().take(OVERLAP_BYTES / 2);
        position + nearby.into_iter().position(u8::is_ascii_whitespace).map_or(0, |space| space + 1)
    };
    let start = if number == 0 { 0 } else { boundary(number * CHUNK_BYTES) };
    start..boundary((number + 1) * CHUNK_BYTES + OVERLAP_BYTES)
}

fn query_terms(query: &str) -> Vec<Term> {
    let mut seen = HashSet::new();
    Terms::default()
        .of(query)
        .into_iter()
        .map(|(_, term)| term)
        .filter(|term| seen.insert(*term))
        .take(MAX_QUERY_TERMS)
        .collect()
}

fn to_hits<'a>(
    mut matches: Vec<Match>,
    query: &[Term],
    limit: usize,
    holder: impl Fn(&Match) -> Option<&'a Arc<Log>>,
) -> Vec<Hit> {
    matches.sort_by(|a, b| a.rank.0.cmp(&b.rank.0).then(a.rank.1.total_cmp(&b.rank.1)));
    // What shares only a common word with the query would waste the model's window. Scores are negative.
    let weakest = matches.iter().map(|found| found.rank.1).fold(0.0, f64::min) / 20.0;
    let mut seen = HashSet::new();
    matches.retain(|found| (!found.rank.0 || found.rank.1 <= weakest) && seen.insert((found.conversation, found.seq)));
    let hit = |found: &Match| {
        let log = holder(found)?;
        let text = readable_text(log, found.seq).ok()?;
        let range = excerpt(&text, chunk(&text, found.chunk), query)?;
        Some(Hit {
            conversation: log.name().to_owned(),
            seq: found.seq,
            offset: range.start,
            excerpt: text::one_line(&text[range], EXCERPT_BYTES),
        })
    };
    matches.iter().filter_map(hit).take(limit).collect()
}

/// The stretch of a chunk in which most of the query's terms come together, the rarer ones counting more.
fn excerpt(text: &str, chunk: Range<usize>, query: &[Term]) -> Option<Range<usize>> {
    let mut found = Terms::default().of(&text[chunk.clone()]);
    found.retain(|(_, term)| query.contains(term));
    let mut counts = HashMap::new();
    found.iter().for_each(|(_, term)| *counts.entry(*term).or_insert(0) += 1);
    let score = |first: &usize| {
        let near: HashSet<_> = found[*first..]
            .iter()
            .take_while(|(at, _)| *at < found[*first].0 + EXCERPT_BYTES / 2)
            .map(|(_, term)| term)
            .collect();
        near.into_iter().map(|term| 1000 + 1000 / counts[term]).sum::<usize>()
    };
    let position = chunk.start + found[(0..found.len()).rev().max_by_key(score)?].0;
    let earliest = text.floor_char_boundary(position.saturating_sub(EXCERPT_BYTES / 3));
    let start = text[earliest..position].rfind('\n').map_or(earliest, |line_end| earliest + line_end + 1);
    Some(start..text.floor_char_boundary(start + EXCERPT_BYTES))
}
