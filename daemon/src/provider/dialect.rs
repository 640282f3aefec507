//! What a wire format has to provide, and the pieces that all of them share.

use std::sync::{Arc, LazyLock};

use agentd_protocol::entry::{Call, Content, Part, Reply};
use regex_lite::{Captures, Regex};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Failure, Item, Message, Model, Observer, Prompt};

pub trait Dialect: Sync {
    /// Where requests go, under the provider's base.
    fn path(&self) -> &'static str;
    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8>;
    fn decoder(&self) -> Box<dyn Decoder>;

    fn with_headers(&self, request: RequestBuilder, _prompt: &Prompt) -> RequestBuilder {
        request
    }
}

/// Builds one reply from the events of its stream.
pub trait Decoder: Send {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure>;

    /// Fails unless the stream said that the reply was over.
    fn finish(self: Box<Self>) -> Result<Reply, Failure>;
}

#[derive(PartialEq)]
pub enum Flow {
    More,
    Done,
}

/// The JSON object `fields`, with the encoded `items` as an array under `key`.
pub fn request_body<'a>(
    fields: &Value,
    key: &str,
    items: impl IntoIterator<Item = &'a Arc<Item>>,
    issuer: &str,
    encode: impl Fn(&Message, &str) -> Vec<Value>,
) -> Vec<u8> {
    let mut body = fields.to_string().into_bytes();
    body.pop();
    body.extend_from_slice(format!(",\"{key}\":[").as_bytes());
    for item in items {
        item.write(&mut body, issuer, |message| encode(message, issuer));
    }
    body.pop_if(|last| *last == b',');
    body.extend_from_slice(b"]}");
    body
}

/// A call's arguments for sending back. Servers refuse a whole request over ones that are not JSON.
pub fn valid_arguments(call: &Call) -> &str {
    if serde_json::from_str::<Map<String, Value>>(&call.arguments).is_ok() { &call.arguments } else { "{}" }
}

/// The same, for the dialects that take an object.
pub fn arguments_object(call: &Call) -> Map<String, Value> {
    serde_json::from_str(&call.arguments).unwrap_or_default()
}

/// A reply's parts in their order, less the empty ones.
pub fn plain_parts(reasoning: String, text: String, calls: Vec<Part>) -> Vec<Part> {
    let reasoning = (!reasoning.is_empty()).then_some(Content::Reasoning { text: reasoning });
    let text = (!text.is_empty()).then_some(Content::Text { text });
    reasoning.into_iter().chain(text).map(Part::from).chain(calls).collect()
}

/// Arguments arrive as a string of JSON or, from some servers, as the object itself.
pub fn arguments_text(arguments: Value) -> String {
    match arguments {
        Value::Null => String::new(),
        Value::String(text) => text,
        object => object.to_string(),
    }
}

/// Parses an event. Half of a surrogate pair is kept as its escape, which a call's arguments then
/// either complete or fail on, so that it costs that call and not the reply.
pub fn parse_event<T: DeserializeOwned>(data: &str) -> Result<T, Failure> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)").expect("the pattern is valid")
    });
    let escape_half = |found: &Captures<'_>| format!("{}{}", found.get(1).map_or("", |_| "\\"), &found[0]);
    serde_json::from_str(data)
        .or_else(|_| serde_json::from_str(&ESCAPE.replace_all(data, escape_half)))
        .map_err(|error| Failure::transient(format!("an event of the reply is malformed: {error}")))
}
