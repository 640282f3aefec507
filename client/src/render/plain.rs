//! For scripts, logs and simple terminals: the answer on stdout, and everything else on stderr.

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
};

use agentd_protocol::{
    entry::{Body, Entry, Outcome, Reply, Status, ToolResult},
    method::{Delta, Receipt, Source},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    RECONNECTING, Renderer, Streamed, conclude, produced, remark, result_remarks, result_text, unfinished_percentage,
};
use crate::terminal::{self, Style};

/// Of one command's output. The result then shows how it ended.
const MAX_LIVE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Plain {
    /// On a terminal, text is shown as it comes. Elsewhere stdout gets only the answer, once.
    streams_text: bool,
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
    pub fn new() -> Self {
        Self { streams_text: io::stdout().is_terminal(), ..Self::default() }
    }
}

impl Renderer for Plain {
    fn accepted(&mut self, receipt: &Receipt) {
        self.line(Style::Dim, &format!("conversation {}", receipt.conversation));
    }

    fn reconnecting(&mut self) {
        self.streamed.rewind();
        self.line(Style::Yellow, RECONNECTING);
    }

    fn delta(&mut self, delta: &Delta, _: &str) -> io::Result<()> {
        match &delta.source {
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

    fn entry(&mut self, entry: &Entry, _: &str) -> io::Result<()> {
        match &entry.body {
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

    fn finish(&mut self, entry: &Entry, _: &str) -> io::Result<()> {
        let Body::TurnFinished(outcome @ Outcome { text, .. }) = &entry.body else { return Ok(()) };
        self.end_line();
        produced(outcome).for_each(|line| terminal::note(&line));
        let printed = match self.streams_text || text.is_empty() {
            true => Ok(()),
            false => terminal::print(&format!("{text}{}", if text.ends_with('\n') { "" } else { "\n" })),
        };
        conclude(outcome, printed)
    }

    fn fail(&mut self, _: &anyhow::Error) {
        self.end_line();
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
