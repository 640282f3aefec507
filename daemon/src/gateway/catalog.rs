//! What keys have stored: responses, files, containers and skills. Every query names its owner.
//!
//! The objects are rows in SQLite, which is opened at first use. Content is at `data/OWNER/ID`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, params};
use serde_json::Value;
use tokio::task::block_in_place;

use super::{error::ApiError, now};
use crate::files;

const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS objects (
        owner TEXT NOT NULL, kind TEXT NOT NULL, id TEXT NOT NULL, needs TEXT, expires INTEGER,
        shown TEXT NOT NULL, hidden BLOB NOT NULL, UNIQUE (owner, kind, id));
    CREATE INDEX IF NOT EXISTS by_needs ON objects (needs) WHERE needs IS NOT NULL;
    CREATE INDEX IF NOT EXISTS by_expires ON objects (expires);
";

pub struct Catalog {
    folder: PathBuf,
    database: Mutex<Option<Connection>>,
}

/// One key's objects of one kind.
#[derive(Clone, Copy)]
pub struct Shelf<'a> {
    catalog: &'a Catalog,
    owner: &'a str,
    kind: &'static str,
}

#[derive(Default)]
pub struct Row {
    pub id: String,
    /// An object that stays on disk for as long as this one does, even once it has expired.
    pub needs: Option<String>,
    pub expires: Option<u64>,
    /// What the API shows.
    pub shown: Value,
    pub hidden: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Survives {
    /// The daemon's death, which costs no sync.
    Crash,
    PowerCut,
}

impl Catalog {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), database: Mutex::default() }
    }

    pub fn shelf<'a>(&'a self, owner: &'a str, kind: &'static str) -> Shelf<'a> {
        Shelf { catalog: self, owner, kind }
    }

    /// Deletes what has expired, and all that belongs to keys other than those that `owners` returns.
    pub fn sweep(&self, owners: impl FnOnce() -> Result<Vec<String>>) -> Result<()> {
        let doomed = self.read(|database| {
            // Both under the lock, and the keys last, so that nothing of a key made meanwhile is seen.
            let folders = files::if_present(fs::read_dir(self.folder.join("data")))?.into_iter().flatten();
            let mut doomed = folders.map(|folder| Ok(folder?.path())).collect::<Result<Vec<_>>>()?;
            let owners = owners()?;
            doomed.retain(|folder| !owners.iter().any(|owner| folder.ends_with(owner)));

            let changes = database.total_changes();
            let transaction = database.unchecked_transaction()?;
            let orphans = "DELETE FROM objects WHERE owner IN
                (SELECT DISTINCT owner FROM objects EXCEPT SELECT value FROM json_each(?))";
            database.execute(orphans, [serde_json::to_string(&owners)?])?;
            let mut expired = database.prepare(
                "WITH RECURSIVE needed (id) AS (
                     SELECT needs FROM objects WHERE needs IN (SELECT id FROM objects WHERE expires <= ?1) AND expires > ?1
                     UNION SELECT needs FROM objects JOIN needed USING (id) WHERE expires <= ?1 AND needs IS NOT NULL)
                 DELETE FROM objects WHERE expires <= ?1 AND id NOT IN needed RETURNING owner, id",
            )?;
            let path = |row: &rusqlite::Row<'_>| Ok(self.content(&row.get::<_, String>(0)?, &row.get::<_, String>(1)?));
            doomed.extend(expired.query_map([now() as i64], path)?.collect::<Result<Vec<_>, _>>()?);
            transaction.commit()?;
            if database.total_changes() > changes {
                // The write-ahead log would keep the deleted text.
                database.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
            }
            Ok(doomed)
        })?;
        block_in_place(|| doomed.iter().try_for_each(|folder| files::remove_tree(folder)))?;
        Ok(())
    }

    /// An id that came from a provider may hold anything, so the folder is named by its hash.
    fn content(&self, owner: &str, id: &str) -> PathBuf {
        self.folder.join("data").join(owner).join(&blake3::hash(id.as_bytes()).to_hex()[..32])
    }

    fn file(&self) -> PathBuf {
        self.folder.join("objects.sqlite")
    }

    /// Like [`Self::with`], but it creates nothing.
    fn read<T: Default>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        if self.file().exists() { self.with(work) } else { Ok(T::default()) }
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let run = || match &mut *self.database.lock() {
            Some(database) => work(database),
            closed => {
                let database = Connection::open(self.file())?;
                database.execute_batch(SCHEMA)?;
                work(closed.insert(database))
            }
        };
        block_in_place(run).with_context(|| format!("cannot use {}", self.file().display()))
    }
}

impl Shelf<'_> {
    /// The folder for an object's content, which goes when the object does.
    pub fn folder(&self, id: &str) -> PathBuf {
        self.catalog.content(self.owner, id)
    }

    /// Adds or replaces objects, all or none.
    pub fn put<'a>(&self, rows: impl IntoIterator<Item = &'a Row>, survives: Survives) -> Result<()> {
        self.catalog.with(|database| {
            database.execute_batch(match survives {
                Survives::Crash => "PRAGMA synchronous = NORMAL",
                Survives::PowerCut => "PRAGMA synchronous = FULL",
            })?;
            let transaction = database.unchecked_transaction()?;
            let mut upsert = database.prepare_cached(
                "INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
                 SET expires = excluded.expires, shown = excluded.shown, hidden = excluded.hidden",
            )?;
            for Row { id, needs, expires, shown, hidden } in rows {
                let expires = expires.map(|time| time as i64);
                upsert.execute(params![self.owner, self.kind, id, needs, expires, shown.to_string(), hidden])?;
            }
            Ok(transaction.commit()?)
        })
    }

    pub fn get(&self, id: &str) -> Result<Row, ApiError> {
        let row = self.find(id)?.filter(|row| row.expires.is_none_or(|time| time > now()));
        row.ok_or_else(|| ApiError::not_found(format!("this key has no {} `{id}`: it may have expired", self.kind)))
    }

    /// Also an object that has expired, if it is still there.
    pub fn find(&self, id: &str) -> Result<Option<Row>> {
        self.catalog.read(|database| {
            let mut select = database.prepare_cached(
                "SELECT needs, expires, shown, hidden FROM objects WHERE owner = ? AND kind = ? AND id = ?",
            )?;
            let columns = |row: &rusqlite::Row<'_>| <(_, Option<i64>, String, _)>::try_from(row);
            let Some((needs, expires, shown, hidden)) =
                select.query_row([self.owner, self.kind, id], columns).optional()?
            else {
                return Ok(None);
            };
            let (expires, shown) = (expires.map(|time| time as u64), serde_json::from_str(&shown)?);
            Ok(Some(Row { id: id.to_owned(), needs, expires, shown, hidden }))
        })
    }

    /// What the API shows of each, the oldest first.
    pub fn list(&self) -> Result<Vec<Value>> {
        self.catalog.read(|database| {
            let mut select = database.prepare_cached(
                "SELECT shown FROM objects WHERE owner = ? AND kind = ? AND (expires IS NULL OR expires > ?) ORDER BY rowid",
            )?;
            let rows = select.query_map(params![self.owner, self.kind, now() as i64], |row| row.get::<_, String>(0))?;
            rows.map(|shown| Ok(serde_json::from_str(&shown?)?)).collect()
        })
    }

    /// Hides an object at once. The next sweep deletes it.
    pub fn expire(&self, id: &str) -> Result<(), ApiError> {
        Ok(self.put([&Row { expires: Some(0), ..self.get(id)? }], Survives::PowerCut)?)
    }
}
