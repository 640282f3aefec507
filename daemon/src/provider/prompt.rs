//! What is sent to a model, in no provider's dialect.

use std::sync::{Arc, OnceLock};

use agentd_protocol::entry::{Reply, Seq};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

#[derive(Clone)]
pub struct Prompt {
    pub instructions: Arc<Item>,
    pub tools: &'static [Tool],
    pub items: Vec<Arc<Item>>,
    /// Groups one conversation's requests for the provider's cache.
    pub cache_key: String,
    /// Asks the provider to compact by itself once the prompt has this many tokens.
    pub compact_at: Option<u64>,
}

#[derive(Serialize)]
pub struct Tool {
    pub name: &'static str,
    pub description: &'static str,
    pub parameters: Value,
}

/// A message with its token count and encoded form, each worked out once rather than at every step.
pub struct Item {
    /// The entry that it comes from.
    pub seq: Seq,
    pub message: Message,
    pub tokens: OnceLock<u64>,
    /// The issuer that it was last encoded for, and the result.
    encoded: Mutex<(String, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Instructions(String),
    User(String),
    /// The daemon's words. They travel in the user's role, since many models take no later system message.
    Note(String),
    Reply(Reply),
    /// Every call of a reply is followed by exactly one.
    Result {
        call_id: String,
        text: String,
    },
}

impl Item {
    pub fn new(seq: Seq, message: Message) -> Arc<Self> {
        Arc::new(Self { seq, message, tokens: OnceLock::new(), encoded: Mutex::default() })
    }

    /// Adds the item to a JSON array that is being written, with a comma after each element.
    pub(super) fn write(&self, array: &mut Vec<u8>, issuer: &str, encode: impl FnOnce(&Message) -> Vec<Value>) {
        let mut encoded = self.encoded.lock();
        if encoded.0 != issuer {
            let elements: String = encode(&self.message).iter().map(|element| format!("{element},")).collect();
            *encoded = (issuer.to_owned(), elements.into_bytes());
        }
        array.extend_from_slice(&encoded.1);
    }
}
