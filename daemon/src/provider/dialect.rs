//! What a wire format has to provide, and the pieces that all of them share.

use std::{borrow::Cow, sync::LazyLock};

use agentd_protocol::entry::{Call, Content, Part, Reply, Usage};
use regex_lite::{Captures, Regex};
use reqwest::RequestBuilder;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Failure, Message, Model, Observer, Prompt};

pub trait Dialect: Sync {
    /// Where requests go, under the provider's base.
    fn path(&self) -> &'static str;
    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8>;
    fn decoder(&self) -> Box<dyn Decoder>;

    fn with_headers(&self, request: RequestBuilder, _prompt: &Prompt) -> RequestBuilder {
        request
    }

    /// Finishes a reply with what only its prompt can tell.
    fn amend(&self, _model: &Model, _prompt: &Prompt, _reply: &mut Reply) {}
}

/// Builds one reply from the events of its stream.
pub trait Decoder: Send {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure>;

    /// What the provider has counted so far, which it bills even if the reply is no use.
    fn usage(&self) -> Option<Usage>;

    /// Fails unless the stream said that the reply was over.
    fn finish(self: Box<Self>) -> Result<Reply, Failure>;
}

#[derive(PartialEq)]
pub enum Flow {
    More,
    /// The event only keeps the connection alive, so it is no progress.
    Idle,
    Done,
}

/// A string in an event. It is copied only if it has escapes.
#[derive(Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Text<'_> {
    pub fn or_empty(text: &Option<Self>) -> &str {
        text.as_ref().map_or("", |text| &text.0)
    }
}

/// The JSON object `fields`, with the prompt's items as an array under `key`. `encode` also gets the
/// last reply before an item, which holds a result's call.
pub fn request_body(
    fields: Value,
    key: &str,
    model: &Model,
    prompt: &Prompt,
    encode: impl Fn(&Message, Option<&Reply>) -> Vec<Value>,
) -> Vec<u8> {
    let mut body = open_array(fields, prompt, key);
    let mut last_reply = None;
    for item in [&prompt.instructions].into_iter().chain(&prompt.items) {
        body.extend_from_slice(&item.encoded(model.encoding, false, |message| encode(message, last_reply)).bytes);
        if let Message::Reply(reply) = &item.message {
            last_reply = Some(reply);
        }
    }
    close_array(body)
}

/// The start of a request, up to the inside of the array `key`. A field that is null is left out.
pub fn open_array(mut fields: Value, prompt: &Prompt, key: &str) -> Vec<u8> {
    for (name, value) in prompt.options.extra.iter().filter(|(name, _)| *name != key) {
        if fields[name].is_null() {
            fields[name] = value.clone();
        }
    }
    let mut body = serde_json::to_vec(&InOrder(&without_nulls(fields), &[])).unwrap_or_default();
    body.pop();
    body.extend_from_slice(format!(",\"{key}\":[").as_bytes());
    body
}

/// JSON in which these keys come first, as do the required properties of any schema within. A server
/// that enforces a schema has the model write them in that order, which would otherwise be the alphabet's.
struct InOrder<'a>(&'a Value, &'a [Value]);

impl Serialize for InOrder<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(value, first) = *self;
        match value {
            Value::Array(elements) => serializer.collect_seq(elements.iter().map(|element| InOrder(element, &[]))),
            Value::Object(fields) => {
                let required = value["required"].as_array().map_or(&[][..], Vec::as_slice);
                let mut fields = Vec::from_iter(fields);
                if !first.is_empty() {
                    fields.sort_by_cached_key(|(key, _)| first.iter().position(|it| it == *key).unwrap_or(first.len()));
                }
                serializer.collect_map(
                    fields
                        .into_iter()
                        .map(|(key, field)| (key, InOrder(field, if key == "properties" { required } else { &[] }))),
                )
            }
            other => other.serialize(serializer),
        }
    }
}

pub fn close_array(mut body: Vec<u8>) -> Vec<u8> {
    body.pop_if(|last| *last == b',');
    body.extend_from_slice(b"]}");
    body
}

pub fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

pub fn unless_empty<T>(list: &[T]) -> Option<&[T]> {
    Some(list).filter(|list| !list.is_empty())
}

/// The id itself if the server takes it, or else nine letters and digits that always stand for it.
pub fn call_id(id: &str, is_taken: impl Fn(&str) -> bool) -> Cow<'_, str> {
    if is_taken(id) { id.into() } else { blake3::hash(id.as_bytes()).to_hex()[..9].to_owned().into() }
}

/// A call's arguments for sending back. Servers refuse a whole request over ones that are not JSON.
pub fn valid_arguments(call: &Call) -> &str {
    if serde_json::from_str::<Map<String, Value>>(&call.arguments).is_ok() { &call.arguments } else { "{}" }
}

/// The same, for the dialects that take an object.
pub fn arguments_object(call: &Call) -> Map<String, Value> {
    serde_json::from_str(&call.arguments).unwrap_or_default()
}

/// A call as a model writes it in its text, with the usual spaces, so that a server finds it in its cache.
pub fn written_call(call: &Call) -> String {
    format!(r#"{{"name": {}, "arguments": {}}}"#, Value::from(call.name.as_str()), valid_arguments(call))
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
/// either complete or fail on, so that it costs that call and not the reply. `spare` holds such a copy.
pub fn parse_event<'a, T: Deserialize<'a>>(data: &'a str, spare: &'a mut String) -> Result<T, Failure> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)").expect("the pattern is valid")
    });
    let escape_half = |found: &Captures<'_>| format!("{}{}", found.get(1).map_or("", |_| "\\"), &found[0]);
    if let Ok(event) = serde_json::from_str(data) {
        return Ok(event);
    }
    *spare = ESCAPE.replace_all(data, escape_half).into_owned();
    serde_json::from_str(spare)
        .map_err(|error| Failure::transient(format!("an event of the reply is malformed: {error}")))
}

pub fn parse_value(data: &str) -> Result<Value, Failure> {
    parse_event(data, &mut String::new())
}
