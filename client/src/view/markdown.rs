//! Markdown as it streams. Each line is laid out once, when it ends, so the time is linear in the text
//! however it is cut up. Only a table waits for its end, which decides its columns.

use std::mem;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::{Line, Look, highlight::Highlighter, table};

/// Prose is hard to read in longer rows.
const MAX_PROSE_COLUMNS: usize = 120;

/// A longer line is laid out in pieces.
const MAX_OPEN_BYTES: usize = 4096;

/// A longer table is laid out in parts.
const MAX_TABLE_LINES: usize = 200;

#[derive(Clone, Default)]
pub struct Markdown {
    /// The line that has not ended.
    open: String,
    /// If it is a long one: the margin of its further rows, and the last row so far.
    carried: Option<(Line, Line)>,
    code: Option<Code>,
    table: Vec<String>,
    is_in_list: bool,
    has_rows: bool,
    /// A blank line is shown only once something follows it.
    owes_blank: bool,
}

#[derive(Clone)]
struct Code {
    /// Absent where the whole text is code.
    fence: Option<String>,
    indent: usize,
    highlighter: Highlighter,
}

impl Markdown {
    /// For an answer that is JSON rather than Markdown.
    pub fn json() -> Self {
        Self { code: Some(Code { fence: None, indent: 0, highlighter: Highlighter::new("json") }), ..Self::default() }
    }

    /// Returns the rows that `text` has finished.
    pub fn push(&mut self, text: &str, width: usize) -> Vec<Line> {
        let mut rows = Vec::new();
        for piece in text.split_inclusive('\n') {
            self.open.push_str(piece);
            if piece.ends_with('\n') {
                self.end_line(width, &mut rows);
            } else if self.open.len() > MAX_OPEN_BYTES && self.code.is_none() {
                self.end_table(width, &mut rows);
                let rest = self.open.split_off(self.open.rfind(' ').filter(|at| *at > 0).unwrap_or(self.open.len()));
                let start = mem::replace(&mut self.open, rest);
                let (first, margin, content) = self.prose(&start);
                let mut pieces = content.rows(prose_width(width).saturating_sub(first.width()));
                let last = pieces.pop().unwrap_or_default();
                let margins = [&first].into_iter().chain(std::iter::repeat(&margin));
                self.emit(&mut rows, margins.zip(pieces).map(|(margin, row)| margin.clone().then(&row).trimmed()));
                self.carried = Some((margin, last));
            }
        }
        rows
    }

    /// Returns the rest.
    pub fn finish(mut self, width: usize) -> Vec<Line> {
        let mut rows = Vec::new();
        if !self.open.is_empty() || self.carried.is_some() {
            self.end_line(width, &mut rows);
        }
        self.end_table(width, &mut rows);
        rows
    }

    /// The rest as it would look if the text ended here.
    pub fn preview(&self, width: usize) -> Vec<Line> {
        let end = &self.open[self.open.ceil_char_boundary(self.open.len().saturating_sub(MAX_OPEN_BYTES))..];
        let (carried, code, table) = (self.carried.clone(), self.code.clone(), self.table.clone());
        let rows = Self { open: end.to_owned(), carried, code, table, ..*self }.finish(width);
        rows.iter().flat_map(|row| row.rows(width)).map(|row| row.trimmed()).collect()
    }

    fn end_line(&mut self, width: usize, rows: &mut Vec<Line>) {
        let line = mem::take(&mut self.open);
        let line = line.trim_end_matches(['\n', '\r']);
        let content = line.trim_start_matches([' ', '\t']);
        let indent = line.len() - content.len();
        let is_whole = self.carried.is_none();

        if let Some(code) = &mut self.code {
            let margin = Line::default().padded_to(code.indent);
            let closes = |fence: &String| {
                content.starts_with(fence) && content.trim_start_matches(&fence[..1]).trim().is_empty()
            };
            let row = if indent < code.indent + 4 && code.fence.as_ref().is_some_and(closes) {
                self.code = None;
                margin.with(Look::DIM, "╰─")
            } else {
                // Neither wrapped nor decorated, so that it can be copied.
                code.highlighter.line(line)
            };
            return self.emit(rows, [row]);
        }
        if is_whole && content.starts_with('|') {
            if self.table.len() == MAX_TABLE_LINES {
                let heading = self.table[..2].to_vec();
                self.end_table(width, rows);
                self.table = heading;
            }
            return self.table.push(content.to_owned());
        }
        self.end_table(width, rows);
        if is_whole && content.is_empty() {
            self.owes_blank = self.has_rows;
        } else if let Some((fence, language)) = opening_fence(content).filter(|_| is_whole) {
            self.code = Some(Code { fence: Some(fence.into()), indent, highlighter: Highlighter::new(language) });
            self.emit(rows, [Line::default().padded_to(indent).with(Look::DIM, format!("╭─ {language}").trim_end())]);
        } else if is_whole && !self.is_in_list && (line.starts_with("    ") || line.starts_with('\t')) {
            self.emit(rows, [Line::new(Look::PLAIN, line)]);
        } else {
            let (first, margin, content) = self.prose(line);
            self.emit(rows, content.wrap(prose_width(width), &first, &margin));
        }
    }

    /// The margin of a line's first row, that of its others, and its text.
    fn prose(&mut self, line: &str) -> (Line, Line, Line) {
        let content = line.trim_start();
        let indent = Line::new(Look::PLAIN, &line[..line.len() - content.len()]);
        let mut inline = Inline::default();
        if let Some((margin, last)) = self.carried.take() {
            inline.line = last.then(&indent);
            // The mark keeps the middle of a line from being read as a heading or a list.
            Parser::new_ext(&format!("\u{2060}{content}"), OPTIONS).for_each(|event| inline.take(event));
            return (margin.clone(), margin, inline.line);
        }

        let mut first = indent.clipped(MAX_PROSE_COLUMNS / 4);
        let (mut margin, mut number) = (first.clone(), None);
        self.is_in_list &= !indent.is_empty();
        let mut events = Parser::new_ext(content, OPTIONS).peekable();
        if events.peek().is_none() {
            inline.line.push(Look::DIM, content);
        }
        for event in events {
            match event {
                Event::Start(Tag::BlockQuote(_) | Tag::Item) if first.width() > MAX_PROSE_COLUMNS / 4 => {}
                Event::Start(Tag::BlockQuote(_)) => {
                    [&mut first, &mut margin].into_iter().for_each(|margin| margin.push(Look::DIM, "▎ "));
                }
                Event::Start(Tag::List(start)) => (number, self.is_in_list) = (start, true),
                Event::Start(Tag::Item) => {
                    first.push(Look::CYAN, &number.map_or("• ".into(), |number| format!("{number}. ")));
                    margin = margin.padded_to(first.width());
                }
                Event::Rule => inline.line.push(Look::DIM, &"─".repeat(24)),
                event => inline.take(event),
            }
        }
        (first, margin, inline.line)
    }

    fn end_table(&mut self, width: usize, rows: &mut Vec<Line>) {
        if self.table.is_empty() {
            return;
        }
        let lines = mem::take(&mut self.table);
        let as_they_are = || lines.iter().map(|line| Line::new(Look::PLAIN, line)).collect();
        self.emit(rows, table::lay_out(&lines.join("\n"), width).unwrap_or_else(as_they_are));
    }

    fn emit(&mut self, rows: &mut Vec<Line>, new: impl IntoIterator<Item = Line>) {
        rows.extend(mem::take(&mut self.owes_blank).then(Line::default));
        rows.extend(new);
        self.has_rows = true;
    }
}

pub const OPTIONS: Options =
    Options::ENABLE_TABLES.union(Options::ENABLE_STRIKETHROUGH).union(Options::ENABLE_TASKLISTS);

/// Turns the events within a paragraph, a heading or a cell into a line.
#[derive(Default)]
pub struct Inline {
    pub line: Line,
    looks: Vec<Look>,
    link: String,
}

impl Inline {
    pub fn take(&mut self, event: Event<'_>) {
        let look = self.looks.last().copied().unwrap_or_default();
        match event {
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                self.line.push(look, text.trim_start_matches('\u{2060}'));
            }
            Event::Code(code) if *crate::terminal::WANTS_COLOUR => self.line.push(look.and(Look::CYAN), &code),
            Event::Code(code) => self.line.push(look, &format!("`{code}`")),
            Event::TaskListMarker(is_done) => self.line.push(Look::CYAN, if is_done { "[x] " } else { "[ ] " }),
            Event::SoftBreak | Event::HardBreak => self.line.push(look, " "),
            Event::Start(tag) => self.looks.push(look.and(match tag {
                Tag::Heading { level, .. } if (level as u8) < 3 => Look::BOLD.and(Look::MAGENTA),
                Tag::Heading { .. } | Tag::Strong | Tag::TableHead => Look::BOLD,
                Tag::Emphasis => Look::ITALIC,
                Tag::Strikethrough => Look::STRUCK,
                Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                    self.link = dest_url.into_string();
                    Look::UNDERLINED
                }
                _ => Look::PLAIN,
            })),
            Event::End(tag) => {
                self.looks.pop();
                // Where a link leads is never hidden behind its text.
                if matches!(tag, TagEnd::Link | TagEnd::Image) && !self.line.text().ends_with(&self.link) {
                    self.line.push(Look::DIM, &format!(" ({})", self.link));
                }
            }
            _ => {}
        }
    }
}

fn prose_width(width: usize) -> usize {
    width.min(MAX_PROSE_COLUMNS)
}

/// The fence and the language.
fn opening_fence(line: &str) -> Option<(&str, &str)> {
    let mark = line.chars().next().filter(|mark| ['`', '~'].contains(mark))?;
    let (fence, info) = line.split_at(line.len() - line.trim_start_matches(mark).len());
    (fence.len() >= 3 && !info.contains('`')).then(|| (fence, info.trim().split([' ', ',']).next().unwrap_or_default()))
}
