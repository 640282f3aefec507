//! One conversation's append-only log, on disk or in memory.

use std::{
    collections::VecDeque,
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
};

use agentd_protocol::entry::{Body, Entry, Outcome, Seq, Status, TurnNumber};
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Header, Id, KeyHash, Store, Submitted, writer::Job};
use crate::clock::now;

/// At most one is appended to for a conversation at a time.
pub struct Log {
    id: Id,
    name: Name,
    /// An ephemeral log has none, and so never lets go of its records.
    store: Option<Store>,
    /// The conversations that hold the first entries, nearest first, each with its last shared entry.
    ancestors: Vec<(Id, Seq)>,
    tail: Mutex<Tail>,
    saved: watch::Sender<Seq>,
}

/// The first name and each one since, so that a name can be borrowed without a lock.
struct Name(String, OnceLock<Box<Name>>);

impl Name {
    fn latest(&self) -> &Self {
        std::iter::successors(Some(self), |name| name.1.get().map(Box::as_ref)).last().unwrap_or(self)
    }
}

struct Tail {
    header: Header,
    /// The newest records, until they are on disk.
    unsaved: VecDeque<Record>,
}

#[derive(Clone)]
pub(super) struct Record {
    pub json: Bytes,
    pub output: Option<Bytes>,
    pub submit: Option<(KeyHash, Submitted)>,
}

impl Log {
    /// A log that is stored from its first entry on.
    pub fn create(store: &Store, name: String) -> Arc<Self> {
        Self::new(Some(store), Header::new(name), Vec::new())
    }

    /// A stored log that nothing finds, lists or recovers until it is renamed.
    pub fn unnamed(store: &Store) -> Arc<Self> {
        Self::new(Some(store), Header { name: None, ..Header::new(String::new()) }, Vec::new())
    }

    pub fn ephemeral(name: String) -> Arc<Self> {
        Self::new(None, Header::new(name), Vec::new())
    }

    pub fn open(store: &Store, id: Id) -> Result<Arc<Self>> {
        Self::with_header(store, store.tables.header(id).context("the conversation is damaged")?)
    }

    pub(super) fn with_header(store: &Store, header: Header) -> Result<Arc<Self>> {
        let mut ancestors = Vec::from_iter(header.parent);
        while let Some((id, _)) = ancestors.last()
            && let Some(parent) = store.tables.header(*id).context("the conversation's parent is damaged")?.parent
        {
            ancestors.push(parent);
        }
        Ok(Self::new(Some(store), header, ancestors))
    }

    fn new(store: Option<&Store>, header: Header, ancestors: Vec<(Id, Seq)>) -> Arc<Self> {
        Arc::new(Self {
            id: header.id,
            name: Name(header.name.clone().unwrap_or_default(), OnceLock::new()),
            store: store.cloned(),
            ancestors,
            saved: watch::Sender::new(header.last_seq),
            tail: Mutex::new(Tail { header, unsaved: VecDeque::new() }),
        })
    }

    /// A log that shares this one's entries up to `at`, without copying them.
    pub fn fork(&self, name: String, at: Seq) -> Result<Arc<Self>> {
        let store = self.store.as_ref().context("an ephemeral conversation cannot be forked")?;
        let mut ancestors = vec![(self.owner(at), at)];
        ancestors.extend(self.ancestors.iter().filter(|(_, last)| *last < at));
        let source = self.header();
        let mut header = Header { title: source.title, turns: source.turns, ..Header::new(name) };
        (header.model, header.workspace) = (source.model, source.workspace);

        // The last turn to start decides the model, the workspace and the status.
        let mut finished = Vec::new();
        for seq in (1..=at).rev() {
            let entry = self.entry(seq)?;
            match entry.body {
                Body::TurnFinished(_) => finished.push(entry),
                Body::TurnStarted(_) => {
                    header.apply(&entry);
                    finished.iter().for_each(|entry| header.apply(entry));
                    break;
                }
                _ => {}
            }
        }
        (header.parent, header.last_seq, header.submitted) = (Some(ancestors[0]), at, now());

        let fork = Self::new(Some(store), header.clone(), ancestors);
        if let Some((turn, _)) = header.open_turns.first() {
            let error = "the conversation was forked in the middle of this turn".to_owned();
            fork.append(*turn, Body::TurnFinished(Outcome::new(Status::Interrupted, Some(error))))?;
        } else {
            store.send(Job::Append { log: fork.clone(), header: Box::new(header), record: None });
        }
        Ok(fork)
    }

    pub fn id(&self) -> Id {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name.latest().0
    }

    /// The name must be free. It is on disk after the store's next flush.
    pub fn rename(self: &Arc<Self>, name: String) -> Result<()> {
        let store = self.store.as_ref().context("an ephemeral conversation cannot be renamed")?;
        let mut tail = self.tail.lock();
        self.name.latest().1.get_or_init(|| Box::new(Name(name.clone(), OnceLock::new())));
        tail.header.name = Some(name);
        store.send(Job::Append { log: self.clone(), header: Box::new(tail.header.clone()), record: None });
        Ok(())
    }

    pub fn is_ephemeral(&self) -> bool {
        self.store.is_none()
    }

    pub fn header(&self) -> Header {
        self.tail.lock().header.clone()
    }

    pub fn last_seq(&self) -> Seq {
        self.tail.lock().header.last_seq
    }

    /// Adds an entry, which can be read at once and is on disk within milliseconds.
    pub fn append(self: &Arc<Self>, turn: TurnNumber, body: Body) -> Result<Seq> {
        self.push(turn, now(), body, None, None)
    }

    /// Adds a tool's result together with the whole output that it was cut from.
    pub fn append_with_output(self: &Arc<Self>, turn: TurnNumber, body: Body, output: Option<Bytes>) -> Result<Seq> {
        self.push(turn, now(), body, output, None)
    }

    /// Adds an entry of another log, with its own time.
    pub fn append_copy(self: &Arc<Self>, entry: Entry, output: Option<Bytes>) -> Result<Seq> {
        self.push(entry.turn, entry.time.min(now()), entry.body, output, None)
    }

    /// Adds a turn's first entry and, in the same commit, the submit's key and request hashes.
    pub fn append_submit(
        self: &Arc<Self>,
        turn: TurnNumber,
        body: Body,
        key: KeyHash,
        request: KeyHash,
    ) -> Result<Seq> {
        self.push(turn, now(), body, None, Some((key, request)))
    }

    fn push(
        self: &Arc<Self>,
        turn: TurnNumber,
        time: u64,
        body: Body,
        output: Option<Bytes>,
        submit: Option<(KeyHash, KeyHash)>,
    ) -> Result<Seq> {
        let mut tail = self.tail.lock();
        let seq = tail.header.last_seq + 1;
        let entry = Entry { seq, turn, time, body };
        let submit = submit.map(|(key, request)| (key, Submitted { conversation: self.id, turn, seq, request }));
        let record = Record { json: serde_json::to_vec(&entry)?.into(), output, submit };
        tail.header.apply(&entry);
        if tail.header.name.is_none() {
            // An imported turn was not sent here, so it must not become what `--continue` goes on with.
            tail.header.submitted = 0;
        }
        tail.unsaved.push_back(record.clone());
        match &self.store {
            Some(store) => {
                store.send(Job::Append {
                    log: self.clone(),
                    header: Box::new(tail.header.clone()),
                    record: Some(record),
                });
            }
            None => drop(self.saved.send_replace(seq)),
        }
        Ok(seq)
    }

    /// Waits until the entries up to `seq` are on disk.
    pub async fn sync(&self, seq: Seq) -> Result<()> {
        let Some(store) = self.store.as_ref().filter(|_| *self.saved.borrow() < seq) else { return Ok(()) };
        store.send(Job::Sync(None));
        let mut saved = self.saved.subscribe();
        tokio::select! {
            biased;
            _ = saved.wait_for(|saved| *saved >= seq) => Ok(()),
            error = store.failure() => Err(error),
        }
    }

    /// The last entry that is on disk. Clients are shown no later one.
    pub fn watch_saved(&self) -> watch::Receiver<Seq> {
        self.saved.subscribe()
    }

    pub(super) fn saved(&self, seq: Seq) {
        let mut tail = self.tail.lock();
        let written = tail.unsaved.len().saturating_sub((tail.header.last_seq - seq) as usize);
        tail.unsaved.drain(..written);
        drop(tail);
        self.saved.send_replace(seq);
    }

    pub fn entry(&self, seq: Seq) -> Result<Entry> {
        serde_json::from_slice(&self.json(seq)?).map_err(|error| self.damaged(seq, error.into()))
    }

    pub fn json(&self, seq: Seq) -> Result<Bytes> {
        if let Some(record) = self.unsaved(seq) {
            return Ok(record.json);
        }
        let (tables, owner) = (&self.store()?.tables, self.owner(seq));
        tables.row(owner, seq).and_then(|row| tables.load(owner, row.entry)).map_err(|error| self.damaged(seq, error))
    }

    /// The whole text behind an entry that holds only part of it.
    pub fn output(&self, seq: Seq) -> Result<Option<Bytes>> {
        if let Some(record) = self.unsaved(seq) {
            return Ok(record.output);
        }
        let (tables, owner) = (&self.store()?.tables, self.owner(seq));
        let row = tables.row(owner, seq);
        row.and_then(|row| row.output.map(|output| tables.load(owner, output)).transpose())
            .map_err(|error| self.damaged(seq, error))
    }

    /// Which conversation holds which of the saved entries.
    pub(super) fn segments(&self) -> Vec<(Id, RangeInclusive<Seq>)> {
        let ends: Vec<_> =
            [(self.id, *self.saved.borrow())].into_iter().chain(self.ancestors.iter().copied()).collect();
        let starts = ends.iter().skip(1).map(|(_, last)| last + 1).chain([1]);
        ends.iter().zip(starts).map(|((id, last), first)| (*id, first..=*last)).collect()
    }

    fn unsaved(&self, seq: Seq) -> Option<Record> {
        let tail = self.tail.lock();
        let newer = tail.header.last_seq.checked_sub(seq)?;
        tail.unsaved.iter().nth_back(newer as usize).cloned()
    }

    fn store(&self) -> Result<&Store> {
        self.store.as_ref().context("no such entry")
    }

    fn owner(&self, seq: Seq) -> Id {
        self.ancestors.iter().rfind(|(_, last)| seq <= *last).map_or(self.id, |(id, _)| *id)
    }

    fn damaged(&self, seq: Seq, cause: anyhow::Error) -> anyhow::Error {
        let name = self.name();
        let way_out = match seq {
            0 | 1 => format!("`agentctl rm {name}` deletes the conversation"),
            _ => format!("`agentctl fork {name} --at {}` goes on from before it", seq - 1),
        };
        anyhow!(
            "entry {seq} of `{name}` is damaged ({cause:#}); {way_out}, and `agentctl doctor --repair` keeps all but the damaged entries"
        )
    }
}
