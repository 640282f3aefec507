//! Running SQL, and saying what a database holds.

use std::{borrow::Cow, fs, io, path::Path};

use anyhow::{Context, Result};
use rusqlite::{Batch, Connection, Statement, fallible_iterator::FallibleIterator, types::ValueRef};

use super::quoted;
use crate::text;

/// Of a table's, in its description.
const MAX_COLUMNS: usize = 60;

pub fn run(database: &Connection, sql: &str, input: Option<&Path>) -> Result<()> {
    let input = input.map(|path| fs::read(path).with_context(|| path.display().to_string())).transpose()?;
    let mut statements = Batch::new(database, sql);
    while let Some(mut statement) = statements.next()? {
        if let Some(index) = statement.parameter_index(":input")? {
            statement
                .raw_bind_parameter(index, text::decode_file(input.as_deref().context(":input needs --input FILE")?))?;
        }
        match statement.column_count() {
            0 => drop(statement.raw_execute()?),
            _ => drop(write_csv(&mut statement, io::stdout().lock(), |text| text.into())?),
        }
    }
    Ok(())
}

/// Passes the headings and all text through `protect`, and returns the number of rows.
pub fn write_csv(
    statement: &mut Statement<'_>,
    output: impl io::Write,
    protect: impl Fn(&str) -> Cow<'_, str>,
) -> Result<u64> {
    let mut writer = csv::Writer::from_writer(output);
    writer.write_record(statement.column_names().map(|name| protect(name).into_owned()))?;
    let (width, mut count) = (statement.column_count(), 0);
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next()? {
        for column in 0..width {
            match row.get_ref(column)? {
                ValueRef::Null => writer.write_field(""),
                ValueRef::Integer(integer) => writer.write_field(integer.to_string()),
                ValueRef::Real(real) => writer.write_field(rounded(real).to_string()),
                ValueRef::Text(text) => writer.write_field(&*protect(&String::from_utf8_lossy(text))),
                ValueRef::Blob(bytes) => writer.write_field(hex::encode(bytes)),
            }?;
        }
        writer.write_record(None::<&str>)?;
        count += 1;
    }
    Ok(writer.flush().map(|()| count)?)
}

/// To the 15 digits that SQLite and Excel show, so that 0.1 + 0.2 is 0.3.
fn rounded(real: f64) -> f64 {
    format!("{real:.14e}").parse().unwrap_or(real)
}

pub fn list(database: &Connection) -> Result<Vec<String>> {
    let sql = "SELECT name, type FROM pragma_table_list WHERE schema = 'main' AND type != 'shadow' \
               AND name NOT GLOB 'sqlite_*' AND name != '_sources' ORDER BY name";
    let mut statement = database.prepare(sql)?;
    let tables = statement.query_map([], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?)))?;
    let describe = |name: &str, kind: &str| {
        // A view may take any time to count.
        let count =
            || database.query_row(&format!("SELECT count(*) FROM {}", quoted(name)), [], |row| row.get::<_, i64>(0));
        describe(database, name, (kind == "table").then(count).transpose()?.map(i64::unsigned_abs))
    };
    let line =
        |(name, kind): (String, String)| describe(&name, &kind).unwrap_or_else(|error| format!("{name}: {error}"));
    Ok(tables.map(|table| table.map(line)).collect::<Result<_, _>>()?)
}

pub fn describe(database: &Connection, table: &str, rows: Option<u64>) -> Result<String> {
    let mut statement = database.prepare("SELECT trim(name || ' ' || type) FROM pragma_table_info(?)")?;
    let mut columns: Vec<String> = statement.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?;
    if columns.len() > MAX_COLUMNS {
        let more = columns.split_off(MAX_COLUMNS).len();
        columns.push(format!("and {more} more"));
    }
    let title = rows.map_or_else(|| format!("view {table}"), |rows| format!("table {table}, {rows} rows"));
    Ok(format!("{title}: {}", columns.join(", ")))
}
