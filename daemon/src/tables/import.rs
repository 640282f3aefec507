//! From a file to tables, in memory that does not grow with the file.
//!
//! The first rows suggest each column's type. If a later cell does not fit, the whole file decides, and
//! is loaded again.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Seek, Write},
    ops::ControlFlow,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use calamine::{Reader, SheetType};
use clap::Args;
use encoding_rs::Encoding;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

use super::{
    NOTE, Source,
    column::{Evidence, Habits, Plan},
    delimited::Delimited,
    layout::Layout,
    query, quoted,
    value::{DateOrder, Decimal},
    workbook::{self, Sheet},
};

const SAMPLE_ROWS: u64 = 20_000;
const MAX_NAME_CHARS: usize = 60;
const MAX_NOTES: usize = 20;

/// One statement inserts about this many cells, which is several times faster than one for each row.
const BATCH_CELLS: usize = 512;

#[derive(Args)]
pub struct Options {
    /// Or - for CSV on stdin
    pub file: PathBuf,
    /// The table to create or replace [default: named after the file]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Only this sheet
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// Such as windows-1251, for a file that is neither UTF-8 nor marked as UTF-16
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    encoding: Option<&'static Encoding>,
    /// One character, or tab
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    delimiter: Option<u8>,
    /// The row with the headings, or 0 for none
    #[arg(long, value_name = "ROW")]
    pub header: Option<u64>,
    /// Leave these rows out, such as one of units
    #[arg(long, value_name = "ROW", value_delimiter = ',')]
    pub skip: Vec<u64>,
    /// Load the totals and remarks below the table too
    #[arg(long)]
    pub keep_footer: bool,
    /// What 1,234 or 1.234 means, where the file does not show it
    #[arg(long, value_name = "MARK")]
    decimal: Option<Decimal>,
    /// What 01/02/2024 means, where the file does not show it
    #[arg(long, value_name = "ORDER")]
    dates: Option<DateOrder>,
    /// Keep these columns as text
    #[arg(long, value_name = "COLUMN", value_delimiter = ',')]
    text: Vec<String>,
    /// Print each percentage on a line of its own
    #[arg(long, hide = true)]
    progress: bool,
}

struct Import<'a> {
    database: &'a Connection,
    options: &'a Options,
    source: &'a mut dyn Source,
    layout: Layout,
    names: Vec<String>,
    /// Of a file that is no spreadsheet.
    delimiter: Option<u8>,
}

/// Returns the lines of a report. Where the file, or every sheet, fails, the database stays as it was.
pub fn run(database: &mut Connection, options: &Options) -> Result<Vec<String>> {
    database.execute_batch("PRAGMA page_size = 16384; PRAGMA cache_size = -16384")?;
    let mut transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    transaction.execute("CREATE TABLE IF NOT EXISTS _sources (name TEXT PRIMARY KEY, source TEXT)", [])?;
    let (path, mut report) = (path::absolute(&options.file)?, Vec::new());
    let stem = path.file_stem().filter(|stem| *stem != "-").map_or("stdin".into(), |stem| stem.to_string_lossy());
    let stem = options.table.as_deref().unwrap_or(&stem);

    let extension = path.extension().unwrap_or_default();
    if workbook::EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        let opened = calamine::open_workbook_auto(&path);
        let mut workbook =
            opened.map_err(|error| anyhow!("it is empty, damaged, locked or of another kind ({error})"))?;
        let sheets = workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
        let all: Vec<_> = sheets.map(|sheet| sheet.name.clone()).collect();
        let is_wanted =
            |name: &&String| options.sheet.as_ref().is_none_or(|it| it.to_lowercase() == name.to_lowercase());
        let names: Vec<_> = all.iter().filter(is_wanted).collect();
        ensure!(!names.is_empty(), "there is no such sheet, only {all:?}");
        let mut problems = Vec::new();
        for name in &names {
            let table = if names.len() > 1 { format!("{stem} {name}") } else { stem.to_owned() };
            let (sheet, origin) = (&mut Sheet { workbook: &mut workbook, name }, format!("{} {name}", path.display()));
            let savepoint = transaction.savepoint()?;
            match load(&savepoint, options, sheet, None, (&table, &origin)) {
                Ok(lines) => savepoint.commit().map(|()| report.extend(lines))?,
                Err(error) => problems.push(format!("the sheet {name} was not loaded: {error:#}")),
            }
        }
        ensure!(problems.is_empty() || !report.is_empty(), "{}", problems.join("; "));
        report.extend(problems.iter().map(|problem| format!("{NOTE}{problem}")));
    } else {
        let mut source = Delimited::open(open(&options.file)?, options.encoding, options.delimiter)?;
        let delimiter = Some(source.delimiter);
        report = load(&transaction, options, &mut source, delimiter, (stem, &path.to_string_lossy()))?;
    }
    ensure!(!report.is_empty(), "it is empty");
    Ok(transaction.commit().map(|()| report)?)
}

/// A pipe is copied, to be read more than once.
fn open(path: &Path) -> io::Result<File> {
    let mut file = File::open(if path == "-" { "/dev/stdin".as_ref() } else { path })?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file, &mut copy)?;
    copy.rewind().map(|()| copy)
}

fn load(
    database: &Connection,
    options: &Options,
    source: &mut dyn Source,
    delimiter: Option<u8>,
    (title, origin): (&str, &str),
) -> Result<Vec<String>> {
    let Some(layout) = Layout::find(source, options, delimiter.is_some())? else { return Ok(Vec::new()) };
    let table = claim_name(database, options, title, origin)?;
    let mut taken = HashSet::new();
    let name = |(number, (_, heading)): (usize, &(usize, String))| {
        let name = identifier(heading).unwrap_or_else(|| format!("column_{}", number + 1));
        numbered(&name).find(|name| taken.insert(name.clone())).unwrap_or_default()
    };
    let names: Vec<_> = layout.columns.iter().enumerate().map(name).collect();
    if let Some(unknown) = options.text.iter().find(|name| identifier(name).is_none_or(|name| !names.contains(&name))) {
        bail!("there is no column {unknown}, only {}", names.join(", "));
    }

    let mut import = Import { database, options, source, layout, names, delimiter };
    let sample = import.observe(SAMPLE_ROWS)?;
    let mut loaded = if sample.iter().any(Evidence::is_open) { None } else { import.fill(&table, &sample)? };
    if loaded.is_none() {
        let evidence = import.observe(u64::MAX)?;
        loaded = import.fill(&table, &evidence)?;
    }
    let (rows, notes) = loaded.context("it changed while it was read")?;
    let mut notes = [import.layout.notes, notes].concat();
    if notes.len() > MAX_NOTES {
        let more = notes.split_off(MAX_NOTES).len();
        notes.push(format!("{more} more columns have such notes"));
    }
    let notes = notes.iter().map(|note| format!("{NOTE}{note}"));
    Ok([query::describe(database, &table, Some(rows))?].into_iter().chain(notes).collect())
}

/// A table is replaced only by its own file, or where the caller names it.
fn claim_name(database: &Connection, options: &Options, title: &str, origin: &str) -> Result<String> {
    let name = identifier(title).filter(|name| !name.starts_with("sqlite_")).unwrap_or_else(|| "data".into());
    let owner = "SELECT source FROM sqlite_schema LEFT JOIN _sources USING (name) WHERE name = ? COLLATE NOCASE";
    for name in numbered(&name) {
        let owner: Option<Option<String>> = database.query_row(owner, [&name], |row| row.get(0)).optional()?;
        if options.table.is_some() || owner.is_none_or(|owner| owner.as_deref() == Some(origin)) {
            database.execute("REPLACE INTO _sources VALUES (?, ?)", [&name, origin])?;
            return Ok(name);
        }
    }
    unreachable!("the names never end")
}

impl Import<'_> {
    fn observe(&mut self, mut rows: u64) -> Result<Vec<Evidence>> {
        let mut evidence: Vec<_> = self.names.iter().map(|_| Evidence::default()).collect();
        self.layout.scan(self.source, &mut |row| {
            for (evidence, (place, _)) in evidence.iter_mut().zip(&self.layout.columns) {
                evidence.observe(row.line, row.cells.get(*place).unwrap_or_default().trim());
            }
            rows -= 1;
            Ok(if rows > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(evidence)
    }

    fn plans(&self, evidence: &[Evidence]) -> Result<Vec<(Plan, Option<String>)>> {
        let decimal = self.options.decimal.or_else(|| agreed(evidence.iter().filter_map(Evidence::decimal)));
        let trusts_points = self.delimiter != Some(b';') && decimal.is_none();
        let order = self.options.dates.or_else(|| agreed(evidence.iter().filter_map(Evidence::order)));
        let habits = Habits { decimal, order, trusts_points };
        let plan = |(name, evidence): (&String, &Evidence)| {
            let is_text = self.options.text.iter().any(|text| identifier(text).as_ref() == Some(name));
            if is_text { Ok((Plan::Text, None)) } else { evidence.plan(name, habits) }
        };
        self.names.iter().zip(evidence).map(plan).collect()
    }

    /// Returns the number of rows and any notes, or `None` at the first cell that the evidence did not foresee.
    fn fill(&mut self, table: &str, evidence: &[Evidence]) -> Result<Option<(u64, Vec<String>)>> {
        let (plans, notes): (Vec<_>, Vec<_>) = self.plans(evidence)?.into_iter().unzip();
        let (table, width) = (quoted(table), plans.len());
        let columns: Vec<_> =
            self.names.iter().zip(&plans).map(|(name, it)| format!("{} {}", quoted(name), it.sql_type())).collect();
        self.database
            .execute_batch(&format!("DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({})", columns.join(", ")))?;
        let batch_rows = BATCH_CELLS.div_ceil(width);
        let values = vec![format!("({})", vec!["?"; width].join(",")); batch_rows].join(",");
        let mut insert = self.database.prepare(&format!("INSERT OR FAIL INTO {table} VALUES {values}"))?;

        let (mut rows, mut bound, mut fits, mut percent) = (0, 0, true, None);
        let of_rows = self.layout.scan(self.source, &mut |row| {
            for (plan, (place, _)) in plans.iter().zip(&self.layout.columns) {
                let Some(value) = plan.convert(row.cells.get(*place).unwrap_or_default().trim()) else {
                    fits = false;
                    return Ok(ControlFlow::Break(()));
                };
                bound += 1;
                insert.raw_bind_parameter(bound, value)?;
            }
            rows += 1;
            if bound == batch_rows * width {
                bound = insert.raw_execute().map(|_| 0)?;
            }
            if self.options.progress && percent.replace(row.percent) != Some(row.percent) {
                writeln!(io::stdout(), "{}", row.percent)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        // The last batch goes in whole, with what is still bound from the one before.
        insert.raw_execute()?;
        self.database.execute(&format!("DELETE FROM {table} WHERE _rowid_ > {rows}"), [])?;
        Ok(fits.then(|| (rows, of_rows.into_iter().chain(notes.into_iter().flatten()).collect())))
    }
}

/// Lower-case words between underscores, which SQL takes without quotes.
fn identifier(title: &str) -> Option<String> {
    let title = crate::text::head(title.trim(), MAX_NAME_CHARS).to_lowercase();
    let name =
        title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    Some(if name.chars().next()?.is_ascii_digit() { format!("_{name}") } else { name })
}

fn numbered(name: &str) -> impl Iterator<Item = String> {
    [name.to_owned()].into_iter().chain((2u64..).map(move |number| format!("{name}_{number}")))
}

fn agreed<T: PartialEq>(mut opinions: impl Iterator<Item = T>) -> Option<T> {
    opinions.next().filter(|first| opinions.all(|other| other == *first))
}

fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label(label.as_bytes()).ok_or("write it like windows-1251, koi8-r or utf-16le")
}

fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] => Ok(*byte),
        _ => Err("it must be one character, or tab"),
    }
}
