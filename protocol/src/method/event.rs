//! What the followers of a conversation are sent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::entry::{TurnNumber, is_zero};

/// The names of the notifications. The parameters of each are an [`Event`].
pub mod notification {
    /// Holds an [`Entry`](crate::entry::Entry) that is on disk. Each arrives once, in order.
    pub const ENTRY: &str = "entry";
    /// Holds a [`Delta`](super::Delta).
    pub const DELTA: &str = "delta";
    /// Holds an [`RpcError`](crate::rpc::RpcError). No more events follow.
    pub const CLOSED: &str = "closed";
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Event<T> {
    pub conversation: String,
    #[serde(flatten)]
    pub inner: T,
}

/// A piece of something that is still being written. The entry that follows replaces it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Delta {
    pub turn: TurnNumber,
    #[serde(flatten)]
    pub source: Source,
    pub text: String,
    /// Command output that went by, just before `text`, faster than it could be sent.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Source {
    #[serde(rename = "text_delta")]
    Text,
    #[serde(rename = "reasoning_delta")]
    Reasoning,
    #[serde(rename = "output_delta")]
    Output { call_id: String },
    /// Slow work of the daemon's own. Each line of the text is the percentage done.
    #[serde(rename = "progress_delta")]
    Progress { label: String },
}
