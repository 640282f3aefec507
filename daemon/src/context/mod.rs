//! From the log to the prompt.
//!
//! A [`Context`] changes only by reading the log's entries in order, so it is the same whether it
//! has been followed live or is read again after a restart.

mod apply;
mod compactor;
mod given;
mod history;
mod instructions;
mod plan;
mod primer;
mod record;
mod report;
mod summary;
mod tokens;
mod windows;

use std::{collections::BTreeMap, sync::Arc};

use agentd_protocol::{
    entry::{Body, Call, Compaction, Entry, Reply, Section, Seq, Shape, Status, TurnNumber, Usage},
    method::Pin,
    prompt::Options,
};
use anyhow::Result;

pub use self::{
    compactor::{Compactor, Settings},
    given::count_tokens,
    history::requests,
    instructions::{PROMPT, update_instructions},
    primer::PRIMER,
    report::Inspector,
    windows::Windows,
};
use crate::{
    provider::{Item, Message, Prompt, Tools},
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
    cache_key: String,
    /// What the running turn offers. It is logged before the first request.
    pub tools: Tools,
    /// The entry that last set the tools, and those tools.
    offered: Option<(Seq, Tools)>,
    /// What the running turn asks for. This and `has_primer` are all that is not in the log.
    pub options: Arc<Options>,
    pub has_primer: bool,
    /// What the user has said during a turn, and the model has not been given yet.
    steers: Vec<(Seq, String)>,
    /// The last entry read.
    seq: Seq,
    /// The last turn to start, and how it ended.
    turn: TurnNumber,
    ended: Option<(Seq, Status)>,
    /// Whether that turn has a reply or a hint, so that another attempt at it is no new start.
    has_begun_turn: bool,
    model: String,
    /// The entry that last changed the instructions' shape, that shape, and the model that it is for.
    reshaped: Option<(Seq, Shape, String)>,
    /// The instructions in force. Those that changed since `instructions` was made are notes among the items.
    sections: BTreeMap<Section, (Seq, String)>,
    /// The entries of those notes.
    announced: Vec<Seq>,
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
        let last = log.last_seq();
        if last <= INLINE_ENTRIES {
            Self::load(log, last)
        } else {
            tokio::task::spawn_blocking(move || Self::load(log, last)).await?
        }
    }

    /// Reads the last compaction, what it kept and what came after, and nothing older.
    fn load(log: Arc<Log>, last: Seq) -> Result<Self> {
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

        let mut context = Self {
            cache_key: log.id().to_string(),
            model: log.header().model,
            log,
            offered: None,
            reshaped: None,
            announced: Vec::new(),
            tools: tools::DEFINITIONS.clone(),
            options: Arc::default(),
            has_primer: false,
            steers: Vec::new(),
            seq: last,
            turn: 0,
            ended: None,
            has_begun_turn: true,
            instructions: Item::new(0, Message::Instructions(String::new())),
            pins: Vec::new(),
            plan: None,
            files: Vec::new(),
            answer: None,
            sections: BTreeMap::new(),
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
        (self.seq + 1..=self.log.last_seq()).try_for_each(|seq| self.read(self.log.entry(seq)?))
    }

    fn read(&mut self, entry: Entry) -> Result<()> {
        self.seq = entry.seq;
        if entry.body == Body::StateDropped && self.native_issuer().is_some() {
            *self = Self {
                options: self.options.clone(),
                has_primer: self.has_primer,
                ..Self::load(self.log.clone(), entry.seq)?
            };
        } else {
            self.apply(entry);
        }
        Ok(())
    }

    /// Logs the tools, if the running turn has changed them.
    pub fn log_tools(&mut self) -> Result<()> {
        if *self.tools != **self.offered.as_ref().map_or(&*tools::DEFINITIONS, |(_, tools)| tools) {
            self.append(Body::Offered { tools: (*self.tools != **tools::DEFINITIONS).then(|| self.tools.to_vec()) })?;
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
            tools: self.tools.clone(),
            primer: self.has_primer.then(|| &*PRIMER),
            options: self.options.clone(),
            items: self.record.iter().flat_map(|record| &record.items).chain(&self.items).cloned().collect(),
            cache_key: self.cache_key.clone(),
            compact_at: None,
        }
    }

    pub fn has_begun_turn(&self) -> bool {
        self.has_begun_turn
    }

    pub fn is_compacted(&self) -> bool {
        self.record.is_some()
    }

    pub fn has_steers(&self) -> bool {
        !self.steers.is_empty()
    }

    /// Gives the model what the user has said since its last step.
    pub fn deliver_steers(&mut self) -> Result<()> {
        for (queued, text) in self.steers.clone() {
            self.append(Body::Steered { queued, text })?;
        }
        Ok(())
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

    pub fn pins(&self) -> &[Pin] {
        &self.pins
    }

    /// The only model that can read the compaction in force, if that is a provider's own.
    fn native_issuer(&self) -> Option<&str> {
        Some(&self.record.as_ref()?.compaction.native.as_ref()?.issuer)
    }
}
