//! Turns and conversations.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Done, Env, methods};
use crate::entry::{SandboxMode, Seq, TurnNumber};

methods! {
    "turn/submit": Submit => Receipt,
    "turn/cancel": Cancel => Cancelled,
    "conversation/follow": Follow => Receipt,
    "conversation/list": List => Vec<ConversationInfo>,
    "conversation/read": Read => Page,
    "conversation/fork": Fork => ConversationInfo,
    "conversation/remove": Remove => Done,
}

/// Starts or queues a turn. The result comes once the turn is on disk.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submit {
    /// Made by the client. A submit whose key is known returns the first one's turn.
    pub key: String,
    pub target: Target,
    /// Without a message, the conversation's unfinished turn is resumed.
    pub text: Option<String>,
    pub model: Option<String>,
    /// A workspace that the user named.
    pub workspace: Option<PathBuf>,
    /// Where the client runs: the workspace of a new conversation.
    pub cwd: Option<PathBuf>,
    pub sandbox: Option<SandboxMode>,
    pub max_steps: Option<u32>,
    pub env: Env,
    pub umask: Option<u32>,
    /// Sends the conversation's events, from the turn's first entry on.
    pub follow: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[default]
    New,
    /// A new conversation that is never stored.
    Ephemeral,
    /// Created if absent.
    Named(String),
    /// The latest conversation in the workspace.
    Latest,
}

/// A turn, and the entry with which it begins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub conversation: String,
    pub turn: TurnNumber,
    pub seq: Seq,
}

/// Returns once the turns have ended.
#[derive(Serialize, Deserialize)]
pub struct Cancel {
    pub conversation: String,
    /// The running turn and all that are queued, if absent.
    pub turn: Option<TurnNumber>,
}

#[derive(Serialize, Deserialize)]
pub struct Cancelled {
    pub turns: Vec<TurnNumber>,
}

/// Sends the conversation's events until the connection closes. The result names the newest turn.
#[derive(Serialize, Deserialize)]
pub struct Follow {
    pub conversation: String,
    /// The start of the running turn, or else of the last one, if absent.
    pub from: Option<Seq>,
}

/// The newest come first.
#[derive(Serialize, Deserialize)]
pub struct List {}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ConversationInfo {
    pub name: String,
    /// The start of the first message.
    pub title: String,
    /// `running`, or how the last turn ended.
    pub status: String,
    pub model: String,
    pub workspace: Option<PathBuf>,
    pub turns: TurnNumber,
    pub entries: Seq,
    pub created: u64,
    pub updated: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub conversation: String,
    pub from: Option<Seq>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Box<RawValue>>,
    /// Where the next page starts, if there is one.
    pub next: Option<Seq>,
}

#[derive(Serialize, Deserialize)]
pub struct Fork {
    pub conversation: String,
    pub name: Option<String>,
    /// The last entry that the fork shares: the newest, if absent.
    pub at: Option<Seq>,
}

/// Cancels the conversation's turns and deletes it.
#[derive(Serialize, Deserialize)]
pub struct Remove {
    pub conversation: String,
}
