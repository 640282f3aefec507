//! `--json`: the daemon's events as they came, one a line.

use std::{io, mem, time::Duration};

use agentd_protocol::{
    entry::{Body, Entry, Outcome},
    method::{Delta, Receipt},
    rpc,
};
use serde_json::json;

use super::{Moment, Renderer, conclude, remark};
use crate::terminal;

/// Events that arrive together are written together, up to this much.
const MAX_UNWRITTEN_BYTES: usize = 64 << 10;

pub struct Json {
    conversation: Option<String>,
    unwritten: String,
}

impl Json {
    pub fn new(conversation: Option<String>) -> Self {
        Self { conversation, unwritten: String::new() }
    }

    fn push(&mut self, raw: &str) -> io::Result<()> {
        self.unwritten.extend([raw, "\n"]);
        if self.unwritten.len() > MAX_UNWRITTEN_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        terminal::print_json_lines(&mem::take(&mut self.unwritten))
    }
}

impl Renderer for Json {
    fn accepted(&mut self, receipt: &Receipt) {
        self.conversation = Some(receipt.conversation.clone());
    }

    fn reconnecting(&mut self) {
        let _ = self.flush();
        terminal::note(super::RECONNECTING);
    }

    fn delta(&mut self, _: &Delta, raw: &str) -> io::Result<()> {
        self.push(raw)
    }

    fn entry(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
        if let Body::Denied(_) = entry.body {
            remark(&entry.body).inspect(|remark| terminal::note(remark));
        }
        self.push(raw)
    }

    fn finish(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
        let Body::TurnFinished(outcome) = &entry.body else { return Ok(()) };
        conclude(outcome, self.push(raw).and_then(|()| self.flush()))
    }

    /// Keeps the promise that the last event is `turn_finished`, where the daemon could not.
    fn fail(&mut self, error: &anyhow::Error) {
        let outcome = Outcome::new(rpc::status_of(error.chain()), Some(format!("{error:#}")));
        let mut event = json!(Body::TurnFinished(outcome));
        event["conversation"] = json!(self.conversation);
        let _ = self.push(&event.to_string()).and_then(|()| self.flush());
    }

    fn refresh(&mut self, moment: Moment) -> io::Result<Option<Duration>> {
        if moment != Moment::Busy {
            self.flush()?;
        }
        Ok(None)
    }
}
