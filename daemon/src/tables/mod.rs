//! `tables`: this program under another name, which loads, queries and writes tables in a container.
//!
//! The daemon runs it there too, so that it parses no spreadsheet and opens no database of a command's.

mod column;
mod delimited;
mod export;
mod import;
mod layout;
mod query;
mod value;
mod workbook;

use std::{
    env,
    io::{self, Write},
    ops::ControlFlow,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use csv::StringRecord;
use rusqlite::{Connection, OpenFlags};

pub use self::{delimited::looks_delimited, workbook::EXTENSIONS as WORKBOOK_EXTENSIONS};

pub const PROGRAM: &str = "tables";

/// In the data folder.
pub const DATABASE: &str = "tables.sqlite";

/// Starts each line of an import's report that the user should see too.
pub const NOTE: &str = "note: ";

/// The calls of one step run side by side.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);

/// Loads CSV and Excel files into SQLite, queries it, and writes results as CSV or xlsx.
#[derive(Parser)]
#[command(name = PROGRAM, flatten_help = true, disable_help_subcommand = true)]
struct Arguments {
    /// The database [default: $AGENTD_DATA/tables.sqlite]
    #[arg(long, global = true, value_name = "FILE")]
    db: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Load a CSV, TSV, xlsx, xls or ods file: a table for each sheet
    Import(import::Options),
    /// Print the tables, their columns and row counts
    List,
    /// Run SQL statements, and print their rows as CSV
    Query {
        #[arg(allow_hyphen_values = true)]
        sql: String,
        /// Bind a file's text to :input, as in json_each(:input)
        #[arg(long, value_name = "FILE")]
        input: Option<PathBuf>,
    },
    /// Write a query's rows to a .csv file, or a sheet for each query to an .xlsx file
    Export {
        file: PathBuf,
        #[arg(required = true)]
        sql: Vec<String>,
        /// The sheets' names, in the order of the queries
        #[arg(long, value_name = "NAME")]
        sheet: Vec<String>,
    },
}

/// A file, or one sheet of it, that can be read more than once.
trait Source {
    /// Gives each row that the file has.
    fn scan(&mut self, visit: Visitor<'_>) -> Result<()>;
}

type Visitor<'a> = &'a mut dyn FnMut(Row<'_>) -> Result<ControlFlow<()>>;

#[derive(Clone, Copy)]
struct Row<'a> {
    /// Counted from 1.
    line: u64,
    cells: &'a StringRecord,
    /// How much of the source has been read.
    percent: u64,
}

pub fn run() -> Result<()> {
    let Arguments { db, action } = Arguments::parse();
    let path = db.unwrap_or_else(|| PathBuf::from(env::var_os("AGENTD_DATA").unwrap_or_default()).join(DATABASE));
    let flags = match action {
        Action::List if path.exists() => OpenFlags::SQLITE_OPEN_READ_ONLY,
        _ => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
    };
    let mut database = Connection::open_with_flags(&path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    let report = match action {
        Action::Import(options) => import::run(&mut database, &options).context(options.file.display().to_string())?,
        Action::List => query::list(&database)?,
        Action::Query { sql, input } => return query::run(&database, &sql, input.as_deref()),
        Action::Export { file, sql, sheet } => export::run(&database, &file, &sql, &sheet)?,
    };
    Ok(report.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}

/// A name, for SQL.
fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A cell's text, for a message.
fn excerpt(text: &str) -> String {
    format!("`{}`", crate::text::one_line(text.trim_start_matches(value::SURE_POINT), 40))
}
