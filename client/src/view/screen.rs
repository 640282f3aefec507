//! A terminal that keeps its scrollback. Finished lines are printed once, and a few live rows below
//! them are drawn again whenever they change.

use std::{
    env,
    fmt::Write,
    io::{self, IsTerminal},
};

use rustix::termios::tcgetwinsize;

use super::Line;
use crate::terminal;

/// Terminals that know these show a frame all at once.
const FRAME_START: &str = "\x1b[?2026h\x1b[?25l";
const FRAME_END: &str = "\x1b[?25h\x1b[?2026l";

/// From the second column, since tmux takes an erase from its top left corner for `clear`.
const ERASE_DOWN: &str = "\r \x1b[J\r\x1b[K";

/// A terminal may disagree on the width of an emoji. Without wrapping, that cannot add a row.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

#[derive(Default)]
pub struct Screen {
    shown: Live,
}

#[derive(Default, PartialEq)]
pub struct Live {
    pub rows: Vec<Line>,
    /// The cursor's row, and what comes before it there. The terminal works out the column.
    pub cursor: (usize, Line),
}

/// Whether stdout and stderr are a terminal that can move its cursor.
pub fn is_capable() -> bool {
    io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && env::var_os("TERM").is_some_and(|term| !term.is_empty() && term != "dumb")
}

/// Columns and rows.
pub fn size() -> (usize, usize) {
    let size = tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or((80, 24), |size| (size.ws_col.into(), size.ws_row.into()))
}

impl Screen {
    pub fn draw(&mut self, finished: &[Line], mut live: Live) -> io::Result<()> {
        let (columns, height) = size();
        // A row that has scrolled off could not be erased.
        let excess = live.rows.len().saturating_sub(height).min(live.cursor.0);
        live.rows = live.rows.iter().skip(excess).take(height).map(|row| row.clipped(columns)).collect();
        live.cursor.0 -= excess;
        if finished.is_empty() && live == self.shown {
            return Ok(());
        }

        // If the terminal has become narrower, it has wrapped the old rows.
        let (row, before) = &self.shown.cursor;
        let above: usize = self.shown.rows.iter().take(*row).map(|row| row.width().div_ceil(columns).max(1)).sum();
        let mut frame = String::from(FRAME_START);
        move_up(&mut frame, above + before.width() / columns);
        frame += ERASE_DOWN;
        for line in finished {
            line.write_to(&mut frame);
            frame.push('\n');
        }
        frame += WRAP_OFF;
        for (number, row) in live.rows.iter().enumerate() {
            frame += if number > 0 { "\n" } else { "" };
            row.write_to(&mut frame);
        }
        move_up(&mut frame, live.rows.len().saturating_sub(live.cursor.0 + 1));
        frame.push('\r');
        live.cursor.1.write_to(&mut frame);
        frame.extend([WRAP_ON, FRAME_END]);
        self.shown = live;
        terminal::print(&frame)
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.draw(&[], Live::default())?;
        terminal::print("\x1b[H\x1b[2J")
    }
}

fn move_up(frame: &mut String, rows: usize) {
    if rows > 0 {
        let _ = write!(frame, "\x1b[{rows}A");
    }
}
