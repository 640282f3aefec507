//! A tool call: its output while it runs, and what is left of that once it has ended.

use agentd_protocol::entry::{Call, PlanStep, Progress, ToolResult};

use super::{
    Line, Look,
    highlight::{Highlighter, diff_look},
};
use crate::{render, terminal};

const LIVE_LINES: usize = 6;
const FOLDED_LINES: usize = 3;
/// The reason for a failure is usually near the end.
const FAILED_LINES: usize = 8;
const TITLE_ROWS: usize = 6;
const DIFF_LINES: usize = 60;

/// More than the live lines can show.
const TAIL_BYTES: usize = 8 << 10;

pub struct Running {
    pub id: String,
    title: String,
    /// When it was called for, by the log's clock.
    since: u64,
    tail: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fold {
    Folded,
    Whole,
}

impl Running {
    pub fn new(call: &Call, since: u64) -> Self {
        Self { id: call.id.clone(), title: call.describe(), since, tail: String::new() }
    }

    pub fn push(&mut self, output: &str) {
        render::push_to_tail(&mut self.tail, output, TAIL_BYTES);
    }

    pub fn forget_output(&mut self) {
        self.tail.clear();
    }

    pub fn rows(&self, width: usize) -> Vec<Line> {
        let lines: Vec<_> = self.tail.lines().collect();
        let last = lines[lines.len().saturating_sub(LIVE_LINES)..].iter().map(|line| output_row(line));
        title(Look::DIM, &self.title, width, Fold::Folded).into_iter().chain(last).collect()
    }

    pub fn end(self, result: ToolResult, time: u64) -> Ended {
        Ended { title: self.title, millis: time.saturating_sub(self.since), result }
    }
}

pub struct Ended {
    title: String,
    millis: u64,
    pub result: ToolResult,
}

impl Ended {
    /// For a result whose call came before the part of the log that is shown.
    pub fn without_call(result: ToolResult) -> Self {
        Self { title: result.name.clone(), millis: 0, result }
    }

    pub fn rows(&self, width: usize, fold: Fold) -> Vec<Line> {
        let result = &self.result;
        let has_failed = result.exit_code.map_or(result.note.is_some() && result.output.is_empty(), |code| code != 0);
        let mut rows = title(if has_failed { Look::RED } else { Look::GREEN }, &self.title, width, fold);
        if let Some(last) = rows.last_mut().filter(|_| self.millis >= 1000) {
            last.push(Look::DIM, &format!("  {}", super::elapsed(self.millis / 1000)));
        }
        let limit = |lines| if fold == Fold::Whole { usize::MAX } else { lines };
        let left_out = |count| gutter().with(Look::DIM, &format!("… {}", terminal::count(count, "more line")));
        match (&result.diff, &result.plan) {
            (Some(diff), _) => {
                let lines = diff_rows(diff, width);
                let rest = lines.len().saturating_sub(limit(DIFF_LINES));
                rows.extend(
                    lines.into_iter().take(limit(DIFF_LINES)).flatten().chain((rest > 0).then(|| left_out(rest))),
                );
            }
            (None, Some(plan)) => rows.extend(plan.iter().flat_map(|step| plan_rows(step, width))),
            (None, None) => {
                let lines: Vec<_> = result.output.trim_end().lines().collect();
                let hidden = lines.len().saturating_sub(limit(if has_failed { FAILED_LINES } else { FOLDED_LINES }));
                // A row that says so would take the place of a single line.
                let hidden = if hidden == 1 { 0 } else { hidden };
                let summary = if result.omitted_bytes > 0 { gutter().with(Look::DIM, "…") } else { left_out(hidden) };
                rows.extend((hidden > 0).then_some(summary));
                rows.extend(lines[hidden..].iter().map(|line| output_row(line).clipped(limit(width))));
            }
        }
        for remark in render::result_remarks(result) {
            let text = remark.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(&remark);
            let look = if has_failed { Look::RED } else { Look::YELLOW };
            rows.extend(text.lines().flat_map(|line| Line::new(look, line).wrap(width, &gutter(), &gutter())));
        }
        rows
    }
}

fn title(mark: Look, text: &str, width: usize, fold: Fold) -> Vec<Line> {
    let (first, margin) = (Line::new(mark, "● "), Line::default().padded_to(4));
    let mut shell = Highlighter::new("sh");
    let mut rows = Vec::new();
    for (number, line) in text.lines().enumerate() {
        let (tool, rest) = line.split_once(' ').unwrap_or((line, ""));
        let styled = match (number, text.starts_with("$ ")) {
            (0, true) => Line::new(Look::BOLD, "$ ").then(&shell.line(rest)),
            (0, false) => Line::new(Look::BOLD, tool).with(Look::PLAIN, &line[tool.len()..]),
            _ => shell.line(line),
        };
        rows.extend(styled.wrap(width.saturating_sub(2), if number == 0 { &first } else { &margin }, &margin));
        if fold == Fold::Folded && rows.len() > TITLE_ROWS {
            rows.truncate(TITLE_ROWS - 1);
            rows.push(margin.with(Look::DIM, "…"));
            break;
        }
    }
    rows
}

fn gutter() -> Line {
    Line::new(Look::DIM, "  │ ")
}

/// Of a progress bar that draws over itself, only the last state is shown.
fn output_row(line: &str) -> Line {
    gutter().with(Look::DIM, line.trim_end().rsplit('\r').next().unwrap_or_default())
}

fn plan_rows(step: &PlanStep, width: usize) -> Vec<Line> {
    let (mark, mark_look, look) = match step.status {
        Progress::Completed => ("  ✓ ", Look::GREEN, Look::DIM),
        Progress::InProgress => ("  ▸ ", Look::CYAN, Look::BOLD),
        Progress::Pending => ("  ○ ", Look::DIM, Look::PLAIN),
    };
    Line::new(look, &step.text).wrap(width, &Line::new(mark_look, mark), &Line::default().padded_to(4))
}

/// The rows of each line of a unified diff, with line numbers in place of its headers.
fn diff_rows(diff: &str, width: usize) -> Vec<Vec<Line>> {
    let mut lines = Vec::new();
    // For the old and the new side: the next line's number, and how many the hunk has left.
    let mut sides = [(0, 0); 2];
    let (mut file, mut is_first_hunk) = ("", true);
    let names_files = diff.matches("\n+++ ").count() > 1;
    for line in diff.lines() {
        if sides.iter().any(|(_, left)| *left > 0) && !line.starts_with('\\') {
            let (sign, text) = line.split_at(line.ceil_char_boundary(1));
            let (number, look) =
                (sides[usize::from(sign != "-")].0, if sign == " " { Look::DIM } else { diff_look(sign) });
            for ((next, left), _) in sides.iter_mut().zip(["+", "-"]).filter(|(_, other)| sign != *other) {
                (*next, *left) = (u32::saturating_add(*next, 1), u32::saturating_sub(*left, 1));
            }
            let first = Line::new(Look::DIM, &format!("{number:>5} ")).with(look, sign).padded_to(8);
            lines.push(Line::new(look, text).wrap(width, &first, &Line::default().padded_to(8)));
        } else if let Some(ranges) = line.strip_prefix("@@ ") {
            for (side, range) in sides.iter_mut().zip(ranges.split(' ')) {
                let (start, count) = range.split_once(',').unwrap_or((range, "1"));
                *side = (start.trim_start_matches(['-', '+']).parse().unwrap_or(0), count.parse().unwrap_or(0));
            }
            match std::mem::take(&mut is_first_hunk) {
                true => lines.extend(names_files.then(|| vec![Line::new(Look::BOLD, &format!("  {file}"))])),
                false => lines.push(vec![Line::new(Look::DIM, "    ⋮")]),
            }
        } else if let Some(path) = line.strip_prefix("--- ").or(line.strip_prefix("+++ ")) {
            let name = path.strip_prefix("a/").or(path.strip_prefix("b/")).unwrap_or(path);
            (file, is_first_hunk) = (if path == "/dev/null" { file } else { name }, true);
        } else if !line.starts_with("diff ") {
            lines.push(vec![gutter().with(Look::DIM, line).clipped(width)]);
        }
    }
    lines
}
