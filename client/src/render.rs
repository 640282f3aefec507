//! Showing a turn as it happens: the answer on stdout, everything else on stderr.

use std::{
    collections::HashMap,
    io::{self, ErrorKind, IsTerminal},
};

use agentd_protocol::{
    approval::Answer,
    entry::{Author, Body, Entry, Outcome, Reply, Status, ToolResult},
    method::{Delta, Receipt, Source},
    rpc,
};
use serde_json::json;

use crate::terminal::{self, Style};

/// Of one command's output. The result then shows how it ended.
const MAX_LIVE_BYTES: usize = 64 << 10;

const SHOWN_PATHS: usize = 5;

pub struct Renderer {
    is_json: bool,
    /// On a terminal, text is shown as it comes. Elsewhere stdout gets only the answer, once.
    streams_text: bool,
    conversation: Option<String>,
    /// The part of the current reply that is on the screen.
    streamed: String,
    /// How far the daemon's deltas have got in it, which starts over after a reconnect.
    position: usize,
    /// How much of each running command's output has been shown.
    live_bytes: HashMap<String, usize>,
    open_line: Option<Channel>,
}

#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Answer,
    Progress,
}

impl Renderer {
    pub fn new(is_json: bool, conversation: Option<String>) -> Self {
        let streams_text = io::stdout().is_terminal();
        Self {
            is_json,
            streams_text,
            conversation,
            streamed: String::new(),
            position: 0,
            live_bytes: HashMap::new(),
            open_line: None,
        }
    }

    pub fn accepted(&mut self, receipt: &Receipt) {
        if !self.is_json {
            self.line(Style::Dim, &format!("conversation {}", receipt.conversation));
        }
        self.conversation = Some(receipt.conversation.clone());
    }

    pub fn reconnecting(&mut self) {
        self.position = 0;
        self.line(Style::Yellow, "the daemon went away; reconnecting");
    }

    pub fn delta(&mut self, delta: &Delta, raw: &str) -> io::Result<()> {
        match &delta.source {
            _ if self.is_json => return terminal::print(&format!("{raw}\n")),
            Source::Text if self.streams_text => return self.stream(&delta.text),
            Source::Reasoning if self.streams_text => self.progress(Style::Dim, &delta.text),
            Source::Text | Source::Reasoning => {}
            Source::Output { call_id } => {
                let shown = self.live_bytes.entry(call_id.clone()).or_default();
                let room = MAX_LIVE_BYTES.saturating_sub(*shown);
                *shown += delta.text.len() + delta.skipped_bytes as usize;
                let is_over = *shown > MAX_LIVE_BYTES;
                if delta.skipped_bytes == 0 {
                    self.progress(Style::Dim, &delta.text[..delta.text.floor_char_boundary(room)]);
                }
                if is_over && room > 0 {
                    self.line(Style::Dim, "[the output goes on]");
                }
            }
        }
        Ok(())
    }

    pub fn entry(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
        match &entry.body {
            Body::Denied(_) if self.is_json => {
                remark(&entry.body).inspect(|remark| terminal::note(remark));
                return terminal::print(&format!("{raw}\n"));
            }
            _ if self.is_json => return terminal::print(&format!("{raw}\n")),
            Body::Reply(reply) => self.reply(reply)?,
            Body::ToolResult(result) => self.result(result),
            Body::TurnStarted(_) | Body::Instructions { .. } => {}
            Body::TurnFinished(outcome) if outcome.status == Status::Completed => {}
            body => {
                if let Body::Retry { .. } | Body::TurnRecovered = body {
                    self.forget_streamed();
                }
                remark(body).inspect(|remark| self.line(Style::Yellow, remark));
            }
        }
        Ok(())
    }

    /// Ends the turn that was being followed. A reader that has left does not change its exit code.
    pub fn finish(&mut self, outcome: &Outcome, raw: &str) -> io::Result<()> {
        self.end_line();
        let Outcome { status, text, error, .. } = outcome;
        let printed = if self.is_json {
            terminal::print(&format!("{raw}\n"))
        } else if self.streams_text || text.is_empty() {
            Ok(())
        } else {
            terminal::print(&format!("{text}{}", if text.ends_with('\n') { "" } else { "\n" }))
        };
        if *status != Status::Completed {
            terminal::error(error.as_deref().unwrap_or(&status.to_string()));
        }
        printed.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    }

    /// Keeps the promise that the last event is `turn_finished`, where the daemon could not.
    pub fn fail(&mut self, error: &anyhow::Error) {
        self.end_line();
        if self.is_json {
            print_failure_event(self.conversation.as_deref(), error);
        }
    }

    fn reply(&mut self, reply: &Reply) -> io::Result<()> {
        let text = reply.text();
        if self.streams_text && !self.streamed.starts_with(&text) {
            self.position = 0;
            self.stream(&text)?;
        } else if !self.streams_text && reply.calls().next().is_some() && !text.trim().is_empty() {
            self.line(Style::Plain, text.trim());
        }
        self.forget_streamed();
        reply.calls().for_each(|call| self.line(Style::Bold, &call.describe()));
        Ok(())
    }

    fn result(&mut self, result: &ToolResult) {
        match self.live_bytes.remove(&result.call_id) {
            None => self.progress(Style::Dim, &result_text(result)),
            Some(shown) if shown > MAX_LIVE_BYTES => {
                let output = &result.output;
                self.progress(Style::Dim, &output[output.ceil_char_boundary(output.len().saturating_sub(1000))..]);
            }
            Some(_) => {}
        }
        self.end_line();
        result_remarks(result).for_each(|remark| self.line(Style::Yellow, &remark));
    }

    /// Shows the part of `text`, which belongs at `position`, that is not on the screen yet.
    fn stream(&mut self, text: &str) -> io::Result<()> {
        let on_screen = self.streamed.get(self.position..).unwrap_or_default();
        let new = match text.strip_prefix(on_screen) {
            Some(new) => new,
            None if on_screen.starts_with(text) => "",
            None => {
                self.forget_streamed();
                text
            }
        };
        self.position += text.len();
        self.streamed.push_str(new);
        if new.is_empty() {
            return Ok(());
        }
        self.switch_to(Channel::Answer, new);
        terminal::print(&terminal::harmless(new))
    }

    fn forget_streamed(&mut self) {
        self.end_line();
        self.streamed.clear();
        self.position = 0;
    }

    fn line(&mut self, style: Style, text: &str) {
        self.end_line();
        terminal::progress(style, &format!("{text}\n"));
    }

    fn progress(&mut self, style: Style, text: &str) {
        if !text.is_empty() {
            self.switch_to(Channel::Progress, text);
            terminal::progress(style, text);
        }
    }

    fn switch_to(&mut self, channel: Channel, text: &str) {
        if self.open_line != Some(channel) {
            self.end_line();
        }
        self.open_line = (!text.ends_with('\n')).then_some(channel);
    }

    fn end_line(&mut self) {
        match self.open_line.take() {
            Some(Channel::Answer) => drop(terminal::print("\n")),
            Some(Channel::Progress) => terminal::progress(Style::Plain, "\n"),
            None => {}
        }
    }
}

pub fn print_failure_event(conversation: Option<&str>, error: &anyhow::Error) {
    let mut event = json!(Body::TurnFinished(Outcome::new(rpc::status_of(error.chain()), Some(format!("{error:#}")))));
    event["conversation"] = json!(conversation);
    let _ = terminal::print_json(&event);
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
        Body::FilesChanged { paths, count } => {
            let more = if *count > SHOWN_PATHS { format!(" and {} more", count - SHOWN_PATHS) } else { String::new() };
            format!("changed {}{more}: `agentctl diff` shows how", paths[..paths.len().min(SHOWN_PATHS)].join(", "))
        }
        Body::Undone { undone_turn, .. } => format!("the changes of turn {undone_turn} were undone"),
        Body::TurnStarted(_) | Body::Reply(_) | Body::ToolResult(_) | Body::Network { .. } | Body::Unknown => {
            return None;
        }
    })
}
