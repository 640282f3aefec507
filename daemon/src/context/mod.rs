//! From the log to the prompt.
//!
//! A [`Context`] changes only by reading the log's entries in order, so it is the same whether it
//! has been followed live or is read again after a restart.

mod compactor;
mod instructions;
mod plan;
mod record;
mod summary;
mod tokens;
mod windows;

use std::{collections::BTreeMap, sync::Arc};

use agentd_protocol::entry::{Body, Call, Compaction, Cut, Entry, Reply, Section, Seq, Status, ToolResult, TurnNumber};
use anyhow::Result;

pub use self::{compactor::Compactor, instructions::update_instructions, windows::Windows};
use crate::{
    provider::{Item, Message, Prompt},
    store::Log,
    tools,
};

pub const OUTCOME_UNKNOWN: &str = "interrupted, outcome unknown: check before running it again";

pub struct Context {
    log: Arc<Log>,
    /// The last entry read.
    seq: Seq,
    /// The last turn to start, and how it ended.
    turn: TurnNumber,
    ended: Option<(Seq, Status)>,
    /// The instructions in force. Those that changed since `instructions` was made are notes among the items.
    sections: BTreeMap<Section, (Seq, String)>,
    instructions: Arc<Item>,
    record: Option<record::Record>,
    items: Vec<Arc<Item>>,
    /// The last reply's calls that have no result yet. A stand-in holds each one's place.
    open_calls: Vec<Call>,
    reported: Option<Reported>,
}

/// The provider's own count of the first `items` of the prompt, with its instructions and tools.
#[derive(Clone)]
struct Reported {
    items: usize,
    tokens: u64,
    issuer: String,
}

impl Context {
    /// Reads the last compaction, what it kept and what came after, and nothing older.
    pub fn load(log: Arc<Log>) -> Result<Self> {
        let last = log.last_seq();
        let mut entries = Vec::new();
        let mut compaction: Option<Compaction> = None;
        for seq in (1..=last).rev() {
            if compaction.as_ref().is_some_and(|compaction| seq < compaction.before) {
                break;
            }
            let entry = log.entry(seq)?;
            if let (Body::Compaction(found), None) = (&entry.body, &compaction) {
                compaction = Some(found.clone());
            }
            entries.push(entry);
        }
        if let Some(Compaction { before, kept, .. }) = compaction {
            for kept in kept.iter().rev().filter(|kept| kept.seq < before) {
                entries.push(log.entry(kept.seq)?);
            }
        }

        let sections = BTreeMap::new();
        let mut context = Self {
            log,
            seq: last,
            turn: 0,
            ended: None,
            instructions: instructions::render(&sections),
            sections,
            record: None,
            items: Vec::new(),
            open_calls: Vec::new(),
            reported: None,
        };
        entries.into_iter().rev().for_each(|entry| context.apply(entry));
        Ok(context)
    }

    /// Reads the entries that were appended since the last call.
    pub fn catch_up(&mut self) -> Result<()> {
        for seq in self.seq + 1..=self.log.last_seq() {
            self.apply(self.log.entry(seq)?);
            self.seq = seq;
        }
        Ok(())
    }

    /// Appends an entry to the log, under the current turn, and reads it.
    pub fn append(&mut self, body: Body) -> Result<Seq> {
        self.catch_up()?;
        let seq = self.log.append(self.turn, body)?;
        self.catch_up()?;
        Ok(seq)
    }

    pub fn prompt(&self) -> Prompt {
        Prompt {
            instructions: self.instructions.clone(),
            tools: &tools::DEFINITIONS,
            items: self.record.iter().map(|record| &record.item).chain(&self.items).cloned().collect(),
            cache_key: self.log.id().to_string(),
            compact_at: None,
        }
    }

    /// The reply with which the context ends, if that one called no tool.
    pub fn answer(&self) -> Option<&Reply> {
        match &self.items.last()?.message {
            Message::Reply(reply) => Some(reply),
            _ => None,
        }
    }

    pub fn open_calls(&self) -> &[Call] {
        &self.open_calls
    }

    pub fn has_call(&self, id: &str) -> bool {
        self.items.iter().any(|item| matches!(&item.message, Message::Result { call_id, .. } if call_id == id))
    }

    fn apply(&mut self, Entry { seq, turn, body, .. }: Entry) {
        match body {
            Body::TurnStarted(spec) => {
                self.turn = turn;
                self.open_calls.clear();
                self.start_turn(seq, spec.text);
            }
            Body::TurnFinished(outcome) if turn == self.turn => self.ended = Some((seq, outcome.status)),
            Body::TurnRecovered => self.drop_unfinished_answer(),
            Body::Instructions { section, text } => self.set_section(seq, section, text),
            Body::Reply(reply) => {
                self.turn = turn;
                self.add_reply(seq, reply);
            }
            Body::ToolResult(result) => self.add_result(seq, &result),
            Body::Compaction(compaction) => {
                self.turn = turn;
                self.compact(seq, compaction);
            }
            Body::Stubs { before } => self.rewrite(|item| plan::stub(item).filter(|_| item.seq < before)),
            Body::StateDropped => self.rewrite(|item| match &item.message {
                Message::Reply(reply) => Some(Message::Reply(Reply { issuer: String::new(), ..reply.clone() })),
                _ => None,
            }),
            Body::TurnQueued(_)
            | Body::TurnSuspended
            | Body::TurnFinished(_)
            | Body::Retry { .. }
            | Body::Notice { .. }
            | Body::Unknown => {}
        }
    }

    fn start_turn(&mut self, seq: Seq, text: Option<String>) {
        let ended = self.ended.take().map(|(_, status)| status);
        let Some(text) = text else {
            self.drop_unfinished_answer();
            if self.answer().is_some_and(|answer| answer.cut.is_some()) {
                self.add_note(seq, "Your reply hit the output limit. Go on from where it stopped.");
            }
            return;
        };
        match ended {
            Some(Status::Cancelled) => {
                self.add_note(seq - 1, "The user cancelled the request above. Take it up again only if they ask.")
            }
            Some(Status::ContentFilter) => self.withhold_unanswered(),
            _ => {}
        }
        self.items.push(Item::new(seq, Message::User(text)));
    }

    /// A turn that goes on writes its answer again from the start.
    fn drop_unfinished_answer(&mut self) {
        if self.answer().is_some_and(|answer| answer.cut == Some(Cut::Interrupted)) {
            self.items.pop();
        }
    }

    /// What a filter refused would make it refuse every later request too.
    fn withhold_unanswered(&mut self) {
        let answered =
            self.items.iter().rev().find(|item| matches!(item.message, Message::Reply(_))).map_or(0, |reply| reply.seq);
        let text = "[withheld: the provider's content filter refused it]".to_owned();
        self.rewrite(|item| match &item.message {
            _ if item.seq <= answered => None,
            Message::User(_) => Some(Message::Note(text.clone())),
            Message::Result { call_id, .. } => Some(Message::Result { call_id: call_id.clone(), text: text.clone() }),
            _ => None,
        });
    }

    fn set_section(&mut self, seq: Seq, section: Section, text: String) {
        let note = Item::new(seq, Message::Note(instructions::render_change(section, &text)));
        self.sections.insert(section, (seq, text));
        if self.record.is_none() && !self.items.iter().any(|item| matches!(item.message, Message::Reply(_))) {
            self.instructions = instructions::render(&self.sections);
            return;
        }
        // Appended, so that the provider's cache still holds, but ahead of the user's last word.
        let is_users_turn = self.items.last().is_some_and(|last| matches!(last.message, Message::User(_)));
        self.items.insert(self.items.len() - usize::from(is_users_turn), note);
    }

    fn add_note(&mut self, seq: Seq, text: &str) {
        self.items.push(Item::new(seq, Message::Note(format!("[From agentd, not the user] {text}"))));
    }

    fn add_reply(&mut self, seq: Seq, reply: Reply) {
        if let Some(usage) = reply.usage {
            let items = usize::from(self.record.is_some()) + self.items.len() + 1;
            let tokens = usage.input_tokens.saturating_add(usage.output_tokens);
            self.reported = Some(Reported { items, tokens, issuer: reply.issuer.clone() });
        }
        self.open_calls = reply.calls().cloned().collect();
        self.items.push(Item::new(seq, Message::Reply(reply)));
        let stand_in = |call: &Call| {
            Item::new(seq, Message::Result { call_id: call.id.clone(), text: format!("[{OUTCOME_UNKNOWN}]") })
        };
        self.items.extend(self.open_calls.iter().map(stand_in));
    }

    fn add_result(&mut self, seq: Seq, result: &ToolResult) {
        self.open_calls.retain(|call| call.id != result.call_id);
        let is_its_place = |item: &&mut Arc<Item>| matches!(&item.message, Message::Result { call_id, .. } if *call_id == result.call_id);
        if let Some(place) = self.items.iter_mut().rev().find(is_its_place) {
            *place = Item::new(seq, Message::Result { call_id: result.call_id.clone(), text: render_result(result) });
        }
    }

    fn compact(&mut self, seq: Seq, compaction: Compaction) {
        let starts_tail = |item: &Arc<Item>| plan::starts_step(item) && item.seq >= compaction.before;
        let cut = self.items.iter().position(starts_tail).unwrap_or(self.items.len());
        let replaced: Vec<_> = self.items.drain(..cut).collect();
        self.ended.take_if(|(seq, _)| *seq < compaction.before);
        self.record = Some(record::Record::new(seq, compaction, self.record.take(), &replaced));
        self.instructions = instructions::render(&self.sections);
        self.reported = None;
    }

    fn rewrite(&mut self, replacement: impl Fn(&Item) -> Option<Message>) {
        for item in &mut self.items {
            if let Some(message) = replacement(item) {
                *item = Item::new(item.seq, message);
            }
        }
        self.reported = None;
    }
}

fn render_result(result: &ToolResult) -> String {
    let exit = result.exit_code.map(|code| format!("exit code {code}"));
    let mut text = result.output.clone();
    for remark in exit.iter().chain(&result.note) {
        let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text += &format!("{separator}[{remark}]");
    }
    text
}
