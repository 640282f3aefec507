//! The sheets of a spreadsheet, as rows of text.

use std::{fmt::Write, fs::File, io::BufReader, ops::ControlFlow};

use anyhow::Result;
use calamine::{Data, ExcelDateTime, Reader, Sheets};
use csv::StringRecord;

use super::{Row, Source, Visitor, value::SURE_POINT};

pub const EXTENSIONS: &[&str] = &["xlsx", "xlsm", "xlsb", "xls", "ods"];

pub struct Sheet<'a> {
    pub workbook: &'a mut Sheets<BufReader<File>>,
    pub name: &'a str,
}

/// A row and a column, counted from 0.
type Position = (u32, u32);

impl Source for Sheet<'_> {
    fn scan(&mut self, visit: Visitor<'_>) -> Result<()> {
        // Only this format is read without the whole sheet in memory.
        if let Sheets::Xlsx(workbook) = self.workbook {
            let mut reader = workbook.worksheet_cells_reader(self.name)?;
            let last_row = reader.dimensions().end.0;
            let cells = std::iter::from_fn(|| reader.next_cell().transpose());
            let cells = cells.map(|cell| Ok(cell.map(|cell| (cell.get_position(), cell.get_value().clone().into()))?));
            return gather(cells, last_row, visit);
        }
        let range = self.workbook.worksheet_range(self.name)?;
        let ((top, left), (last_row, _)) = range.start().zip(range.end()).unwrap_or_default();
        let cells =
            range.used_cells().map(|(row, column, data)| Ok(((top + row as u32, left + column as u32), data.clone())));
        gather(cells, last_row, visit)
    }
}

fn gather(cells: impl Iterator<Item = Result<(Position, Data)>>, last_row: u32, visit: Visitor<'_>) -> Result<()> {
    let mut give = |row: u32, cells: &StringRecord| {
        let percent = (u64::from(row) * 100 / u64::from(last_row.max(1))).min(100);
        if cells.is_empty() {
            Ok(ControlFlow::Continue(()))
        } else {
            visit(Row { line: u64::from(row) + 1, cells, percent })
        }
    };
    let (mut current, mut record, mut text) = (0, StringRecord::new(), String::new());
    for cell in cells.filter(|cell| !matches!(cell, Ok((_, Data::Empty)))) {
        let ((row, column), data) = cell?;
        if row != current {
            if give(current, &record)?.is_break() {
                return Ok(());
            }
            record.clear();
            current = row;
        }
        (record.len()..column as usize).for_each(|_| record.push_field(""));
        text.clear();
        match data {
            Data::DateTime(time) => text = format_time(&time),
            Data::Float(number) if number.fract() != 0.0 => write!(text, "{SURE_POINT}{number}")?,
            other => write!(text, "{other}")?,
        }
        record.push_field(&text);
    }
    give(current, &record).map(drop)
}

fn format_time(time: &ExcelDateTime) -> String {
    if time.is_duration() || time.as_f64() < 1.0 {
        let seconds = (time.as_f64() * 86_400.0).round() as i64;
        let (sign, seconds) = (if seconds < 0 { "-" } else { "" }, seconds.abs());
        return format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    match time.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
        (year, month, day, hour, minute, second, _) => {
            format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
        }
    }
}
