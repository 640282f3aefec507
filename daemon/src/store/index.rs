//! The full-text index, in SQLite. It holds nothing that the logs do not, and can be deleted.

use std::{fmt::Write, ops::RangeInclusive, path::Path};

use agentd_protocol::entry::Seq;
use rusqlite::{Connection, OptionalExtension, Result, params};

use super::{Id, terms::Term};

/// A row's id is its conversation's slot, its entry and its chunk, so that each conversation is a range.
const CHUNK_BITS: u32 = 15;
const SEQ_BITS: u32 = 26;

/// Ranking costs time for each match, so only the newest this many are ranked.
const MAX_RANKED: i64 = 2000;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS conversations (slot INTEGER PRIMARY KEY, id INTEGER UNIQUE, last_seq INTEGER);
    CREATE VIRTUAL TABLE IF NOT EXISTS chunks USING fts5 (terms, content = '', contentless_delete = 1, tokenize = 'ascii');
";

pub struct Index(Connection);

pub struct Match {
    pub conversation: Id,
    pub seq: Seq,
    pub chunk: usize,
    /// Lower is better. Matches of all the terms come before the others.
    pub rank: (bool, f64),
}

impl Index {
    /// In memory, without a path.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let connection = path.map_or_else(Connection::open_in_memory, Connection::open)?;
        connection.execute_batch(SCHEMA)?;
        Ok(Self(connection))
    }

    /// The last entry of a conversation that has been added.
    pub fn last_seq(&self, id: Id) -> Result<Seq> {
        Ok(self.find(id)?.map_or(0, |(_, last_seq)| last_seq))
    }

    /// Runs `work` as one transaction.
    pub fn batch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let transaction = self.0.unchecked_transaction()?;
        let result = work()?;
        transaction.commit().map(|()| result)
    }

    /// Takes the terms of each of the entry's chunks.
    pub fn add(&self, id: Id, seq: Seq, chunks: impl Iterator<Item = Vec<Term>>) -> Result<()> {
        let upsert = "INSERT INTO conversations (id, last_seq) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET last_seq = ?2 RETURNING slot";
        let slot = self.0.prepare_cached(upsert)?.query_row(params![id.0 as i64, seq as i64], |row| row.get(0))?;
        let mut insert = self.0.prepare_cached("INSERT INTO chunks (rowid, terms) VALUES (?, ?)")?;
        for (chunk, terms) in chunks.enumerate().take(1 << CHUNK_BITS) {
            insert.execute(params![row_id(slot, seq) + chunk as i64, spell(&terms, " ")])?;
        }
        Ok(())
    }

    /// Forgets a conversation's entries after `last_seq`.
    pub fn truncate(&self, id: Id, last_seq: Seq) -> Result<()> {
        let Some((slot, _)) = self.find(id)?.filter(|(_, added)| *added > last_seq) else { return Ok(()) };
        self.0.execute(
            "DELETE FROM chunks WHERE rowid >= ? AND rowid < ?",
            [row_id(slot, last_seq + 1), row_id(slot + 1, 0)],
        )?;
        self.0.execute("UPDATE conversations SET last_seq = ? WHERE slot = ?", [last_seq as i64, slot])?;
        self.0.execute("DELETE FROM conversations WHERE slot = ? AND last_seq = 0", [slot]).map(drop)
    }

    /// Overwrites what has been forgotten, and returns its space.
    pub fn shrink(&self) -> Result<()> {
        self.0
            .execute_batch("INSERT INTO chunks (chunks) VALUES ('optimize'); VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
    }

    /// The chunks that hold all the terms or, where those are fewer than `wanted`, any uncommon one.
    pub fn search(
        &self,
        terms: &[Term],
        within: Option<(Id, RangeInclusive<Seq>)>,
        wanted: usize,
    ) -> Result<Vec<Match>> {
        let rows = match within {
            Some((id, seqs)) => match self.find(id)? {
                Some((slot, _)) => (row_id(slot, *seqs.start()), row_id(slot, seqs.end() + 1)),
                None => return Ok(Vec::new()),
            },
            None => (0, i64::MAX),
        };
        let mut found = self.ranked(&spell(terms, " AND "), rows, false, wanted)?;
        if found.len() < wanted && terms.len() > 1 {
            let count =
                "SELECT count(*) FROM (SELECT 1 FROM chunks WHERE chunks MATCH ? AND rowid >= ? AND rowid < ? LIMIT ?)";
            let mut count = self.0.prepare_cached(count)?;
            let mut counted = Vec::new();
            for term in terms {
                counted.push((
                    count.query_row(params![spell(&[*term], ""), rows.0, rows.1, MAX_RANKED], |row| {
                        row.get::<_, i64>(0)
                    })?,
                    *term,
                ));
            }
            // The rarest terms, for as long as all their matches can be ranked.
            counted.retain(|(count, _)| *count > 0);
            counted.sort_unstable();
            let (mut rare, mut total) = (Vec::new(), 0);
            for (count, term) in counted {
                total += count;
                if rare.is_empty() || total < MAX_RANKED {
                    rare.push(term);
                }
            }
            if !rare.is_empty() {
                found.extend(self.ranked(&spell(&rare, " OR "), rows, true, wanted)?);
            }
        }
        Ok(found)
    }

    /// The best chunk of each of the best entries.
    fn ranked(&self, query: &str, (first, end): (i64, i64), is_partial: bool, wanted: usize) -> Result<Vec<Match>> {
        let select = format!(
            "SELECT id, row, min(score) FROM
                (SELECT rowid AS row, rank AS score FROM chunks WHERE chunks MATCH ? AND rowid >= ? AND rowid < ? ORDER BY rowid DESC LIMIT ?)
             JOIN conversations ON slot = row >> {} GROUP BY row >> {CHUNK_BITS} ORDER BY 3, row LIMIT ?",
            SEQ_BITS + CHUNK_BITS
        );
        let mut select = self.0.prepare_cached(&select)?;
        let matches = select.query_map(params![query, first, end, MAX_RANKED, wanted as i64], |row| {
            let id = row.get::<_, i64>(1)? as u64;
            Ok(Match {
                conversation: Id(row.get::<_, i64>(0)? as u64),
                seq: (id >> CHUNK_BITS) % (1 << SEQ_BITS),
                chunk: (id % (1 << CHUNK_BITS)) as usize,
                rank: (is_partial, row.get(2)?),
            })
        })?;
        matches.collect()
    }

    fn find(&self, id: Id) -> Result<Option<(i64, Seq)>> {
        let mut select = self.0.prepare_cached("SELECT slot, last_seq FROM conversations WHERE id = ?")?;
        select.query_row([id.0 as i64], |row| Ok((row.get(0)?, row.get::<_, i64>(1)? as Seq))).optional()
    }
}

fn row_id(slot: i64, seq: Seq) -> i64 {
    ((slot << SEQ_BITS) + seq as i64) << CHUNK_BITS
}

/// Hexadecimal, so that no term can be read as the query language.
fn spell(terms: &[Term], separator: &str) -> String {
    let mut text = String::new();
    for term in terms {
        let _ = write!(text, "{}{term:x}", if text.is_empty() { "" } else { separator });
    }
    text
}
