use agentd_protocol::{
    method::{ContextReport, Report},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, render::cache_hits, terminal};

/// In characters, for the whole window.
const WIDTH: u64 = 64;

/// One for each part, so that the picture needs no colour.
const SHADES: [char; 7] = ['█', '▓', '▒', '▚', '■', '▤', '░'];

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    let report = Connection::open(paths)?.call(&Report { conversation: arguments.name })?;
    if arguments.json {
        terminal::print_json(&report)
    } else {
        Ok(terminal::print(&terminal::harmless(&draw(&report)))?)
    }
}

pub fn draw(report: &ContextReport) -> String {
    let ContextReport { model, window, tokens, threshold, limit, .. } = report;
    let column = |tokens: u64| ((tokens * WIDTH + window / 2) / window).min(WIDTH) as usize;
    let (mut bar, mut legend, mut filled) = (Vec::new(), Vec::new(), 0);
    for (part, shade) in report.parts.iter().zip(SHADES).filter(|(part, _)| part.tokens > 0) {
        filled += part.tokens;
        bar.resize(column(filled), shade);
        legend.push(format!("  {shade} {:<14}{:>9}", part.name, part.tokens));
    }
    bar.resize(WIDTH as usize, '·');
    let mut marks = vec![' '; WIDTH as usize + 1];
    (marks[column(*threshold)], marks[column(*limit)]) = ('T', 'L');

    let mut lines = vec![format!("{model}: {tokens} of {window} tokens ({}%)", tokens * 100 / window), String::new()];
    lines.extend([bar, marks].map(|row| format!("  {}", String::from_iter(row).trim_end())));
    lines.extend(legend);
    lines.push(format!("  T {:<14}{threshold:>9}  a summary is written in the background", "threshold"));
    lines.push(format!("  L {:<14}{limit:>9}  old tool output gives way\n", "limit"));
    if let Some(last) = report.last_usage {
        lines.push(format!(
            "cache hits: {}% of the last request, {}% of those in the context",
            cache_hits(last),
            cache_hits(report.usage)
        ));
    }
    lines.push(format!("compactions:{}", if report.compactions.is_empty() { " none" } else { "" }));
    lines.extend(report.compactions.iter().map(|past| {
        let age = terminal::age(past.time);
        format!(
            "  entry {}, {age} ago, at {} tokens: the entries before {} ({})",
            past.seq, past.tokens_before, past.before, past.author
        )
    }));
    lines.join("\n") + "\n"
}
