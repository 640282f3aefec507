//! Tells a model's reply to the caller as it comes: one block at a time, and only what no repair can change.

use std::collections::HashSet;

use agentd_protocol::{
    entry::{Content, Reply},
    method::Source,
};
use serde::de::IgnoredAny;

use super::{
    dialect::{Block, Writer},
    memo, new_id,
};
use crate::provider::{Message, Observer, Prompt};

pub struct Narrator<'a> {
    writer: &'a mut dyn Writer,
    /// With what has been sent of it.
    open: Option<(Block, String)>,
    /// All that the model has written of the open call's arguments.
    arguments: String,
    /// The ids of the reply's calls so far.
    calls: Vec<String>,
    used_ids: HashSet<&'a str>,
    text: String,
    ticket: Option<String>,
    /// The open call may yet be repaired, so all that follows it waits for the whole reply.
    is_stalled: bool,
    /// A piece of a call could not be told, so no further call starts before the whole reply is there.
    has_missed: bool,
}

impl<'a> Narrator<'a> {
    pub fn new(writer: &'a mut dyn Writer, prompt: &'a Prompt) -> Self {
        let used_ids = prompt.items.iter().filter_map(|item| match &item.message {
            Message::Result { call_id, .. } => Some(call_id.as_str()),
            _ => None,
        });
        Self {
            writer,
            open: None,
            arguments: String::new(),
            calls: Vec::new(),
            used_ids: used_ids.collect(),
            text: String::new(),
            ticket: None,
            is_stalled: false,
            has_missed: false,
        }
    }

    pub fn has_told(&self) -> bool {
        self.ticket.is_some() || !self.text.is_empty() || !self.calls.is_empty()
    }

    /// Leaves the open block empty, since the request is sent again.
    pub fn take_back(&mut self) {
        self.open.take().inspect(|(block, _)| self.writer.close(block, ""));
        self.text.clear();
    }

    /// Tells the rest, and gives the reply's calls the ids that were told, or none. Returns its reasoning's ticket.
    pub fn finish(mut self, reply: &mut Reply) -> Option<String> {
        let is_cut = reply.cut.is_some();
        let open_call = reply.calls().nth(self.calls.len().wrapping_sub(1));
        if let Some((block, sent)) = self.open.take_if(|(block, _)| matches!(block, Block::Call { .. }))
            && let Some(arguments) = open_call.map(|call| or_empty(&call.arguments))
        {
            self.writer.append(&block, arguments.strip_prefix(&sent).unwrap_or_default());
            if !is_cut || is_json(arguments) {
                self.writer.close(&block, arguments);
            }
        }

        let mut told_bytes = if reply.text().starts_with(&self.text) { self.text.len() } else { usize::MAX };
        let (has_reasoned, mut index) = (self.ticket.is_some(), 0);
        for part in &mut reply.parts {
            match &mut part.content {
                Content::Reasoning { text } if !has_reasoned => self.delta(Source::Reasoning, text),
                Content::Text { text } => {
                    self.delta(Source::Text, text.get(told_bytes..).unwrap_or_default());
                    told_bytes = told_bytes.saturating_sub(text.len());
                }
                Content::Call(call) => {
                    if index == self.calls.len() && (!is_cut || is_json(&call.arguments)) {
                        self.close();
                        let block = self.name_call(&call.id, &call.name);
                        self.writer.whole_call(&block, or_empty(&call.arguments));
                    }
                    call.id = self.calls.get(index).cloned().unwrap_or_default();
                    index += 1;
                }
                _ => {}
            }
        }
        self.close();
        self.ticket
    }

    fn name_call(&mut self, id: &str, name: &str) -> Block {
        let is_taken = id.is_empty() || self.used_ids.contains(id) || self.calls.iter().any(|told| told == id);
        let id = if is_taken { new_id("call") } else { id.to_owned() };
        self.calls.push(id.clone());
        Block::Call { id, name: name.to_owned() }
    }

    /// Says whether another block may follow.
    fn close(&mut self) -> bool {
        let Some((block, mut sent)) = self.open.take_if(|_| !self.is_stalled) else { return self.open.is_none() };
        if let Block::Call { .. } = block {
            if !is_json(&self.arguments) {
                (self.open, self.is_stalled) = (Some((block, sent)), true);
                return false;
            }
            self.writer.append(&block, &self.arguments[sent.len()..]);
            sent = std::mem::take(&mut self.arguments);
        }
        self.writer.close(&block, &sent);
        true
    }

    fn start(&mut self, block: Block) {
        self.is_stalled = false;
        self.writer.open(&block);
        self.open = Some((block, String::new()));
    }
}

impl Observer for Narrator<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        let is_text = source == Source::Text;
        let goes_on = matches!(
            (&self.open, is_text),
            (Some((Block::Text, _)), true) | (Some((Block::Reasoning { .. }, _)), false)
        );
        if text.is_empty() || !(goes_on || self.close()) {
            return;
        }
        if !goes_on {
            let reasoning = || Block::Reasoning { ticket: self.ticket.get_or_insert_with(memo::new_ticket).clone() };
            let block = (!is_text).then(reasoning).unwrap_or(Block::Text);
            self.start(block);
        }
        if let Some((block, sent)) = &mut self.open {
            self.writer.append(block, text);
            sent.push_str(text);
        }
        if is_text {
            self.text.push_str(text);
        }
    }

    fn call(&mut self, index: usize, id: &str, name: &str, arguments: &str) {
        if index == self.calls.len() && !name.is_empty() && !self.has_missed && self.close() {
            let block = self.name_call(id, name);
            self.start(block);
        } else if index >= self.calls.len() {
            self.has_missed = true;
        }
        if let Some((block @ Block::Call { .. }, sent)) = &mut self.open
            && index + 1 == self.calls.len()
        {
            self.arguments.push_str(if self.arguments.is_empty() { arguments.trim_start() } else { arguments });
            let piece = settled(&self.arguments[sent.len()..]);
            self.writer.append(block, piece);
            sent.push_str(piece);
        }
    }
}

/// The start of some JSON up to the first thing that mending might change, whatever follows.
fn settled(json: &str) -> &str {
    let is_doubtful = |(at, c): &(usize, char)| match c {
        '\\' => json[at + 1..].starts_with('\''),
        ',' => json[at + 1..].trim_start().starts_with(['}', ']']),
        _ => *c < ' ',
    };
    let end = json.char_indices().find(is_doubtful).map_or(json.len(), |(at, _)| at);
    json[..end].trim_end_matches(['\\', ',', ' '])
}

fn or_empty(arguments: &str) -> &str {
    Some(arguments.trim_start()).filter(|arguments| !arguments.is_empty()).unwrap_or("{}")
}

fn is_json(arguments: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(arguments).is_ok()
}
