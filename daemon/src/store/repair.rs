//! Making a sound store of whatever can still be read in a damaged one. No daemon may be running.

use std::{
    collections::BTreeSet,
    fmt, fs, panic,
    path::{Path, PathBuf},
};

use agentd_protocol::entry::{Body, Entry, Seq};
use anyhow::{Context, Result, ensure};

use super::{
    Header, Id, Tables, open, rewrite,
    rows::{self, Row, Stored, key},
};
use crate::{clock::now, files};

#[derive(Default)]
pub struct Repaired {
    conversations: usize,
    lost_entries: usize,
    lost_commits: u64,
    /// sled's files as they were.
    originals: PathBuf,
}

pub fn repair(folder: &Path) -> Result<Repaired> {
    ensure!(open::has_format(folder)?, "there is no store in {}, so there is nothing to repair", folder.display());
    rewrite::finish(folder)?;
    let originals = folder.with_extension(format!("before-repair-{}", now()));
    open::copy_sled_files(folder, &originals).context("cannot set the store's files aside: free some space")?;
    fs::read_dir(&originals)?.try_for_each(|file| fs::File::open(file?.path())?.sync_all())?;

    // sled changes the files that it opens.
    let scratch = tempfile::tempdir_in(folder)?;
    let tables = Tables::new(open::open_sled(&scratch.path().join("new"))?, folder);
    let mut commits = 0;
    for (attempt, keeps_snapshots) in [("first", true), ("second", false)] {
        let copy = scratch.path().join(attempt);
        open::copy_sled_files(folder, &copy)?;
        if !keeps_snapshots {
            open::remove_snapshots(&copy)?;
        }
        let db = tables.db.read();
        commits = commits
            .max(panic::catch_unwind(panic::AssertUnwindSafe(|| salvage(&copy, &db, commits))).unwrap_or(Ok(0))?);
    }

    let mut repaired = Repaired {
        originals,
        lost_commits: open::expected_commits(folder).saturating_sub(commits),
        ..Repaired::default()
    };
    mend(&tables, &mut repaired)?;
    rewrite::prepare(&tables.db.read(), folder)?;
    files::replace_durably(&folder.join("conf"), &fs::read(scratch.path().join("new/conf"))?)?;
    files::remove_durably(&folder.join(open::COMMITS_FILE))?;
    rewrite::finish(folder)?;
    Ok(repaired)
}

/// Copies the rows that are whole, unless `new` already holds as many commits, and returns their number.
fn salvage(copy: &Path, new: &sled::Db, commits_so_far: u64) -> Result<u64> {
    let Ok(old) = open::open_sled(copy) else { return Ok(0) };
    let commits = old.get([key::COMMITS]).ok().flatten().and_then(|row| rows::decode(&row).ok()).unwrap_or(1);
    if commits > commits_so_far {
        new.clear()?;
        // From both ends, since a page that cannot be read ends a scan.
        for (key, value) in old.iter().map_while(Result::ok).chain(old.iter().rev().map_while(Result::ok)) {
            if rows::decode::<()>(&value).is_ok() {
                new.insert(key, value)?;
            }
        }
    }
    Ok(commits)
}

/// Gives every conversation a header, an unbroken log and its index rows.
fn mend(tables: &Tables, repaired: &mut Repaired) -> Result<()> {
    let db = tables.db.read().clone();
    let mut headers: Vec<Header> = tables.scan(&[key::HEADER]).collect::<Result<_>>()?;
    let mut known: BTreeSet<u64> = headers.iter().map(|header| header.id.0).collect();
    for row in db.scan_prefix(key::name("")) {
        let (name, id) = row?;
        let id: Id = rows::decode(&id)?;
        if known.insert(id.0) {
            headers.push(replayed(tables, id, String::from_utf8(name[1..].into())?));
        }
    }
    for row in key::INDEXES.iter().flat_map(|tag| db.scan_prefix([*tag]).keys()) {
        db.remove(row?)?;
    }
    for mut header in headers {
        header.parent.take_if(|(parent, _)| !known.contains(&parent.0));
        for seq in header.parent.map_or(0, |(_, shared)| shared) + 1..=header.last_seq {
            if entry(tables, header.id, seq).is_none() {
                let body = Body::Notice { text: "this entry was damaged, and is lost".into() };
                let json = serde_json::to_vec(&Entry { seq, turn: 0, time: header.updated, body })?;
                db.insert(
                    key::entry(header.id, seq),
                    rows::encode(&Row { entry: Stored::Inline(json), output: None, submit: None })?,
                )?;
                repaired.lost_entries += 1;
            }
        }
        for (key, value) in
            rows::indexes(&header)?.into_iter().chain([(key::header(header.id), rows::encode(&header)?)])
        {
            db.insert(key, value)?;
        }
        repaired.conversations += usize::from(header.name.is_some());
    }
    Ok(())
}

fn replayed(tables: &Tables, id: Id, name: String) -> Header {
    let mut header = Header { id, ..Header::new(name) };
    let rows = tables.db.read().scan_prefix(&key::entry(id, 0)[..9]).keys();
    let numbers = rows.filter_map(|key| Some(Seq::from_be_bytes(*key.ok()?.last_chunk()?)));
    numbers.filter_map(|seq| entry(tables, id, seq)).for_each(|entry| header.apply(&entry));
    header
}

/// Only if the whole output behind it can be read too.
fn entry(tables: &Tables, id: Id, seq: Seq) -> Option<Entry> {
    let Row { entry, output, .. } = tables.row(id, seq).ok()?;
    output.map(|output| tables.load(id, output)).transpose().ok()?;
    serde_json::from_slice(&tables.load(id, entry).ok()?).ok()
}

impl fmt::Display for Repaired {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { conversations, lost_entries, lost_commits, originals } = self;
        writeln!(formatter, "The new store holds {conversations} conversations.")?;
        writeln!(
            formatter,
            "Lost: {lost_entries} damaged entries, each replaced by a notice, and the last {lost_commits} writes."
        )?;
        write!(
            formatter,
            "The old database is in {}. Delete that folder once you no longer want it.",
            originals.display()
        )
    }
}
