//! Finding the table among the titles, gaps and totals that people put around it.

use std::{collections::BTreeMap, ops::ControlFlow};

use anyhow::{Result, bail};
use csv::StringRecord;

use super::{
    Row, Source, Visitor, excerpt,
    import::Options,
    value::{Decimal, Number},
};

const SAMPLE_ROWS: usize = 200;

/// A title or a footer has no more rows than this.
const MAX_MARGIN_ROWS: usize = 20;

/// SQLite's own limit.
const MAX_COLUMNS: usize = 2000;

const TOTALS: &[&str] = &["total", "totals", "grand total", "sum", "итого", "всего", "общий итог", "summe", "gesamt"];

pub struct Layout {
    /// Each column's place in a row, and its heading, which may be empty.
    pub columns: Vec<(usize, String)>,
    pub notes: Vec<String>,
    header: StringRecord,
    first_line: u64,
    /// Columns before this one are empty.
    left: usize,
    width: usize,
    /// Whether a cell beyond the header can only be a delimiter in unquoted text.
    is_delimited: bool,
    keeps_footer: bool,
    skipped_lines: Vec<u64>,
}

impl Layout {
    /// `None` for a source without any text.
    pub fn find(source: &mut dyn Source, options: &Options, is_delimited: bool) -> Result<Option<Self>> {
        let (mut rows, header_line) = (Vec::new(), options.header);
        source.scan(&mut |row| {
            if length(row.cells) > 0 && header_line.is_none_or(|line| row.line >= line) {
                rows.push((row.line, row.cells.clone()));
            }
            Ok(if rows.len() < SAMPLE_ROWS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        if rows.is_empty() {
            return Ok(None);
        }
        let top = if header_line.is_some() { 0 } else { top_of_table(&rows) };
        let (titles, rows) = rows.split_at(top);
        let (line, first) = &rows[0];
        let has_header = header_line.map_or_else(|| !is_data(first), |line| line > 0);

        let mut notes = Vec::new();
        if let Some((_, title)) = titles.first() {
            notes.push(format!("the table starts at row {line}, below {} (--header ROW changes that)", label(title)));
        }
        if !has_header && header_line.is_none() {
            notes.push(format!("row {line} has numbers, so it is no header (--header {line} makes it one)"));
        }
        // A delimiter at the end of each row makes no column, and nor does a stray one.
        let longest = rows.iter().map(|(_, cells)| length(cells)).max().unwrap_or_default();
        let width = if is_delimited { longest.min(first.len()) } else { longest };
        if width > MAX_COLUMNS {
            bail!("it has {width} columns, and a table can have {MAX_COLUMNS}");
        }
        let left = rows.iter().filter_map(|(_, cells)| cells.iter().position(is_filled)).min().unwrap_or_default();
        let header = if has_header { first.clone() } else { StringRecord::new() };
        let columns = (left..width).map(|place| (place, header.get(place).unwrap_or_default().to_owned())).collect();
        Ok(Some(Self {
            columns,
            notes,
            header,
            first_line: line + u64::from(has_header),
            left,
            width,
            is_delimited,
            keeps_footer: options.keep_footer,
            skipped_lines: options.skip.clone(),
        }))
    }

    /// Gives each row of data, and returns notes on any totals among them and any footer that was left out.
    pub fn scan(&self, source: &mut dyn Source, visit: Visitor<'_>) -> Result<Vec<String>> {
        // Rows that are a footer, unless data follows.
        let mut held: Vec<(u64, StringRecord)> = Vec::new();
        let (mut last_line, mut is_stopped, mut notes) = (0, false, Vec::new());
        source.scan(&mut |row| {
            let Some(first) = row.cells.iter().position(is_filled).filter(|_| row.line >= self.first_line) else {
                return Ok(ControlFlow::Continue(()));
            };
            let follows_gap = last_line > 0 && row.line > last_line + 1;
            last_line = row.line;
            let repeats_header =
                self.columns.len() > 1 && row.cells.get(first) == self.header.get(first) && *row.cells == self.header;
            if repeats_header || self.skipped_lines.contains(&row.line) {
                return Ok(ControlFlow::Continue(()));
            }
            self.check_width(row, first)?;
            let stands_apart = follows_gap || !held.is_empty() || (self.is_delimited && row.cells.len() == 1);
            let is_remark =
                || stands_apart && self.columns.len() > 1 && length(row.cells) == first + 1 && !is_data(row.cells);
            if (is_total(&row.cells[first]) || is_remark())
                && last_line > self.first_line
                && held.len() < MAX_MARGIN_ROWS
            {
                held.push((row.line, row.cells.clone()));
                return Ok(ControlFlow::Continue(()));
            }
            for (line, cells) in held.drain(..) {
                if notes.is_empty() && cells.iter().any(is_total) {
                    notes.push(format!(
                        "row {line}, {}, is loaded as data (--skip ROW leaves totals out)",
                        label(&cells)
                    ));
                }
                is_stopped = is_stopped || visit(Row { line, cells: &cells, ..row })?.is_break();
            }
            is_stopped = is_stopped || visit(row)?.is_break();
            Ok(if is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let Some((line, first)) = held.first() else { return Ok(notes) };
        if self.keeps_footer {
            return held
                .iter()
                .try_for_each(|(line, cells)| visit(Row { line: *line, cells, percent: 100 }).map(drop))
                .map(|()| notes);
        }
        notes.push(format!("the footer from row {line} on, {}, is left out (--keep-footer loads it)", label(first)));
        Ok(notes)
    }

    fn check_width(&self, row: Row<'_>, first: usize) -> Result<()> {
        let beyond = (self.width..row.cells.len()).find(|place| is_filled(&row.cells[*place]));
        let Some(place) = beyond.or(Some(first).filter(|first| *first < self.left)) else { return Ok(()) };
        let fix = match self.is_delimited {
            true => "quote the cell that holds a delimiter, or pass --delimiter or --header",
            false => "give that column a heading",
        };
        bail!(
            "row {} has {} outside the table's {} columns: {fix}",
            row.line,
            excerpt(&row.cells[place]),
            self.columns.len()
        )
    }
}

/// The commonest of these, or the larger on a tie, and how often it comes.
pub fn usual_width(widths: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    widths.for_each(|width| *counts.entry(width).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default()
}

/// The first row that reaches as far as most do, and is more than a label.
fn top_of_table(rows: &[(u64, StringRecord)]) -> usize {
    let filled = |cells: &StringRecord| cells.iter().filter(|cell| is_filled(cell)).count();
    let width = usual_width(rows.iter().map(|(_, cells)| length(cells))).0;
    let usually_filled = usual_width(rows.iter().map(|(_, cells)| filled(cells))).0;
    let is_full = |(_, cells): &(u64, StringRecord)| length(cells) >= width && filled(cells) * 2 >= usually_filled;
    let top = rows.iter().take(MAX_MARGIN_ROWS + 1).position(is_full).unwrap_or_default();
    // A header may leave its last columns unnamed.
    let is_below_header = top > 0 && is_data(&rows[top].1) && filled(&rows[top - 1].1) > 1;
    top - usize::from(is_below_header)
}

/// Years can be headings, and so can the numbers of days and months in their order.
fn is_data(cells: &StringRecord) -> bool {
    let read =
        |cell: &str| [Decimal::Point, Decimal::Comma].into_iter().find_map(|mark| Number::parse(cell.trim(), mark));
    let numbers: Vec<_> = cells.iter().filter_map(read).map(|number| number.value.as_f64()).collect();
    let is_year = |number: &f64| number.fract() == 0.0 && (1900.0..=2100.0).contains(number);
    let counts_up =
        numbers.len() > 2 && numbers.len() < cells.len() && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
    !numbers.iter().all(is_year) && !counts_up
}

fn is_total(cell: &str) -> bool {
    let word = cell.trim().trim_end_matches(':');
    // Every row is asked, so the length goes first.
    let is_it = |total: &&str| total.len() == word.len() && word.chars().flat_map(char::to_lowercase).eq(total.chars());
    TOTALS.iter().any(is_it)
}

fn is_filled(cell: &str) -> bool {
    !cell.trim_start().is_empty()
}

/// Up to the last cell that is not empty.
fn length(cells: &StringRecord) -> usize {
    cells.len() - cells.iter().rev().position(is_filled).unwrap_or(cells.len())
}

fn label(cells: &StringRecord) -> String {
    excerpt(cells.iter().find(|cell| is_filled(cell)).unwrap_or_default())
}
