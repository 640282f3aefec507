//! For scripts, logs and simple terminals: the answer on stdout, and everything else on stderr.

use std::{
    collections::HashMap,
    io::{self, ErrorKind, IsTerminal},
};

use agentd_protocol::{
    entry::{Body, Entry, Outcome, Reply, Status, ToolResult},
    method::{Delta, Receipt, Source},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    Renderer, Streamed, print_failure_event, produced, remark, result_remarks, result_text, unfinished_percentage,
};
use crate::terminal::{self, Style};

/// Of one command's output. The result then shows how it ended.
const MAX_LIVE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Plain {
    is_json: bool,
    /// On a terminal, text is shown as it comes. Elsewhere stdout gets only the answer, once.
    streams_text: bool,
    conversation: Option<String>,
    streamed: Streamed,
    /// How much of each running command's output has been shown.
    live_bytes: HashMap<String, usize>,
    open_line: Option<Channel>,
    /// It draws itself only on a terminal, and erases itself when dropped.
    bar: Option<ProgressBar>,
}

#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Answer,
    Progress,
}

impl Plain {
    pub fn new(is_json: bool, conversation: Option<String>) -> Self {
        Self { is_json, streams_text: io::stdout().is_terminal(), conversation, ..Self::default() }
    }
}

impl Renderer for Plain {
    fn accepted(&mut self, receipt: &Receipt) {
        if !self.is_json {
            self.line(Style::Dim, &format!("conversation {}", receipt.conversation));
        }
        self.conversation = Some(receipt.conversation.clone());
    }

    fn reconnecting(&mut self) {
        self.streamed.rewind();
        self.line(Style::Yellow, "the daemon went away; reconnecting");
    }

    fn delta(&mut self, delta: &Delta, raw: &str) -> io::Result<()> {
        match &delta.source {
            _ if self.is_json => return terminal::print(&format!("{raw}\n")),
            Source::Text if self.streams_text => return self.stream(&delta.text),
            Source::Reasoning if self.streams_text => self.progress(Style::Dim, &delta.text),
            Source::Text | Source::Reasoning => {}
            Source::Progress { label } => self.show_work(label, unfinished_percentage(delta)),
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

    fn entry(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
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

    /// A reader that has left does not change the turn's exit code.
    fn finish(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
        let Body::TurnFinished(outcome) = &entry.body else { return Ok(()) };
        self.end_line();
        produced(outcome).filter(|_| !self.is_json).for_each(|line| terminal::note(&line));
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
    fn fail(&mut self, error: &anyhow::Error) {
        self.end_line();
        if self.is_json {
            print_failure_event(self.conversation.as_deref(), error);
        }
    }
}

impl Plain {
    fn reply(&mut self, reply: &Reply) -> io::Result<()> {
        let text = reply.text();
        if self.streams_text && self.streamed.lacks(&text) {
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

    fn show_work(&mut self, label: &str, done: Option<usize>) {
        let Some(done) = done.filter(|done| *done > 0) else { return self.bar = None };
        if self.bar.is_none() {
            self.end_line();
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} {bar:20} {pos}%").unwrap_or(ProgressStyle::default_bar());
            ProgressBar::new(100).with_style(style.progress_chars("━─")).with_finish(ProgressFinish::AndClear)
        });
        bar.set_position(done as u64);
        bar.set_message(terminal::harmless(label));
    }

    fn stream(&mut self, text: &str) -> io::Result<()> {
        let new = self.streamed.advance(text).unwrap_or_else(|| {
            self.forget_streamed();
            self.streamed.advance(text).unwrap_or(text)
        });
        if new.is_empty() {
            return Ok(());
        }
        self.switch_to(Channel::Answer, new);
        terminal::print(&terminal::harmless(new))
    }

    fn forget_streamed(&mut self) {
        self.end_line();
        self.streamed = Streamed::default();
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
        self.bar = None;
        match self.open_line.take() {
            Some(Channel::Answer) => drop(terminal::print("\n")),
            Some(Channel::Progress) => terminal::progress(Style::Plain, "\n"),
            None => {}
        }
    }
}
