//! The text that is searched in an entry, and the excerpts that show what was found.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use agentd_protocol::{
    entry::{Body, Seq},
    method::Hit,
};
use anyhow::Result;

use super::{
    Id, Log, Store,
    index::Match,
    terms::{Term, Terms},
};
use crate::text;

/// Long output is ranked in chunks, so that one line in it can stand out. They overlap by a line or so.
const CHUNK_BYTES: usize = 2000;
const OVERLAP_BYTES: usize = 200;
const EXCERPT_BYTES: usize = 300;
const MAX_QUERY_TERMS: usize = 32;

/// The searches' own traces would outrank what they look for.
const UNINDEXED_TOOL: &str = "recall";

/// An entry's text in full, as `recall` shows it. Offsets count in this.
pub fn readable_text(log: &Log, seq: Seq) -> Result<String> {
    Ok(read(log, seq)?.0)
}

/// Also returns whether the text is original, and not a repeat of what other entries hold.
pub fn read(log: &Log, seq: Seq) -> Result<(String, bool)> {
    let whole = |part: String| log.output(seq)?.map_or(anyhow::Ok(part), |whole| Ok(String::from_utf8(whole.into())?));
    Ok(match log.entry(seq)?.body {
        Body::TurnStarted(spec) => (spec.text.unwrap_or_default(), true),
        Body::Reply(reply) => {
            let calls = reply.calls().filter(|call| call.name != UNINDEXED_TOOL).map(|call| call.describe());
            (
                Some(reply.text())
                    .filter(|text| !text.is_empty())
                    .into_iter()
                    .chain(calls)
                    .collect::<Vec<_>>()
                    .join("\n"),
                true,
            )
        }
        Body::ToolResult(result) => {
            let plan = result.plan.iter().flatten().map(ToString::to_string);
            let mut text = whole(result.output)?;
            result.diff.into_iter().chain(plan).chain(result.note).for_each(|part| text.extend(["\n", &part]));
            (text, result.name != UNINDEXED_TOOL)
        }
        Body::Instructions { text, outline, .. } => (whole(text)?, outline),
        Body::Pinned { text } | Body::Steered { text, .. } | Body::Attached { text, .. } => (text, true),
        Body::Compaction(compaction) => (compaction.summary, false),
        other => (serde_json::to_string(&other)?, false),
    })
}

pub fn chunks(text: &str) -> impl Iterator<Item = &str> {
    (0..text.len().div_ceil(CHUNK_BYTES)).map(|number| &text[chunk(text, number)])
}

/// A chunk starts after white space where there is some nearby, so that no word is split.
fn chunk(text: &str, number: usize) -> Range<usize> {
    let boundary = |position: usize| {
        let position = text.ceil_char_boundary(position);
        let nearby = text.as_bytes()[position..].iter().take(OVERLAP_BYTES / 2);
        position + nearby.into_iter().position(u8::is_ascii_whitespace).map_or(0, |space| space + 1)
    };
    let start = if number == 0 { 0 } else { boundary(number * CHUNK_BYTES) };
    start..boundary((number + 1) * CHUNK_BYTES + OVERLAP_BYTES)
}

pub fn query_terms(query: &str) -> Vec<Term> {
    let mut seen = HashSet::new();
    Terms::default()
        .of(query)
        .into_iter()
        .map(|(_, term)| term)
        .filter(|term| seen.insert(*term))
        .take(MAX_QUERY_TERMS)
        .collect()
}

/// The conversation with an entry: its own or, once that is removed, a fork that shares it.
pub fn holder(store: &Store, id: Id, seq: Seq) -> Option<Arc<Log>> {
    let mut candidates = vec![id];
    while let Some(id) = candidates.pop() {
        match store.named_header(id) {
            Ok(Some((_, header))) => return Log::with_header(store, header).ok(),
            _ => candidates.extend(store.tables.forks(id).filter_map(|(fork, shared)| (seq <= shared).then_some(fork))),
        }
    }
    None
}

pub fn to_hits(
    mut matches: Vec<Match>,
    query: &[Term],
    limit: usize,
    holder: impl Fn(&Match) -> Option<Arc<Log>>,
) -> Vec<Hit> {
    matches.sort_by(|a, b| a.rank.0.cmp(&b.rank.0).then(a.rank.1.total_cmp(&b.rank.1)));
    // What shares only a common word with the query would waste the model's window. Scores are negative.
    let weakest = matches.iter().map(|found| found.rank.1).fold(0.0, f64::min) / 20.0;
    let mut seen = HashSet::new();
    matches.retain(|found| (!found.rank.0 || found.rank.1 <= weakest) && seen.insert((found.conversation, found.seq)));
    let hit = |found: &Match| {
        let log = holder(found)?;
        let text = readable_text(&log, found.seq).ok()?;
        let range = excerpt(&text, chunk(&text, found.chunk), query)?;
        Some(Hit {
            conversation: log.name().to_owned(),
            seq: found.seq,
            offset: range.start,
            excerpt: text::one_line(&text[range], EXCERPT_BYTES),
        })
    };
    matches.iter().filter_map(hit).take(limit).collect()
}

/// The stretch of a chunk in which most of the query's terms come together, the rarer ones counting more.
fn excerpt(text: &str, chunk: Range<usize>, query: &[Term]) -> Option<Range<usize>> {
    let mut found = Terms::default().of(&text[chunk.clone()]);
    found.retain(|(_, term)| query.contains(term));
    let mut counts = HashMap::new();
    found.iter().for_each(|(_, term)| *counts.entry(*term).or_insert(0) += 1);
    let score = |first: &usize| {
        let near: HashSet<_> = found[*first..]
            .iter()
            .take_while(|(at, _)| *at < found[*first].0 + EXCERPT_BYTES / 2)
            .map(|(_, term)| term)
            .collect();
        near.into_iter().map(|term| 1000 + 1000 / counts[term]).sum::<usize>()
    };
    let position = chunk.start + found[(0..found.len()).rev().max_by_key(score)?].0;
    let earliest = text.floor_char_boundary(position.saturating_sub(EXCERPT_BYTES / 3));
    let start = text[earliest..position].rfind('\n').map_or(earliest, |line_end| earliest + line_end + 1);
    Some(start..text.floor_char_boundary(start + EXCERPT_BYTES))
}
