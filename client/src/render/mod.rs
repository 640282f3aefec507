//! Showing a turn as it happens, and the words for its entries.

mod json;
mod plain;

use std::{io, time::Duration};

use agentd_protocol::{
    approval::Answer,
    entry::{Author, Body, Entry, Outcome, Status, ToolResult, Usage},
    method::{Changes, Delta, Receipt},
    text::human_size,
};

use self::{json::Json, plain::Plain};
use crate::{terminal, view::TurnView};

pub const RECONNECTING: &str = "the daemon went away; reconnecting";

const SHOWN_PATHS: usize = 5;

/// The `raw` of each event is its JSON.
pub trait Renderer {
    fn accepted(&mut self, receipt: &Receipt);
    fn reconnecting(&mut self);
    fn delta(&mut self, delta: &Delta, raw: &str) -> io::Result<()>;
    fn entry(&mut self, entry: &Entry, raw: &str) -> io::Result<()>;
    /// Takes the `turn_finished` of the turn that was being followed.
    fn finish(&mut self, entry: &Entry, raw: &str) -> io::Result<()>;
    fn fail(&mut self, error: &anyhow::Error);

    /// Called before each wait for an event. Returns how soon it wants to be called again.
    fn refresh(&mut self, _: Moment) -> io::Result<Option<Duration>> {
        Ok(None)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Quiet,
    /// More events have arrived already.
    Busy,
    /// A question has the terminal.
    Asking,
}

/// Whether the user has just typed the turn's message, or has yet to see it.
#[derive(Clone, Copy, PartialEq)]
pub enum Message {
    Known,
    Shown,
}

pub fn for_output(is_json: bool, conversation: Option<String>, message: Message) -> Box<dyn Renderer> {
    match () {
        () if is_json => Box::new(Json::new(conversation)),
        () if let Some(view) = TurnView::open(message) => Box::new(view),
        () => Box::new(Plain::new()),
    }
}

/// The part of the current reply that has been shown.
#[derive(Default)]
pub struct Streamed {
    text: String,
    /// How far the daemon's deltas have got in it.
    position: usize,
}

impl Streamed {
    /// The part of a delta that is new, or `None` if it contradicts what has been shown.
    pub fn advance<'a>(&mut self, delta: &'a str) -> Option<&'a str> {
        let shown = self.text.get(self.position..).unwrap_or_default();
        let new = delta.strip_prefix(shown).or(shown.starts_with(delta).then_some(""))?;
        self.position += delta.len();
        self.text.push_str(new);
        Some(new)
    }

    /// For deltas that start over, as they do after a reconnect.
    pub fn rewind(&mut self) {
        self.position = 0;
    }

    /// Whether any of the finished reply is missing. If so, it is to be passed to `advance` whole.
    pub fn lacks(&mut self, reply: &str) -> bool {
        self.rewind();
        !self.text.contains(reply.trim())
    }
}

/// How far the work of a progress delta has got, unless it has ended.
pub fn unfinished_percentage(delta: &Delta) -> Option<usize> {
    delta.text.lines().next_back()?.parse().ok().filter(|done| *done < 100)
}

/// In percent of the input.
pub fn cache_hits(usage: Usage) -> u64 {
    usage.cached_tokens.saturating_mul(100) / usage.input_tokens.max(1)
}

/// Names the first of `count` files.
pub fn changed(paths: &[String], count: usize) -> String {
    let more = if count > SHOWN_PATHS { format!(" and {} more", count - SHOWN_PATHS) } else { String::new() };
    format!("changed {}{more}", paths[..paths.len().min(SHOWN_PATHS)].join(", "))
}

/// A line for each file, with what became of it.
pub fn statuses(changes: &Changes) -> String {
    changes.files.iter().map(|file| format!("{} {}\n", file.status, file.path)).collect()
}

/// Adds to a text of which only the end is kept.
pub fn push_to_tail(tail: &mut String, text: &str, max_bytes: usize) {
    tail.push_str(text);
    tail.drain(..tail.floor_char_boundary(tail.len().saturating_sub(max_bytes)));
}

/// A line for each file that a turn has left for the user.
pub fn produced(outcome: &Outcome) -> impl Iterator<Item = String> {
    outcome.files.iter().map(|file| format!("saved {} ({})", file.path.display(), human_size(file.bytes)))
}

/// Says why a turn did not complete. A reader that has left does not change its exit code.
fn conclude(outcome: &Outcome, printed: io::Result<()>) -> io::Result<()> {
    if outcome.status != Status::Completed {
        terminal::error(outcome.error.as_deref().unwrap_or(&outcome.status.to_string()));
    }
    printed.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// For a person, who is better served by an edit's diff and the plan itself than by what the model is told.
pub fn result_text(result: &ToolResult) -> String {
    let plan = result.plan.as_ref().map(|steps| steps.iter().map(|step| format!("{step}\n")).collect());
    result.diff.clone().or(plan).unwrap_or_else(|| result.output.clone())
}

/// How a command ended, unless that was plain success.
pub fn result_remarks(result: &ToolResult) -> impl Iterator<Item = String> {
    let exit = result.exit_code.filter(|code| *code != 0).map(|code| format!("exit code {code}"));
    exit.into_iter().chain(result.note.clone()).map(|remark| format!("[{remark}]"))
}

/// One line for an entry that is neither the user's, the model's nor a tool's.
pub fn remark(body: &Body) -> Option<String> {
    Some(match body {
        Body::TurnQueued(_) => "queued behind a running turn".into(),
        Body::TurnSuspended => "the daemon is restarting".into(),
        Body::TurnRecovered => "the turn goes on from its last step".into(),
        Body::TurnFinished(Outcome { status, error: Some(error), .. }) => format!("{status}: {error}"),
        Body::TurnFinished(outcome) => outcome.status.to_string(),
        Body::Instructions { section, .. } => format!("the {section} instructions were set"),
        Body::Retry { reason, delay_ms: 0 } => format!("{reason}; trying again"),
        Body::Retry { reason, delay_ms } => format!("{reason}; trying again in {:.1} s", *delay_ms as f64 / 1000.0),
        Body::Notice { text } => text.clone(),
        Body::Compaction(compaction) => {
            let form = match compaction.author {
                Author::Model => "summary",
                Author::Digest => "digest",
                Author::Provider => "compaction by the provider",
            };
            format!("compacted: a {form} now stands for the entries before {}", compaction.before)
        }
        Body::Stubs { before } => format!("to make room, the output before entry {before} is left out of the context"),
        Body::StateDropped => "the provider's own state on earlier entries is no longer sent".into(),
        Body::Pinned { text } => format!("pinned: {text}"),
        Body::Unpinned { pin } => format!("removed pin {pin}"),
        Body::ApprovalRequested { subject } => format!("approval is needed to {subject}"),
        Body::ApprovalAnswered { answer: Answer::No, .. } => return None,
        Body::ApprovalAnswered { .. } => "allowed".into(),
        Body::Denied(denial) => format!("denied: {}; {} allows it", denial.subject, denial.allow_with),
        Body::FilesChanged { paths, count } => format!("{}: `agentctl diff` shows how", changed(paths, *count)),
        Body::Undone { undone_turn, .. } => format!("the changes of turn {undone_turn} were undone"),
        Body::Steered { text, .. } => format!("the model was told: {text}"),
        Body::Correction { text } => format!("the model is asked again: {text}"),
        Body::ImagesDropped => "the provider refused an image, so images are no longer sent".into(),
        Body::Parked { reason } => format!("waiting: {reason}"),
        _ => return None,
    })
}
