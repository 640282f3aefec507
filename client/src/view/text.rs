//! Styled lines. Text can enter one only with its control characters spelt out.

use std::{fmt::Write, ops::Range};

use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use crate::terminal;

const TAB: &str = "    ";

/// The colours are the terminal's own, so that they suit any theme.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Look {
    colour: u8,
    /// A bit for each SGR attribute from 1 to 9.
    attributes: u16,
}

impl Look {
    pub const PLAIN: Self = Self { colour: 0, attributes: 0 };
    pub const BOLD: Self = Self::attribute(1);
    pub const DIM: Self = Self::attribute(2);
    pub const ITALIC: Self = Self::attribute(3);
    pub const UNDERLINED: Self = Self::attribute(4);
    pub const STRUCK: Self = Self::attribute(9);
    pub const RED: Self = Self::colour(31);
    pub const GREEN: Self = Self::colour(32);
    pub const YELLOW: Self = Self::colour(33);
    pub const BLUE: Self = Self::colour(94);
    pub const MAGENTA: Self = Self::colour(35);
    pub const CYAN: Self = Self::colour(36);

    const fn attribute(code: u16) -> Self {
        Self { colour: 0, attributes: 1 << code }
    }

    const fn colour(colour: u8) -> Self {
        Self { colour, attributes: 0 }
    }

    pub const fn and(self, other: Self) -> Self {
        let colour = if other.colour == 0 { self.colour } else { other.colour };
        Self { colour, attributes: self.attributes | other.attributes }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Line {
    text: String,
    /// Each with the byte at which it ends.
    looks: Vec<(usize, Look)>,
}

impl Line {
    pub fn new(look: Look, text: &str) -> Self {
        Self::default().with(look, text)
    }

    pub fn with(mut self, look: Look, text: &str) -> Self {
        self.push(look, text);
        self
    }

    pub fn push(&mut self, look: Look, text: &str) {
        match text.contains(terminal::is_control) {
            true => self.push_harmless(look, &terminal::harmless(text).replace('\t', TAB).replace('\n', "\\n")),
            false => self.push_harmless(look, text),
        }
    }

    fn push_harmless(&mut self, look: Look, text: &str) {
        if !text.is_empty() {
            self.text.push_str(text);
            self.looks.pop_if(|(_, last)| *last == look);
            self.looks.push((self.text.len(), look));
        }
    }

    pub fn then(mut self, other: &Self) -> Self {
        other.spans().for_each(|(look, text)| self.push_harmless(look, text));
        self
    }

    pub fn padded_to(self, width: usize) -> Self {
        let padding = " ".repeat(width.saturating_sub(self.width()));
        self.with(Look::PLAIN, &padding)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    pub fn width(&self) -> usize {
        self.text.width()
    }

    /// Rows of at most `width` columns, apart from a space at their end.
    pub fn rows(&self, width: usize) -> Vec<Self> {
        breaks(&self.text, width).into_iter().map(|range| self.slice(range)).collect()
    }

    /// Rows of at most `width` columns. The first starts with `first`, and the others with `rest`.
    pub fn wrap(&self, width: usize, first: &Self, rest: &Self) -> Vec<Self> {
        let rows = self.rows(width.saturating_sub(first.width()));
        let margins = [first].into_iter().chain(std::iter::repeat(rest));
        margins.zip(rows).map(|(margin, row)| margin.clone().then(&row).trimmed()).collect()
    }

    pub fn trimmed(&self) -> Self {
        self.slice(0..self.text.trim_end_matches(' ').len())
    }

    /// Cut to `width` columns, with an ellipsis if anything is missing.
    pub fn clipped(&self, width: usize) -> Self {
        let (mut used, mut end) = (0, 0);
        for (at, grapheme) in self.text.grapheme_indices(true) {
            end = if used < width { at } else { end };
            used += grapheme.width();
            if used > width {
                return self.slice(0..end).with(Look::DIM, "…");
            }
        }
        self.clone()
    }

    /// Under `NO_COLOR`, bold and the like remain.
    pub fn write_to(&self, output: &mut String) {
        for (look, text) in self.spans() {
            let colour = Some(look.colour).filter(|colour| *colour != 0 && *terminal::WANTS_COLOUR);
            let length = output.len();
            for code in (1..=9).filter(|code| look.attributes & (1 << code) != 0).chain(colour) {
                let _ = write!(output, "\x1b[{code}m");
            }
            let reset = if output.len() > length { "\x1b[0m" } else { "" };
            output.extend([text, reset]);
        }
    }

    fn spans(&self) -> impl Iterator<Item = (Look, &str)> {
        let starts = [0].into_iter().chain(self.looks.iter().map(|(end, _)| *end));
        starts.zip(&self.looks).map(|(start, (end, look))| (*look, &self.text[start..*end]))
    }

    fn slice(&self, Range { mut start, end }: Range<usize>) -> Self {
        let mut slice = Self::default();
        for (look_end, look) in &self.looks[self.looks.partition_point(|(look_end, _)| *look_end <= start)..] {
            slice.push_harmless(*look, &self.text[start..end.min(*look_end)]);
            start = *look_end;
            if start >= end {
                break;
            }
        }
        slice
    }
}

/// Splits a line into rows: after a space or a wide character where it can, and never within a grapheme.
pub fn breaks(text: &str, width: usize) -> Vec<Range<usize>> {
    let mut rows = Vec::new();
    let (mut start, mut used) = (0, 0);
    // The last place to break at, and the columns before it.
    let mut chance = None;
    let mut is_after_wide = false;
    for (at, grapheme) in text.grapheme_indices(true) {
        let columns = if grapheme == "\t" { TAB.len() } else { grapheme.width() };
        let is_closing = columns > 1 && "、。，．：；！？）」』".contains(grapheme);
        if (is_after_wide || columns > 1) && !is_closing && grapheme != " " && at > start {
            chance = Some((at, used));
        }
        if used + columns > width && at > start && (grapheme != " " || used > width) {
            let (end, before) = chance.take().unwrap_or((at, used));
            rows.push(start..end);
            (start, used) = (end, used - before);
        }
        used += columns;
        is_after_wide = columns > 1;
        if grapheme == " " {
            chance = Some((at + 1, used));
        }
    }
    rows.push(start..text.len());
    rows
}
