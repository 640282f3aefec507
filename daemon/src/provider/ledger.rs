//! What every request cost: a file for each day, with a line for each request until the day is folded.

use std::{
    collections::BTreeMap,
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use agentd_protocol::{
    entry::Usage,
    method::{RequestKind, UsageRow},
    paths::Paths,
};
use parking_lot::Mutex;

use super::Model;
use crate::files;

pub struct Ledger {
    folder: PathBuf,
    today: Mutex<Option<(String, File)>>,
}

/// One request. It is booked when dropped, so a cancelled one counts too.
pub struct Booking<'a> {
    model: &'a Model,
    pub kind: RequestKind,
    pub usage: Usage,
}

impl Model {
    /// The request counts as a retry, unless its `kind` is set once it has succeeded.
    pub(super) fn book(&self) -> Booking<'_> {
        Booking { model: self, kind: RequestKind::Retry, usage: Usage::default() }
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        let Model { provider, name, key, ledger, .. } = self.model;
        let (provider, model, key) = (provider.name.clone(), name.clone(), key.clone());
        let row = UsageRow { day: today(), provider, model, key, kind: self.kind, requests: 1, usage: self.usage };
        if let Err(error) = ledger.append(&row) {
            tracing::warn!("cannot record a request's usage: {error}");
        }
    }
}

impl Ledger {
    pub fn new(paths: &Paths) -> Self {
        Self { folder: paths.state_dir.join("usage"), today: Mutex::default() }
    }

    /// The totals from the day `since` on, oldest first.
    pub fn totals(&self, since: &str) -> io::Result<Vec<UsageRow>> {
        let days = self.days()?.into_iter().filter(|day| day.as_str() >= since);
        days.map(|day| fold(&self.file(&day))).collect::<io::Result<Vec<_>>>().map(|days| days.concat())
    }

    fn days(&self) -> io::Result<Vec<String>> {
        let mut days = Vec::new();
        for file in files::if_present(fs::read_dir(&self.folder))?.into_iter().flatten() {
            days.extend(file?.file_name().to_str().and_then(|name| name.strip_suffix(".jsonl")).map(String::from));
        }
        days.sort();
        Ok(days)
    }

    /// Not synced: a power cut may cost the last few lines.
    fn append(&self, row: &UsageRow) -> io::Result<()> {
        let mut today = self.today.lock();
        let (_, file) = match &mut *today {
            Some(open) if open.0 == row.day => open,
            stale => {
                if let Some(day) = self.days()?.pop().filter(|latest| *latest < row.day) {
                    let path = self.file(&day);
                    tokio::task::spawn_blocking(move || files::replace_durably(&path, &lines(&fold(&path)?)?));
                }
                fs::create_dir_all(&self.folder)?;
                stale.insert((row.day.clone(), OpenOptions::new().create(true).append(true).open(self.file(&row.day))?))
            }
        };
        file.write_all(&lines(std::slice::from_ref(row))?)
    }

    fn file(&self, day: &str) -> PathBuf {
        self.folder.join(format!("{day}.jsonl"))
    }
}

fn fold(path: &Path) -> io::Result<Vec<UsageRow>> {
    let mut totals = BTreeMap::new();
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        // A full disk can leave half a line.
        let Ok(row) = serde_json::from_slice::<UsageRow>(&line?) else { continue };
        let group = (row.provider.clone(), row.model.clone(), row.key.clone(), row.kind);
        totals.entry(group).and_modify(|total: &mut UsageRow| total.add(&row)).or_insert(row);
    }
    Ok(totals.into_values().collect())
}

/// Each starts with its line break, which also ends any half line before it.
fn lines(rows: &[UsageRow]) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for row in rows {
        text.push(b'\n');
        serde_json::to_writer(&mut text, row)?;
    }
    Ok(text)
}

fn today() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()[..10].to_owned()
}
