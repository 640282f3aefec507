//! A command's output as text, in bounded memory however much there is.

use std::collections::VecDeque;

use encoding_rs::{Decoder, UTF_8};

use crate::text;

/// The log keeps this much of each end.
const KEPT_BYTES: usize = 8 << 20;

pub struct Capture {
    decoder: Decoder,
    decoded: String,
    head: String,
    tail: VecDeque<u8>,
    total_bytes: u64,
}

pub struct Captured {
    /// Within the limit that was asked for.
    pub shown: String,
    pub omitted_bytes: u64,
    /// Present if anything was omitted.
    pub whole: Option<String>,
}

impl Capture {
    pub fn new() -> Self {
        Self {
            decoder: UTF_8.new_decoder_without_bom_handling(),
            decoded: String::new(),
            head: String::new(),
            tail: VecDeque::new(),
            total_bytes: 0,
        }
    }

    /// Returns the new text. A character that is split between two calls comes with the second.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.decode(bytes, false);
        &self.decoded
    }

    /// The start of what has come.
    pub fn head(&self) -> &str {
        &self.head
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) {
        self.decoded.clear();
        self.decoded.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut self.decoded, is_last);
        if self.decoded.contains('\0') {
            // Some providers cannot store a NUL, and refuse the request.
            self.decoded = self.decoded.replace('\0', "\u{fffd}");
        }
        self.total_bytes += self.decoded.len() as u64;
        let room = if self.tail.is_empty() { KEPT_BYTES - self.head.len() } else { 0 };
        let (head, tail) = self.decoded.split_at(self.decoded.floor_char_boundary(room));
        self.head.push_str(head);
        self.tail.drain(..(self.tail.len() + tail.len()).saturating_sub(KEPT_BYTES));
        self.tail.extend(tail.as_bytes());
    }

    pub fn finish(mut self, max_chars: usize) -> Captured {
        self.decode(&[], true);
        let is_continuation = |byte: &mut u8| *byte & 0xc0 == 0x80;
        while self.tail.pop_front_if(is_continuation).is_some() {}
        let mut whole = self.head;
        let lost = self.total_bytes - (whole.len() + self.tail.len()) as u64;
        if lost > 0 {
            whole.push_str(&text::gap(lost));
        }
        whole.push_str(&String::from_utf8_lossy(self.tail.make_contiguous()));
        if text::head(&whole, max_chars).len() == whole.len() {
            return Captured { shown: whole, omitted_bytes: 0, whole: None };
        }
        let (shown, omitted_bytes) = text::join_ends(&whole, self.total_bytes, max_chars);
        Captured { shown, omitted_bytes, whole: Some(whole) }
    }
}
