//! The thread that writes: it commits whatever has gathered with one sync.

use std::{
    cell::Cell,
    collections::{HashMap, hash_map},
    fs::{self, File, OpenOptions},
    io::{Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use agentd_protocol::entry::Seq;
use anyhow::{Result, anyhow};
use sled::Batch;
use tokio::sync::{SetOnce, oneshot};

use super::{
    Header, Id, Log, Tables,
    log::Record,
    open::{self, COMMITS_FILE},
    rewrite,
    rows::{self, Row, Stored, key},
};
use crate::files;

/// How long entries that nobody waits for are held, so that they share the next one's sync.
const GATHER: Duration = Duration::from_millis(3);

/// Bounds the files that one commit holds open.
const MAX_GROUP: usize = 256;

pub enum Job {
    /// Writes the header as it stands after the record. A new fork or name has no record.
    Append {
        log: Arc<Log>,
        header: Box<Header>,
        record: Option<Record>,
    },
    Remove(Id),
    /// Its failure leaves the store as it was.
    Rewrite(oneshot::Sender<Result<()>>),
    /// Commits now.
    Sync(Option<oneshot::Sender<()>>),
}

pub struct Writer {
    tables: Tables,
    /// sled's `flush` stops short of the disk's own cache, so this is synced after it.
    db_file: File,
    commits: Cell<u64>,
    commits_file: File,
    failure: Arc<SetOnce<String>>,
}

impl Writer {
    pub fn new(tables: Tables, commits: u64, failure: Arc<SetOnce<String>>) -> Result<Self> {
        let db_file = File::open(tables.folder.join("db"))?;
        let commits_file =
            File::options().write(true).create(true).truncate(false).open(tables.folder.join(COMMITS_FILE))?;
        Ok(Self { tables, db_file, commits: Cell::new(commits), commits_file, failure })
    }

    pub fn run(mut self, inbox: &Receiver<Job>) {
        while let Some(group) = next_group(inbox) {
            let mut jobs = group.into_iter();
            let done = panic::catch_unwind(AssertUnwindSafe(|| {
                self.commit(jobs.as_slice())?;
                jobs.try_for_each(|job| self.finish(job))
            }));
            if let Err(error) = done.unwrap_or_else(|_| Err(anyhow!("its files are damaged"))) {
                let folder = self.tables.folder.display();
                let _ = self.failure.set(format!(
                    "cannot write to the store in {folder}: {error:#}. If the disk is full, free some space and \
                     try again: everything acknowledged is kept"
                ));
                return;
            }
        }
    }

    fn finish(&mut self, job: Job) -> Result<()> {
        match job {
            Job::Append { log, header, .. } => log.saved(header.last_seq),
            Job::Rewrite(done) => {
                self.remove_unreachable()?;
                let prepared = rewrite::prepare(&self.tables.db.read(), &self.tables.folder);
                if prepared.is_ok() {
                    rewrite::finish(&self.tables.folder)?;
                    let (db, _) = open::open_whole(&self.tables.folder)?;
                    *self.tables.db.write() = db;
                    self.db_file = File::open(self.tables.folder.join("db"))?;
                }
                let _ = done.send(prepared);
            }
            Job::Sync(Some(done)) => drop(done.send(())),
            Job::Sync(None) | Job::Remove(_) => {}
        }
        Ok(())
    }

    /// Deletes what a crash has left of an import or a removal.
    fn remove_unreachable(&self) -> Result<()> {
        let unnamed = self.tables.scan::<Header>(&[key::HEADER]).flatten().filter(|header| header.name.is_none());
        unnamed.map(|header| header.id).collect::<Vec<_>>().into_iter().try_for_each(|id| self.remove(id))
    }

    fn commit(&self, group: &[Job]) -> Result<()> {
        let mut batch = Batch::default();
        let mut bodies = Bodies { tables: &self.tables, files: HashMap::new(), created: false };
        let mut headers = HashMap::new();
        for job in group {
            let Job::Append { header, record, .. } = job else { continue };
            headers.insert(header.id, header);
            let Some(record) = record else { continue };
            let row = Row {
                entry: bodies.store(header.id, &record.json)?,
                output: record.output.as_ref().map(|output| bodies.store(header.id, output)).transpose()?,
                submit: record.submit.map(|(hash, _)| hash),
            };
            batch.insert(key::entry(header.id, header.last_seq), rows::encode(&row)?);
            if let Some((hash, submitted)) = &record.submit {
                batch.insert(key::submit(hash), rows::encode(submitted)?);
            }
        }
        if !headers.is_empty() {
            for (id, header) in &headers {
                self.replace_header(&mut batch, *id, Some(header))?;
            }
            // A row must never reach the disk before the body that it points to.
            bodies.sync()?;
            self.apply(batch, &Vec::from_iter(headers.into_keys()))?;
        }
        for job in group {
            if let Job::Remove(id) = job {
                self.remove(*id)?;
            }
        }
        Ok(())
    }

    fn apply(&self, mut batch: Batch, changed: &[Id]) -> Result<()> {
        self.commits.update(|commits| commits + 1);
        batch.insert(&[key::COMMITS], rows::encode(&self.commits.get())?);
        let db = self.tables.db.read();
        db.apply_batch(batch)?;
        db.flush()?;
        self.db_file.sync_data()?;
        self.tables.watchers.lock().iter().for_each(|changes| changes.note(changed));
        // The commit stands even if this fails, which only makes the check at the next start weaker.
        let _ = self.commits_file.write_all_at(format!("{:20}\n", self.commits.get()).as_bytes(), 0);
        Ok(())
    }

    fn replace_header(&self, batch: &mut Batch, id: Id, header: Option<&Header>) -> Result<()> {
        let indexes = |header: Option<&Header>| header.map_or(Ok(Vec::new()), rows::indexes);
        let old = indexes(self.tables.get(&key::header(id))?.as_ref())?;
        let new = indexes(header)?;
        for (key, _) in old.iter().filter(|row| !new.contains(row)) {
            batch.remove(key.as_slice());
        }
        for (key, value) in new.iter().filter(|row| !old.contains(row)) {
            batch.insert(key.as_slice(), value.as_slice());
        }
        match header {
            Some(header) => batch.insert(key::header(id), rows::encode(header)?),
            None => batch.remove(key::header(id)),
        }
        Ok(())
    }

    /// Takes away the name, and then every entry that no conversation reaches, up the line of parents.
    fn remove(&self, id: Id) -> Result<()> {
        let mut next = self.tables.get::<Header>(&key::header(id))?;
        while let Some(mut header) = next {
            let id = header.id;
            let inherited = header.parent.map_or(0, |(_, seq)| seq);
            let shared = self.tables.scan::<Seq>(&key::forks(id)).collect::<Result<Vec<_>>>()?.into_iter().max();
            let mut batch = Batch::default();
            let mut bodies_end = 0;
            for seq in inherited + 1..=header.last_seq {
                // A damaged row must not make its conversation impossible to delete.
                let row = self.tables.row(id, seq).ok();
                if let Some(hash) = row.as_ref().and_then(|row| row.submit) {
                    batch.remove(key::submit(&hash));
                }
                if Some(seq) > shared {
                    batch.remove(key::entry(id, seq));
                    continue;
                }
                for stored in row.into_iter().flat_map(|row| [Some(row.entry), row.output]) {
                    if let Some(Stored::File { offset, length, .. }) = stored {
                        bodies_end = bodies_end.max(offset + u64::from(length));
                    }
                }
            }
            header.name = None;
            header.title.clear();
            header.last_seq = shared.unwrap_or(inherited);
            self.replace_header(&mut batch, id, shared.map(|_| &header))?;
            self.apply(batch, &[id])?;

            let path = self.tables.bodies(id);
            files::if_present(match bodies_end {
                0 => fs::remove_file(path),
                end => OpenOptions::new().write(true).open(path).and_then(|file| file.set_len(end)),
            })?;
            let parent = header.parent.filter(|_| shared.is_none());
            next = parent.and_then(|(id, _)| self.tables.header(id).ok()).filter(|parent| parent.name.is_none());
        }
        Ok(())
    }
}

fn next_group(inbox: &Receiver<Job>) -> Option<Vec<Job>> {
    let mut group = vec![inbox.recv().ok()?];
    let mut deadline = Instant::now() + GATHER;
    while group.len() < MAX_GROUP {
        if let Some(Job::Sync(_)) = group.last() {
            deadline = Instant::now();
        }
        match inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(job) => group.push(job),
            Err(_) => break,
        }
    }
    Some(group)
}

/// The body files that one commit appends to.
struct Bodies<'a> {
    tables: &'a Tables,
    files: HashMap<Id, File>,
    created: bool,
}

impl Bodies<'_> {
    fn store(&mut self, id: Id, bytes: &[u8]) -> Result<Stored> {
        if bytes.len() <= rows::MAX_INLINE_BYTES {
            return Ok(Stored::Inline(bytes.to_vec()));
        }
        let file = match self.files.entry(id) {
            hash_map::Entry::Occupied(open) => open.into_mut(),
            hash_map::Entry::Vacant(closed) => {
                closed.insert(OpenOptions::new().create(true).append(true).open(self.tables.bodies(id))?)
            }
        };
        let offset = file.seek(SeekFrom::End(0))?;
        self.created |= offset == 0;
        file.write_all(bytes)?;
        Ok(Stored::File { offset, length: bytes.len().try_into()?, checksum: rows::checksum(bytes) })
    }

    fn sync(self) -> Result<()> {
        self.files.values().try_for_each(File::sync_data)?;
        if self.created {
            files::sync_folder(&self.tables.folder.join("bodies"))?;
        }
        Ok(())
    }
}
