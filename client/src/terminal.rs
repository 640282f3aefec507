//! Writing for people. Text from models and commands is shown, never obeyed.

use std::{
    env,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

#[derive(Clone, Copy)]
pub enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Yellow = 33,
}

static STDERR_HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    io::stderr().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|term| term != "dumb")
});

pub fn has_person() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Spells out the control characters that a terminal would act on.
pub fn harmless(text: &str) -> String {
    let mut harmless = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\r' => {}
            '\n' | '\t' => harmless.push(c),
            _ if c.is_control() => harmless.extend(c.escape_unicode()),
            _ => harmless.push(c),
        }
    }
    harmless
}

/// Writes to stderr. Nobody is left to tell if that fails.
pub fn progress(style: Style, text: &str) {
    let text = harmless(text);
    let styled = if *STDERR_HAS_COLOUR { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text };
    let _ = io::stderr().write_all(styled.as_bytes());
}

pub fn note(text: &str) {
    progress(Style::Dim, &format!("{text}\n"));
}

pub fn error(text: &str) {
    progress(Style::Red, &format!("agentctl: {text}\n"));
}

/// Writes to stdout as it is, at once.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(print(&format!("{}\n", serde_json::to_string(value)?))?)
}

pub fn print_table<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let one_line = |cell: String| harmless(&cell).replace(['\n', '\t'], " ");
    let rows: Vec<_> =
        [heading.map(String::from)].into_iter().chain(rows.into_iter().map(|row| row.map(one_line))).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let mut table = String::new();
    for row in &rows {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.width() + 2)))
            .collect();
        table.extend([line.trim_end(), "\n"]);
    }
    print(&table)
}

/// A length of time in its largest whole unit.
pub fn rough_duration(seconds: u64) -> String {
    let (size, unit) =
        [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / size)
}
