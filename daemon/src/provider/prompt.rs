//! What is sent to a model, in no provider's dialect.

use std::sync::{Arc, OnceLock};

use agentd_protocol::{
    entry::{Content, Reply, Seq},
    prompt::{Image, Options, Tool},
};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

#[derive(Clone)]
pub struct Prompt {
    pub instructions: Arc<Item>,
    pub tools: Tools,
    /// Only a guided model gets it.
    pub primer: Option<&'static Primer>,
    pub items: Vec<Arc<Item>>,
    pub options: Arc<Options>,
    /// Groups one conversation's requests for the provider's cache.
    pub cache_key: String,
    /// Asks the provider to compact by itself once the prompt has this many tokens.
    pub compact_at: Option<u64>,
}

/// The start of a small model's prompt, which is the same everywhere so that its server reads it only once.
pub struct Primer {
    /// The start of the instructions. The rest of them follows the examples.
    pub instructions: String,
    pub examples: Vec<Arc<Item>>,
}

/// The tools on offer. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Tools(Arc<(Vec<Tool>, OnceLock<Arc<Item>>)>);

/// A message with its token count and encoded form, each worked out once rather than at every step.
pub struct Item {
    /// The entry that it comes from.
    pub seq: Seq,
    pub message: Message,
    pub tokens: OnceLock<u64>,
    encoded: Mutex<Encoded>,
}

/// An item as elements of a JSON array, with a comma after each.
#[derive(Default)]
pub(super) struct Encoded {
    /// What it was encoded for.
    key: Option<(u64, bool)>,
    pub bytes: Vec<u8>,
    hash: OnceLock<blake3::Hash>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Instructions(String),
    User(String),
    /// The daemon's words. They travel in the user's role, since many models take no later system message.
    Note(String),
    /// In the user's role, after the message or the results that it belongs to.
    Image(Image),
    Reply(Reply),
    /// Every call of a reply is followed by exactly one.
    Result {
        call_id: String,
        text: String,
    },
}

impl Prompt {
    /// With no tools and the provider's defaults.
    pub fn new(instructions: &str, messages: impl IntoIterator<Item = Message>, cache_key: &str) -> Self {
        Self {
            instructions: Item::new(0, Message::Instructions(instructions.into())),
            tools: Tools::default(),
            primer: None,
            items: messages.into_iter().map(|message| Item::new(0, message)).collect(),
            options: Arc::default(),
            cache_key: cache_key.into(),
            compact_at: None,
        }
    }

    pub fn instructions_text(&self) -> &str {
        if let Message::Instructions(text) = &self.instructions.message { text } else { "" }
    }
}

impl Message {
    /// A reply that is only text.
    pub fn said(text: &str) -> Self {
        Self::Reply(Reply { parts: vec![Content::Text { text: text.into() }.into()], ..Reply::default() })
    }
}

impl Tools {
    pub fn new(tools: Vec<Tool>) -> Self {
        Self(Arc::new((tools, OnceLock::new())))
    }

    /// Their definitions as text, to be counted.
    pub fn item(&self) -> &Arc<Item> {
        self.0.1.get_or_init(|| Item::new(0, Message::Note(serde_json::to_string(&self.0.0).unwrap_or_default())))
    }
}

impl std::ops::Deref for Tools {
    type Target = [Tool];

    fn deref(&self) -> &[Tool] {
        &self.0.0
    }
}

impl Item {
    pub fn new(seq: Seq, message: Message) -> Arc<Self> {
        Arc::new(Self { seq, message, tokens: OnceLock::new(), encoded: Mutex::default() })
    }

    /// `encoding` and `variant` stand for all that `encode` depends on, besides the message.
    pub(super) fn encoded(
        &self,
        encoding: u64,
        variant: bool,
        encode: impl FnOnce(&Message) -> Vec<Value>,
    ) -> MutexGuard<'_, Encoded> {
        let mut encoded = self.encoded.lock();
        let key = Some((encoding, variant));
        if encoded.key != key {
            let elements: String = encode(&self.message).iter().map(|element| format!("{element},")).collect();
            *encoded = Encoded { key, bytes: elements.into_bytes(), hash: OnceLock::new() };
        }
        encoded
    }
}

impl Encoded {
    pub fn hash(&self) -> blake3::Hash {
        *self.hash.get_or_init(|| blake3::hash(&self.bytes))
    }
}
