//! What the followers of a conversation are sent.

use serde::{Deserialize, Serialize};

use crate::entry::TurnNumber;

/// The names of the notifications. The parameters of each are an [`Event`].
pub mod notification {
    /// Holds an [`Entry`](crate::entry::Entry) that is on disk. Each arrives once, in order.
    pub const ENTRY: &str = "entry";
    /// Holds a [`Delta`](super::Delta).
    pub const DELTA: &str = "delta";
    /// Holds an [`RpcError`](crate::rpc::RpcError). No more events follow.
    pub const CLOSED: &str = "closed";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event<T> {
    pub conversation: String,
    #[serde(flatten)]
    pub inner: T,
}

/// A piece of something that is still being written. The entry that follows replaces it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delta {
    pub turn: TurnNumber,
    #[serde(flatten)]
    pub source: Source,
    pub text: String,
    /// Command output that went by, just before `text`, faster than it could be sent.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Source {
    #[serde(rename = "text_delta")]
    Text,
    #[serde(rename = "reasoning_delta")]
    Reasoning,
    #[serde(rename = "output_delta")]
    Output { call_id: String },
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
