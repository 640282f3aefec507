//! Results as files for a spreadsheet. Text in a cell stays text, never a formula.

use std::{borrow::Cow, fs::Permissions, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use rusqlite::{Connection, Statement, types::ValueRef};
use rust_xlsxwriter::{ExcelDateTime, Format, Workbook, Worksheet};

use super::{query, value::is_iso_date};

const MAX_SHEET_ROWS: u32 = 1_048_575;

/// Excel keeps 15 digits of a number.
const MAX_EXACT_INTEGER: u64 = 999_999_999_999_999;

const MAX_COLUMN_CHARS: usize = 60;

/// The file appears whole or not at all.
pub fn run(database: &Connection, path: &Path, queries: &[String], sheets: &[String]) -> Result<Vec<String>> {
    let mut statements: Vec<_> = queries.iter().map(|sql| database.prepare(sql)).collect::<Result<_, _>>()?;
    ensure!(statements.iter().all(|statement| statement.column_count() > 0), "each query must give rows");
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let mut file = file.with_context(|| format!("cannot write in {}", folder.display()))?;

    let mut report = Vec::new();
    match (path.extension().map(|extension| extension.to_ascii_lowercase()), &mut statements[..]) {
        (Some(extension), [statement]) if extension == "csv" => {
            report.push(format!("{}: {} rows", path.display(), query::write_csv(statement, &mut file, defuse)?));
        }
        (Some(extension), statements) if extension == "xlsx" => {
            let mut workbook = Workbook::new();
            for (index, statement) in statements.iter_mut().enumerate() {
                let sheet = workbook.add_worksheet_with_constant_memory()?;
                sheets.get(index).map(|name| sheet.set_name(name).map(drop)).transpose()?;
                let rows = write_sheet(statement, sheet)?;
                report.push(format!(
                    "{}, sheet {}: {rows} rows",
                    path.display(),
                    sheets.get(index).unwrap_or(&(index + 1).to_string())
                ));
            }
            workbook.save_to_writer(file.as_file_mut())?;
        }
        _ => bail!("the file must end in .xlsx or, for one query, in .csv"),
    }
    file.persist(path)?;
    Ok(report)
}

/// A spreadsheet runs what starts like a formula, unless an apostrophe comes first.
fn defuse(text: &str) -> Cow<'_, str> {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if is_formula { format!("'{text}").into() } else { text.into() }
}

fn write_sheet(statement: &mut Statement<'_>, sheet: &mut Worksheet) -> Result<u32> {
    let [day, moment] = ["yyyy-mm-dd", "yyyy-mm-dd hh:mm:ss"].map(|format| Format::new().set_num_format(format));
    let (heading, long_integer) = (Format::new().set_bold(), Format::new().set_num_format("0"));
    let mut widths = Vec::new();
    for (column, name) in (0..).zip(statement.column_names()) {
        sheet.write_string_with_format(0, column, name, &heading)?;
        widths.push(name.chars().count() + 2);
    }
    let (mut rows, mut line) = (statement.raw_query(), 0);
    while let Some(row) = rows.next()? {
        line += 1;
        ensure!(line <= MAX_SHEET_ROWS, "a sheet holds {MAX_SHEET_ROWS} rows: write a .csv file instead");
        for (column, width) in (0..).zip(&mut widths) {
            let text = match row.get_ref(usize::from(column))? {
                ValueRef::Null => continue,
                ValueRef::Integer(integer) if integer.unsigned_abs() <= MAX_EXACT_INTEGER => {
                    let digits = integer.unsigned_abs().checked_ilog10().unwrap_or_default() as usize + 1;
                    *width = (*width).max(digits + 1);
                    // From 12 digits on, Excel would show a power of ten.
                    match digits {
                        ..12 => sheet.write_number(line, column, integer as f64)?,
                        _ => sheet.write_number_with_format(line, column, integer as f64, &long_integer)?,
                    };
                    continue;
                }
                ValueRef::Real(real) => {
                    *width = (*width).max(12);
                    sheet.write_number(line, column, real)?;
                    continue;
                }
                ValueRef::Integer(integer) => integer.to_string().into(),
                ValueRef::Text(text) => String::from_utf8_lossy(text),
                ValueRef::Blob(bytes) => hex::encode(bytes).into(),
            };
            *width = (*width).max(text.chars().take(MAX_COLUMN_CHARS).count());
            // With a zone or a fraction it stays text, which loses neither.
            let is_time = is_iso_date(&text) && [10, 16, 19].contains(&text.len());
            match is_time.then(|| ExcelDateTime::parse_from_str(&text).ok()).flatten() {
                Some(time) => {
                    sheet.write_datetime_with_format(line, column, time, if text.len() > 10 { &moment } else { &day })
                }
                None => sheet.write_string(line, column, text),
            }
            .with_context(|| format!("row {line}, column {}", column + 1))?;
        }
    }
    for (column, width) in (0..).zip(&widths) {
        sheet.set_column_width(column, (width + 2) as f64)?;
    }
    sheet.set_freeze_panes(1, 0)?.autofilter(0, 0, line, widths.len() as u16 - 1)?;
    Ok(line)
}
