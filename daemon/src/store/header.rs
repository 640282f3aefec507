//! What is known of a conversation without reading its log.

use std::{fmt, path::PathBuf};

use agentd_protocol::entry::{Body, Entry, Seq, TurnNumber};
use serde::{Deserialize, Serialize};

use super::TurnStart;
use crate::{clock::now, text};

const TITLE_CHARS: usize = 60;

/// Names a conversation's rows and folders. Users know it by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub(super) u64);

/// Stored as bincode: any change to the fields is a new format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub id: Id,
    /// None during an import, and once removed while a fork still shares the entries.
    pub(super) name: Option<String>,
    /// The conversation that holds the entries up to this number.
    pub(super) parent: Option<(Id, Seq)>,
    pub last_seq: Seq,
    pub title: String,
    pub model: String,
    pub workspace: Option<PathBuf>,
    pub(super) workspace_id: Option<String>,
    pub created: u64,
    pub updated: u64,
    /// When the newest turn was sent.
    pub(super) submitted: u64,
    pub turns: TurnNumber,
    /// The running turn, then the queued ones.
    pub open_turns: Vec<TurnStart>,
    /// The last `turn_started`, and the status that its turn ended with.
    pub last_started: Option<TurnStart>,
    pub last_status: Option<String>,
}

impl Header {
    pub(super) fn new(name: String) -> Self {
        Self {
            id: Id(fastrand::u64(..)),
            name: Some(name),
            parent: None,
            last_seq: 0,
            title: String::new(),
            model: String::new(),
            workspace: None,
            workspace_id: None,
            created: now(),
            updated: now(),
            submitted: 0,
            turns: 0,
            open_turns: Vec::new(),
            last_started: None,
            last_status: None,
        }
    }

    pub fn is_open(&self, turn: TurnNumber) -> bool {
        self.open_turns.iter().any(|(open, _)| *open == turn)
    }

    pub(super) fn apply(&mut self, entry: &Entry) {
        self.last_seq = entry.seq;
        self.updated = self.updated.max(entry.time);
        let start = (entry.turn, entry.seq);
        match &entry.body {
            Body::TurnQueued(spec) | Body::TurnStarted(spec) if !self.is_open(entry.turn) => {
                self.turns = self.turns.max(entry.turn);
                self.open_turns.push(start);
                self.submitted = entry.time;
                self.model.clone_from(&spec.model);
                self.workspace.clone_from(&spec.workspace);
                self.workspace_id.clone_from(&spec.workspace_id);
                if self.title.is_empty() {
                    self.title = text::one_line(spec.text.as_deref().unwrap_or_default(), TITLE_CHARS);
                }
            }
            Body::TurnFinished(outcome) => {
                self.open_turns.retain(|(turn, _)| *turn != entry.turn);
                if self.last_started.is_some_and(|(turn, _)| turn == entry.turn) {
                    self.last_status = Some(outcome.status.to_string());
                }
            }
            _ => {}
        }
        if let Body::TurnStarted(_) = entry.body {
            self.last_started = Some(start);
            self.last_status = None;
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}
