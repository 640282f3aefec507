//! CSV and its kin.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Cursor, Read, Seek},
};

use anyhow::{Result, anyhow, bail};
use csv::{ErrorKind, ReaderBuilder, StringRecord};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::{memchr_iter, memmem};

use super::{
    Row, Source, Visitor,
    layout::usual_width,
    value::{Decimal, Number},
};

/// On a tie the last one wins, since commas may be those of numbers.
const DELIMITERS: [u8; 4] = *b",|;\t";

/// For a file of one column.
const NO_DELIMITER: u8 = 0x1f;

/// Read after the file. Where it is not a row of its own, a quote was left open.
const END: &str = "\u{1e}";

const SAMPLE_BYTES: u64 = 64 << 10;
const MAX_ROW_BYTES: u64 = 16 << 20;

pub struct Delimited {
    file: File,
    encoding: Option<&'static Encoding>,
    pub delimiter: u8,
    /// Excel's `sep=;`.
    has_directive: bool,
    has_crlf: bool,
    /// Whether a space comes between a delimiter and a quote, as people type it.
    has_padded_quotes: bool,
}

/// Counts what is read, and stops where one row would not fit in memory.
struct Metered<'a> {
    file: &'a File,
    read: &'a Cell<u64>,
    row_start: &'a Cell<u64>,
}

impl Delimited {
    /// A byte order mark decides the encoding, else `encoding`, else it is UTF-8.
    pub fn open(file: File, encoding: Option<&'static Encoding>, delimiter: Option<u8>) -> Result<Self> {
        let mut sample = Vec::new();
        decode(&file, encoding).take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        if sample.contains(&0) {
            bail!(
                "it has NUL bytes, so it is not text. If it is UTF-16 without a byte order mark, pass --encoding utf-16le"
            );
        }
        let directive = match sample.strip_prefix(b"sep=") {
            Some([delimiter, b'\r' | b'\n', ..]) => Some(*delimiter),
            _ => None,
        };
        let guess = || best_delimiter(&sample).filter(|_| !is_one_column(&String::from_utf8_lossy(&sample)));
        let delimiter = delimiter.or(directive).or_else(|| Some(guess()?.0)).unwrap_or(NO_DELIMITER);
        let has = |bytes: &[u8]| memmem::find(&sample, bytes).is_some();
        Ok(Self {
            file,
            encoding,
            delimiter,
            has_directive: directive.is_some(),
            has_crlf: ends_rows_with_return(&sample, delimiter),
            has_padded_quotes: has(&[delimiter, b' ', b'"']) && !has(&[delimiter, b'"']),
        })
    }
}

impl Source for Delimited {
    fn scan(&mut self, visit: Visitor<'_>) -> Result<()> {
        self.file.rewind()?;
        let (size, read, row_start) = (self.file.metadata()?.len().max(1), Cell::new(0), Cell::new(0));
        let text = decode(Metered { file: &self.file, read: &read, row_start: &row_start }, self.encoding);
        let ending = format!("{}{END}", if self.has_crlf { "\r\n" } else { "\n" });
        let mut reader = parser(self.delimiter).from_reader(text.chain(Cursor::new(ending)));
        let (mut cells, mut line, mut breaks_in_cells) = (StringRecord::new(), 0, 0);
        while reader.read_record(&mut cells).map_err(|error| explain(&error, line + 1))? {
            if cells.len() == 1 && &cells[0] == END {
                return Ok(());
            }
            // Rows are counted as a spreadsheet would show them, with the empty lines that the parser skips. It
            // has read a row's line feed, unless a carriage return or the end came first.
            let is_open = cells.as_slice().ends_with(END);
            breaks_in_cells += memchr_iter(b'\n', cells.as_slice().as_bytes()).count() as u64;
            line = (line + 1).max(reader.position().line() - breaks_in_cells - u64::from(!self.has_crlf && !is_open));
            if is_open {
                break;
            }
            if self.has_padded_quotes {
                cells = unquote(&cells, self.delimiter);
            }
            row_start.set(read.get());
            let is_directive = self.has_directive && line == 1;
            if !is_directive && visit(Row { line, cells: &cells, percent: read.get() * 100 / size })?.is_break() {
                return Ok(());
            }
        }
        bail!("row {line} opens a quote that is never closed")
    }
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.read.get() - self.row_start.get() > MAX_ROW_BYTES {
            return Err(io::Error::other("it is longer than 16 MiB, or opens a quote that is never closed"));
        }
        self.file.read(buffer).inspect(|count| self.read.update(|read| read + *count as u64))
    }
}

/// Whether the start of a file of unknown kind is plainly a table.
pub fn looks_delimited(start: &str) -> bool {
    let rows = start.lines().count();
    best_delimiter(start.as_bytes()).is_some_and(|(_, even_rows)| even_rows >= 3 && even_rows * 10 >= rows * 9)
}

/// By the first row, whose cells may hold line breaks of another kind.
fn ends_rows_with_return(sample: &[u8], delimiter: u8) -> bool {
    let mut reader = parser(delimiter).from_reader(sample);
    reader.byte_records().next().is_some() && sample[..reader.position().byte() as usize].ends_with(b"\r")
}

/// A heading over numbers whose commas are their own.
fn is_one_column(sample: &str) -> bool {
    let mut lines = sample.lines().map(str::trim).filter(|line| !line.is_empty()).take(200);
    let is_number = |line| [Decimal::Comma, Decimal::Point].iter().any(|mark| Number::parse(line, *mark).is_some());
    lines.next().is_some_and(|heading| !heading.contains(DELIMITERS.map(char::from))) && lines.all(is_number)
}

/// The parser takes a quote after a space for text, and so cuts such a cell at each delimiter in it.
fn unquote(cells: &StringRecord, delimiter: u8) -> StringRecord {
    let (cells, mut whole) = (Vec::from_iter(cells), StringRecord::new());
    let mut rest = &cells[..];
    while let Some(first) = rest.first() {
        let mut quotes = 0;
        let closes = |piece: &&str| {
            quotes += piece.matches('"').count();
            quotes % 2 == 0
        };
        let pieces = first.starts_with(" \"").then(|| rest.iter().position(closes)).flatten().unwrap_or(0) + 1;
        let cell = rest[..pieces].join(&char::from(delimiter).to_string());
        match cell.trim_end().strip_prefix(" \"").and_then(|inner| inner.strip_suffix('"')) {
            Some(inner) => whole.push_field(&inner.replace("\"\"", "\"")),
            None => whole.push_field(&cell),
        }
        rest = &rest[pieces..];
    }
    whole
}

/// The one that cuts the most rows into the same number of cells, and how many rows those are.
fn best_delimiter(sample: &[u8]) -> Option<(u8, usize)> {
    let score = |delimiter| {
        let rows = parser(delimiter).from_reader(sample).into_byte_records().flatten();
        let (width, rows) = usual_width(rows.map(|row| row.len()));
        (width > 1).then_some((delimiter, rows))
    };
    DELIMITERS.into_iter().filter_map(score).max_by_key(|(_, rows)| *rows)
}

fn parser(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).buffer_capacity(256 << 10);
    builder
}

fn decode(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

fn explain(error: &csv::Error, line: u64) -> anyhow::Error {
    match error.kind() {
        ErrorKind::Utf8 { .. } => anyhow!(
            "row {line} is not UTF-8. Import it with --encoding: windows-1251 for a file from Russian Excel, \
             windows-1252 for a Western one"
        ),
        _ => anyhow!("row {line}: {error}"),
    }
}
