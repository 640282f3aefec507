//! From the log to the prompt.
//!
//! A [`Context`] changes only by reading the log's entries in order, so it is the same whether it
//! has been followed live or is read again after a restart.

mod compactor;
mod instructions;
mod plan;
mod record;
mod report;
mod summary;
mod tokens;
mod windows;

use std::{collections::BTreeMap, sync::Arc};

use agentd_protocol::entry::{
    Body, Call, Compaction, Cut, Entry, Reply, Section, Seq, Status, ToolResult, TurnNumber, Usage,
};
use agentd_protocol::method::Pin;
use anyhow::Result;

pub use self::{
    compactor::{Compactor, Settings},
    instructions::update_instructions,
    report::Inspector,
    windows::Windows,
};
use crate::{
    provider::{Item, Message, Prompt},
    store::Log,
    tools,
};

pub const OUTCOME_UNKNOWN: &str = "interrupted, outcome unknown: check before running it again";

/// Notes travel in the user's role, so they say who wrote them.
const NOTE_START: &str = "[From agentd, not the user]";

/// A log this short is read before another thread would wake.
const INLINE_ENTRIES: Seq = 8;

pub struct Context {
    log: Arc<Log>,
    /// The last entry read.
    seq: Seq,
    /// The last turn to start, and how it ended.
    turn: TurnNumber,
    ended: Option<(Seq, Status)>,
    /// The instructions in force. Those that changed since `instructions` was made are notes among the items.
    sections: BTreeMap<Section, (Seq, String)>,
    pins: Vec<Pin>,
    instructions: Arc<Item>,
    /// The model's plan, a step a line, and the entry that set it.
    plan: Option<(Seq, String)>,
    /// The files that turns have changed since the last compaction.
    files: Vec<String>,
    record: Option<record::Record>,
    items: Vec<Arc<Item>>,
    /// The last reply's calls that have no result yet. A stand-in holds each one's place.
    open_calls: Vec<Call>,
    /// The current turn's reply without a call.
    answer: Option<Arc<Item>>,
    reported: Option<Reported>,
}

/// The provider's own count of the first `items` of the prompt, with its instructions and tools, and
/// of the reply that follows them.
#[derive(Clone)]
struct Reported {
    items: usize,
    usage: Usage,
    issuer: String,
}

impl Context {
    pub async fn open(log: Arc<Log>) -> Result<Self> {
        if log.last_seq() <= INLINE_ENTRIES {
            Self::load(log)
        } else {
            tokio::task::spawn_blocking(move || Self::load(log)).await?
        }
    }

    /// Reads the last compaction, what it kept and what came after, and nothing older.
    fn load(log: Arc<Log>) -> Result<Self> {
        let last = log.last_seq();
        let mut entries = Vec::new();
        let mut compaction: Option<Compaction> = None;
        let mut is_state_dropped = false;
        for seq in (1..=last).rev() {
            if compaction.as_ref().is_some_and(|compaction| seq < compaction.before) {
                break;
            }
            let entry = log.entry(seq)?;
            match &entry.body {
                // Nobody can read that one any more, so what it replaced comes back.
                Body::Compaction(found) if found.native.is_some() && is_state_dropped => continue,
                Body::Compaction(found) if compaction.is_none() => compaction = Some(found.clone()),
                Body::StateDropped => is_state_dropped = true,
                _ => {}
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
            instructions: instructions::render(&sections, &[]),
            pins: Vec::new(),
            plan: None,
            files: Vec::new(),
            answer: None,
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
            let entry = self.log.entry(seq)?;
            if entry.body == Body::StateDropped && self.native_issuer().is_some() {
                *self = Self::load(self.log.clone())?;
                break;
            }
            self.apply(entry);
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
            items: self.record.iter().flat_map(|record| &record.items).chain(&self.items).cloned().collect(),
            cache_key: self.log.id().to_string(),
            compact_at: None,
        }
    }

    pub fn answer(&self) -> Option<&Reply> {
        match &self.answer.as_ref()?.message {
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

    pub fn pins(&self) -> &[Pin] {
        &self.pins
    }

    /// The only model that can read the compaction in force, if that is a provider's own.
    fn native_issuer(&self) -> Option<&str> {
        Some(&self.record.as_ref()?.compaction.native.as_ref()?.issuer)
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
            Body::Instructions { section, text, outline } => {
                let change = instructions::render_change(section, &text);
                self.sections.insert(section, (seq, text));
                // An outline is there to make room, which a note would not.
                self.announce(seq, Some(change).filter(|_| !outline));
            }
            Body::Pinned { text } => {
                let change = format!("The user has pinned a rule, which holds from now on:\n{text}");
                self.pins.push(Pin { seq, text });
                self.announce(seq, Some(change));
            }
            Body::Unpinned { pin } => {
                self.pins.retain(|kept| kept.seq != pin);
                self.items.retain(|item| item.seq != pin);
                self.announce(seq, None);
            }
            Body::FilesChanged { paths, .. } => self.files.extend(paths),
            Body::Undone { paths, .. } => {
                self.add_note(seq, &format!("The user has undone your changes to {}.", paths.join(", ")))
            }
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
            | Body::ApprovalRequested { .. }
            | Body::ApprovalAnswered { .. }
            | Body::Denied(_)
            | Body::Network { .. }
            | Body::Unknown => {}
        }
    }

    fn start_turn(&mut self, seq: Seq, text: Option<String>) {
        let ended = self.ended.take().map(|(_, status)| status);
        let Some(text) = text else {
            self.drop_unfinished_answer();
            if self.answer().is_some_and(|answer| answer.cut.is_some()) {
                self.answer = None;
                self.add_note(seq, "Your reply hit the output limit. Go on from where it stopped.");
            }
            return;
        };
        self.answer = None;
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
            let unfinished = self.answer.take().map(|answer| answer.seq);
            self.items.retain(|item| Some(item.seq) != unfinished);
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

    /// Tells the model that its instructions have changed: by a note, which keeps the provider's
    /// cache, or else by rewriting them.
    fn announce(&mut self, seq: Seq, change: Option<String>) {
        let is_cached =
            self.record.is_some() || self.items.iter().any(|item| matches!(item.message, Message::Reply(_)));
        let Some(change) = change.filter(|_| is_cached) else {
            self.instructions = instructions::render(&self.sections, &self.pins);
            self.reported = None;
            return;
        };
        self.add_note(seq, &change);
        // The user has the last word.
        if let [.., user, note] = &mut self.items[..]
            && matches!(user.message, Message::User(_))
        {
            std::mem::swap(user, note);
        }
    }

    fn add_note(&mut self, seq: Seq, text: &str) {
        self.items.push(Item::new(seq, Message::Note(format!("{NOTE_START} {text}"))));
    }

    fn add_reply(&mut self, seq: Seq, reply: Reply) {
        if let Some(usage) = reply.usage {
            let items = self.record.as_ref().map_or(0, |record| record.items.len()) + self.items.len();
            self.reported = Some(Reported { items, usage, issuer: reply.issuer.clone() });
        }
        self.open_calls = reply.calls().cloned().collect();
        let item = Item::new(seq, Message::Reply(reply));
        self.answer = self.open_calls.is_empty().then(|| item.clone());
        self.items.push(item);
        let stand_in = |call: &Call| {
            Item::new(seq, Message::Result { call_id: call.id.clone(), text: format!("[{OUTCOME_UNKNOWN}]") })
        };
        self.items.extend(self.open_calls.iter().map(stand_in));
    }

    fn add_result(&mut self, seq: Seq, result: &ToolResult) {
        self.open_calls.retain(|call| call.id != result.call_id);
        if let Some(steps) = &result.plan {
            self.plan = Some((seq, steps.iter().map(|step| format!("{step}\n")).collect()));
        }
        let is_its_place = |item: &&mut Arc<Item>| matches!(&item.message, Message::Result { call_id, .. } if *call_id == result.call_id);
        if let Some(place) = self.items.iter_mut().rev().find(is_its_place) {
            *place =
                Item::new(seq, Message::Result { call_id: result.call_id.clone(), text: render_result(seq, result) });
        }
    }

    fn compact(&mut self, seq: Seq, compaction: Compaction) {
        let starts_tail = |item: &Arc<Item>| plan::starts_step(item) && item.seq >= compaction.before;
        let cut = self.items.iter().position(starts_tail).unwrap_or(self.items.len());
        let replaced: Vec<_> = self.items.drain(..cut).collect();
        self.ended.take_if(|(seq, _)| *seq < compaction.before);
        self.record = Some(record::Record::new(seq, compaction, self.record.take(), &replaced, self.plan.as_ref()));
        self.files.clear();
        self.announce(seq, None);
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

fn render_result(seq: Seq, result: &ToolResult) -> String {
    let rest = (result.omitted_bytes > 0).then(|| format!("recall seq {seq} has the rest"));
    let exit = result.exit_code.map(|code| format!("exit code {code}"));
    let mut text = result.output.clone();
    for remark in [&rest, &exit, &result.note].into_iter().flatten() {
        let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text += &format!("{separator}[{remark}]");
    }
    text
}
