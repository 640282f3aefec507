//! From a terminal's bytes to keys. The libraries for this want to own the event loop, which here also
//! serves the socket and lends the terminal to other programs.

use std::str;

const ESCAPE: u8 = 0x1b;
const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";

#[derive(Clone, PartialEq)]
pub enum Key {
    Char(char),
    Ctrl(char),
    Alt(char),
    Paste(String),
    Enter,
    NewLine,
    Tab,
    Escape,
    Backspace,
    Delete,
    Up,
    Down,
    Left,
    Right,
    Home,
    End,
    Unknown,
}

#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    /// How much of an unfinished paste has been searched for its end.
    searched: usize,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Only the silence after it tells the Escape key from the start of a sequence.
    pub fn may_hold_escape(&self) -> bool {
        self.bytes == [ESCAPE]
    }

    pub fn take_escape(&mut self) -> Key {
        self.bytes.clear();
        Key::Escape
    }

    pub fn next(&mut self) -> Option<Key> {
        let (key, length) = match self.bytes.strip_prefix(PASTE_START) {
            Some(rest) => {
                let found = rest[self.searched..].windows(PASTE_END.len()).position(|window| window == PASTE_END);
                let end = found.map(|at| self.searched + at);
                self.searched = if end.is_some() { 0 } else { rest.len().saturating_sub(PASTE_END.len()) };
                let text = String::from_utf8_lossy(&rest[..end?]).replace("\r\n", "\n").replace('\r', "\n");
                (Key::Paste(text), PASTE_START.len() + end? + PASTE_END.len())
            }
            None => decode(&self.bytes)?,
        };
        self.bytes.drain(..length);
        Some(key)
    }
}

/// The first key and its length, unless it is incomplete.
fn decode(bytes: &[u8]) -> Option<(Key, usize)> {
    match bytes {
        [] | [ESCAPE] => None,
        [ESCAPE, ESCAPE, ..] => Some((Key::Escape, 1)),
        [ESCAPE, b'[' | b'O', rest @ ..] => {
            let end = rest.iter().position(|byte| !(0x20..0x40).contains(byte))?;
            Some((sequence(str::from_utf8(&rest[..end]).ok()?, rest[end]), end + 3))
        }
        [ESCAPE, rest @ ..] => decode(rest).map(|(key, length)| (with_alt(key), length + 1)),
        _ => {
            let start = &bytes[..bytes.len().min(4)];
            match start.utf8_chunks().next()?.valid().chars().next() {
                Some(c) => Some((plain(c), c.len_utf8())),
                None => str::from_utf8(start).err()?.error_len().map(|length| (Key::Unknown, length)),
            }
        }
    }
}

fn plain(c: char) -> Key {
    match c {
        '\r' => Key::Enter,
        '\t' => Key::Tab,
        '\x1b' => Key::Escape,
        '\x7f' | '\x08' => Key::Backspace,
        '\x01'..='\x1a' => Key::Ctrl(char::from(c as u8 + b'a' - 1)),
        _ if c.is_control() => Key::Unknown,
        _ => Key::Char(c),
    }
}

fn with_alt(key: Key) -> Key {
    match key {
        Key::Char(c) => Key::Alt(c),
        Key::Enter => Key::NewLine,
        Key::Backspace => Key::Ctrl('w'),
        Key::Delete => Key::Alt('d'),
        Key::Left => Key::Alt('b'),
        Key::Right => Key::Alt('f'),
        other => other,
    }
}

/// Knows xterm's sequences, and kitty's `CODE:SHIFTED:LATIN;MODIFIERS u`.
fn sequence(parameters: &str, last: u8) -> Key {
    let number =
        |field: usize, part: usize| parameters.split(';').nth(field)?.split(':').nth(part)?.parse::<u32>().ok();
    let modifiers = number(1, 0).unwrap_or(1).saturating_sub(1);
    let (has_shift, has_alt, has_ctrl) = (modifiers & 1 != 0, modifiers & 2 != 0, modifiers & 4 != 0);
    let key = match (last, number(0, 0)) {
        (b'A', _) | (b'u', Some(57419)) => Key::Up,
        (b'B', _) | (b'u', Some(57420)) => Key::Down,
        (b'C', _) | (b'u', Some(57418)) => Key::Right,
        (b'D', _) | (b'u', Some(57417)) => Key::Left,
        (b'H', _) | (b'~', Some(1 | 7)) => Key::Home,
        (b'F', _) | (b'~', Some(4 | 8)) => Key::End,
        (b'~', Some(3)) => Key::Delete,
        (b'~', Some(27)) if number(2, 0) == Some(13) => Key::Enter,
        (b'u', Some(57414)) => Key::Enter,
        // The other keys that have no character are numbered from here on.
        (b'u', Some(code @ ..57344)) => {
            // Ctrl-C has to work in a Cyrillic layout too.
            let latin = number(0, 2).filter(|_| code > 127 && (has_ctrl || has_alt));
            char::from_u32(latin.unwrap_or(code)).map_or(Key::Unknown, plain)
        }
        _ => Key::Unknown,
    };
    match key {
        Key::Char(c) if has_ctrl => Key::Ctrl(c),
        Key::Enter if has_shift => Key::NewLine,
        key if has_alt || has_ctrl => with_alt(key),
        key => key,
    }
}
