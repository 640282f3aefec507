//! The message that is being typed.

use std::{mem, ops::Range};

use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use super::keys::Key;
use crate::{
    terminal,
    view::{self, Line, Live, Look},
};

/// A larger paste is shown as a label.
const MAX_PASTE_LINES: usize = 10;
const MAX_PASTE_BYTES: usize = 2000;

/// The prompt, and a column for the cursor at the end of a row.
const MARGINS: usize = 4;

#[derive(Default)]
pub struct Editor {
    text: String,
    cursor: usize,
    killed: String,
    /// Each label, with the text that it stands for. They outlast the message, as the history does.
    pastes: Vec<(String, String)>,
    pub history: Vec<String>,
    /// The place in the history that is shown, and the draft that it has displaced.
    recalled: Option<(usize, String)>,
}

impl Editor {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn before_cursor(&self) -> &str {
        &self.text[..self.cursor]
    }

    pub fn is_recalling(&self) -> bool {
        self.recalled.as_ref().is_some_and(|(place, _)| self.history[*place] == self.text)
    }

    /// The text with its pastes in place of their labels.
    pub fn message(&self) -> String {
        let (mut message, mut rest) = (String::new(), self.text.as_str());
        let first_label = |text: &str| self.pastes.iter().filter_map(|paste| Some((text.find(&paste.0)?, paste))).min();
        while let Some((at, (label, pasted))) = first_label(rest) {
            message.extend([&rest[..at], pasted]);
            rest = &rest[at + label.len()..];
        }
        message + rest
    }

    pub fn set(&mut self, text: &str) {
        self.replace(0..self.text.len(), text);
    }

    /// Empties it into the history.
    pub fn clear(&mut self) {
        let text = mem::take(&mut self.text);
        (self.cursor, self.recalled) = (0, None);
        if !text.trim().is_empty() {
            self.history.retain(|earlier| *earlier != text);
            self.history.push(text);
        }
    }

    pub fn replace(&mut self, range: Range<usize>, text: &str) {
        self.cursor = range.start + text.len();
        self.text.replace_range(range, text);
    }

    /// The keys are readline's.
    pub fn press(&mut self, key: Key) {
        let here = self.cursor;
        let (before, after) = self.text.split_at(here);
        let label = self.pastes.iter().map(|(label, _)| label.as_str()).find(|label| before.ends_with(label));
        let previous = here - label.or_else(|| before.graphemes(true).next_back()).map_or(0, str::len);
        let next = here + after.graphemes(true).next().map_or(0, str::len);
        let line = before.rfind('\n').map_or(0, |at| at + 1)..here + after.find('\n').unwrap_or(after.len());
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let word_start = before.trim_end_matches(|c| !is_word(c)).trim_end_matches(is_word).len();
        let word_end = self.text.len() - after.trim_start_matches(|c| !is_word(c)).trim_start_matches(is_word).len();
        match key {
            Key::Char(c) => self.replace(here..here, c.encode_utf8(&mut [0; 4])),
            Key::NewLine | Key::Ctrl('j') => self.replace(here..here, "\n"),
            Key::Paste(text) => self.paste(text),
            Key::Backspace | Key::Ctrl('h') => self.replace(previous..here, ""),
            Key::Delete | Key::Ctrl('d') => self.replace(here..next, ""),
            Key::Left | Key::Ctrl('b') => self.cursor = previous,
            Key::Right | Key::Ctrl('f') => self.cursor = next,
            Key::Home | Key::Ctrl('a') => self.cursor = line.start,
            Key::End | Key::Ctrl('e') => self.cursor = line.end,
            Key::Alt('b') => self.cursor = word_start,
            Key::Alt('f') => self.cursor = word_end,
            Key::Ctrl('w') => self.kill(word_start..here),
            Key::Alt('d') => self.kill(here..word_end),
            Key::Ctrl('u') => self.kill(line.start.min(previous)..here),
            Key::Ctrl('k') => self.kill(here..line.end.max(next)),
            Key::Ctrl('y') => self.replace(here..here, &self.killed.clone()),
            Key::Up | Key::Ctrl('p') => self.move_by(-1),
            Key::Down | Key::Ctrl('n') => self.move_by(1),
            _ => {}
        }
    }

    /// At most `height` rows, among them the cursor's.
    pub fn draw(&self, placeholder: &str, height: usize) -> Live {
        let (rows, row) = self.rows();
        let first = (row + 1).saturating_sub(height.max(1));
        let line = |number: usize, range: Range<usize>| {
            Line::new(Look::CYAN.and(Look::BOLD), if number == 0 { "› " } else { "  " })
                .with(Look::PLAIN, &self.text[range])
        };
        let cursor = (row - first, line(row, rows[row].start..self.cursor));
        let shown = rows.into_iter().enumerate().skip(first).take(height.max(1));
        let placeholder = if self.text.is_empty() { placeholder } else { "" };
        Live { rows: shown.map(|(number, range)| line(number, range).with(Look::DIM, placeholder)).collect(), cursor }
    }

    fn paste(&mut self, mut text: String) {
        let lines = text.lines().count();
        if lines > MAX_PASTE_LINES || text.len() > MAX_PASTE_BYTES {
            let label = format!("[paste {}: {}]", self.pastes.len() + 1, terminal::count(lines, "line"));
            self.pastes.push((label.clone(), mem::replace(&mut text, label)));
        }
        self.replace(self.cursor..self.cursor, &text);
    }

    fn kill(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.killed = self.text[range.clone()].to_owned();
            self.replace(range, "");
        }
    }

    /// To the row above or below, and past the first or the last one, through the history.
    fn move_by(&mut self, step: isize) {
        let (rows, row) = self.rows();
        let is_browsing = self.is_recalling() && self.cursor == self.text.len();
        if let Some(target) = row.checked_add_signed(step).and_then(|row| rows.get(row)).filter(|_| !is_browsing) {
            let column = self.text[rows[row].start..self.cursor].width();
            let text = &self.text[target.clone()];
            let place = text.grapheme_indices(true).map(|(at, _)| at).find(|at| text[..*at].width() >= column);
            self.cursor = target.start + place.unwrap_or(text.trim_end_matches(' ').len());
            return;
        }
        let from = self.recalled.as_ref().map_or(self.history.len(), |(place, _)| *place);
        let Some(place) = from.checked_add_signed(step).filter(|place| *place <= self.history.len()) else { return };
        let draft = self.recalled.take().map_or_else(|| self.text.clone(), |(_, draft)| draft);
        self.set(&self.history.get(place).unwrap_or(&draft).clone());
        self.recalled = (place < self.history.len()).then_some((place, draft));
    }

    /// The text's rows, and the one that has the cursor.
    fn rows(&self) -> (Vec<Range<usize>>, usize) {
        let width = view::size().0.saturating_sub(MARGINS);
        let (mut rows, mut start) = (Vec::new(), 0);
        for line in self.text.split('\n') {
            rows.extend(view::breaks(line, width).into_iter().map(|row| start + row.start..start + row.end));
            start += line.len() + 1;
        }
        let row = rows.iter().rposition(|row| row.start <= self.cursor).unwrap_or(0);
        (rows, row)
    }
}
