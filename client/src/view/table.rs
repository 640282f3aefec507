//! A Markdown table, fitted to the terminal.

use std::mem;

use pulldown_cmark::{Alignment, Event, Parser, Tag, TagEnd};

use super::{
    Line, Look,
    markdown::{Inline, OPTIONS},
};

const GAP: usize = 2;
const MIN_COLUMN: usize = 4;

/// `None` if it is no table, or has too many columns to fit.
pub fn lay_out(markdown: &str, width: usize) -> Option<Vec<Line>> {
    let mut events = Parser::new_ext(markdown, OPTIONS);
    let Event::Start(Tag::Table(alignments)) = events.next()? else { return None };
    // The parser drops the cells that the heading lacks, as when code in a cell holds a `|`.
    let cells = |line: &str| line.trim().trim_matches('|').replace("\\|", "").split('|').count();
    if markdown.lines().any(|line| cells(line) > alignments.len()) {
        return None;
    }
    let (mut records, mut cells, mut inline) = (Vec::new(), Vec::new(), Inline::default());
    for event in events {
        match event {
            Event::End(TagEnd::TableCell) => cells.push(mem::take(&mut inline.line)),
            Event::End(TagEnd::TableHead | TagEnd::TableRow) => records.push(mem::take(&mut cells)),
            _ => {}
        }
        inline.take(event);
    }

    // A line that is no row, such as a lone `|`, ends the table, and those after it would be lost.
    if records.len() + 1 != markdown.lines().count() {
        return None;
    }

    let widest = |column: usize| records.iter().map(|cells| cells[column].width()).max().unwrap_or(0);
    let wanted: Vec<_> = (0..alignments.len()).map(widest).collect();
    let fits = |limit: &usize| wanted.iter().map(|wanted| wanted.min(limit) + GAP).sum::<usize>() <= width + GAP;
    let limit = (MIN_COLUMN..=width).take_while(fits).last()?;
    let widths: Vec<_> = wanted.iter().map(|wanted| limit.min(*wanted)).collect();

    let mut rows = Vec::new();
    for (number, cells) in records.iter().enumerate() {
        let cells: Vec<_> = cells.iter().zip(&widths).map(|(cell, width)| cell.rows(*width)).collect();
        for row in 0..cells.iter().map(Vec::len).max()? {
            let mut line = Line::default();
            for ((cell, width), alignment) in cells.iter().zip(&widths).zip(&alignments) {
                let text = cell.get(row).map(Line::trimmed).unwrap_or_default();
                let indent = if *alignment == Alignment::Right { width.saturating_sub(text.width()) } else { 0 };
                line = line.then(&Line::default().padded_to(indent).then(&text).padded_to(width + GAP));
            }
            rows.push(line.trimmed());
        }
        if number == 0 {
            let rules: Vec<_> = widths.iter().map(|width| "─".repeat(*width)).collect();
            rows.push(Line::new(Look::DIM, &rules.join(&" ".repeat(GAP))));
        }
    }
    Some(rows)
}
