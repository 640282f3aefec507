//! Writing for people. Text from models and commands is shown, never obeyed.

use std::{
    borrow::Cow,
    env,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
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

pub static WANTS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|term| term != "dumb")
});

static STDERR_HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| *WANTS_COLOUR && io::stderr().is_terminal());

static STDOUT_IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

pub fn has_person() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Those that reorder text count too, since they can disguise a command.
pub fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out the control characters that a terminal would act on.
pub fn harmless(text: &str) -> String {
    let mut harmless = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\r' => {}
            '\n' | '\t' => harmless.push(c),
            _ if is_control(c) => harmless.extend(c.escape_unicode()),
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
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    written.map_err(|error| io::Error::new(error.kind(), format!("cannot write to stdout: {error}")))
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(print_json_lines(&(serde_json::to_string(value)? + "\n"))?)
}

/// JSON leaves some control characters as they are, so a terminal gets those escaped.
pub fn print_json_lines(lines: &str) -> io::Result<()> {
    if !*STDOUT_IS_TERMINAL {
        return print(lines);
    }
    let mut escaped = String::with_capacity(lines.len());
    for c in lines.chars() {
        match c >= ' ' && is_control(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    print(&escaped)
}

pub fn print_table<'a, const COLUMNS: usize>(
    heading: [&'a str; COLUMNS],
    rows: impl IntoIterator<Item = [impl Into<Cow<'a, str>>; COLUMNS]>,
) -> io::Result<()> {
    let cell = |text: Cow<'a, str>| match () {
        () if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => (text.len(), text),
        () => {
            let text = harmless(&text).replace(['\n', '\t'], " ");
            (text.width(), text.into())
        }
    };
    let rows = rows.into_iter().map(|row| row.map(|text| cell(text.into())));
    let rows: Vec<_> = [heading.map(|text| cell(text.into()))].into_iter().chain(rows).collect();
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].0).max().unwrap_or(0));
    let spaces = " ".repeat(widths.iter().max().unwrap_or(&0) + 2);
    let mut table = String::new();
    for row in &rows {
        for (column, (used, text)) in row.iter().enumerate() {
            table.push_str(text);
            table.push_str(if column + 1 < COLUMNS { &spaces[..widths[column] - used + 2] } else { "" });
        }
        table.truncate(table.trim_end_matches(' ').len());
        table.push('\n');
    }
    print(&table)
}

/// A length of time in its largest whole unit.
pub fn rough_duration(seconds: u64) -> String {
    let (size, unit) =
        [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / size)
}

/// How long ago a time of the log was.
pub fn age(time: u64) -> String {
    rough_duration((UNIX_EPOCH + Duration::from_millis(time)).elapsed().unwrap_or_default().as_secs())
}

/// A time of the log in RFC 3339.
pub fn timestamp(time: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(time)).to_string()
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
