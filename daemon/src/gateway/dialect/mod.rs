//! The caller's side of each API: reading its requests, and writing replies as it expects them.

mod chat;
mod custom;
mod messages;
pub mod responses;

use agentd_protocol::entry::{Reply, Usage};
use serde_json::Value;

pub use self::{chat::Chat, messages::Messages};
use super::{delivery::Outbox, draft::Draft, error::ApiError, fields::Fields};
use crate::{config::Api, provider::Model};

/// An API without state.
pub trait Dialect {
    const API: Api;
    type Writer: Writer + 'static;

    fn read(request: Fields, is_same_dialect: bool) -> Result<Draft, ApiError>;

    /// Makes a request fit to be passed on. If that cannot be done it stays as it is, to be translated.
    fn prepare_relay(request: &mut Fields, model: &Model) -> bool;

    fn writer(request: &Fields, outbox: Outbox, model: &Model) -> Self::Writer;
}

/// Sends a reply's events, and adds them up for a caller that wants the reply whole.
pub trait Writer: Send {
    fn open(&mut self, block: &Block);
    fn append(&mut self, block: &Block, piece: &str);

    /// A call that was cut off is never closed.
    fn close(&mut self, block: &Block, whole: &str);

    fn whole_call(&mut self, block: &Block, arguments: &str) {
        self.open(block);
        self.append(block, arguments);
        self.close(block, arguments);
    }

    fn end(&mut self, stop: Stop, usage: Usage);

    /// Takes a provider's own event in this dialect, in place of all the above.
    fn relay(&mut self, event: Value);

    /// Sends the last event, which tells the caller that nothing is missing. Returns the whole reply.
    fn finish(&mut self) -> Value;

    fn fail(&mut self, error: &ApiError);
}

pub enum Block {
    Text,
    Reasoning { ticket: String },
    Call { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Answer,
    Calls,
    OutputLimit,
    StepLimit,
    Filter,
}

impl Stop {
    pub fn of(reply: &Reply) -> Self {
        match (reply.cut, reply.calls().next()) {
            (Some(_), _) => Self::OutputLimit,
            (None, Some(_)) => Self::Calls,
            (None, None) => Self::Answer,
        }
    }
}

/// `PROVIDER/MODEL`
pub fn full_name(model: &Model) -> String {
    format!("{}/{}", model.provider.name, model.name)
}

/// Adds a delta to what has come so far: texts and arrays grow, and objects merge.
fn add_delta(sum: &mut Value, delta: Value) {
    match (sum, delta) {
        (_, Value::Null) => {}
        (Value::String(sum), Value::String(more)) => sum.push_str(&more),
        (Value::Array(sum), Value::Array(more)) => sum.extend(more),
        (Value::Object(sum), Value::Object(more)) => {
            for (name, delta) in more {
                // Some servers repeat these in every piece.
                let is_label = ["id", "type", "role", "name"].contains(&name.as_str());
                let sum = sum.entry(name).or_insert(Value::Null);
                if !is_label || sum.as_str().is_none_or(str::is_empty) {
                    add_delta(sum, delta);
                }
            }
        }
        (sum, delta) => *sum = delta,
    }
}

/// Replaces an object's fields with those of `newer` that are not null.
fn overlay(object: &mut Value, newer: Value) {
    if let (Value::Object(object), Value::Object(newer)) = (object, newer) {
        object.extend(newer.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

/// A field taken out of what should be an object, from a provider that may send anything.
fn remove(object: &mut Value, name: &str) -> Value {
    object.as_object_mut().and_then(|object| object.remove(name)).unwrap_or_default()
}

fn unsupported_type(kind: &str) -> ApiError {
    ApiError::unsupported(&format!("the type `{}`", crate::text::one_line(kind, 60)))
}
