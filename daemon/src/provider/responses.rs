//! OpenAI's Responses API, used statelessly.

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Failure, Kind, Message, Model, Observer, Prompt,
    dialect::{self, Decoder, Dialect, Flow},
};
use crate::config::AuthKind;

const MIN_COMPACT_THRESHOLD: u64 = 1000;
const NAMESPACE: &str = "agentd";

pub struct Responses;

impl Dialect for Responses {
    fn path(&self) -> &'static str {
        "responses"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let mut fields = json!({"stream": true, "store": false, "include": ["reasoning.encrypted_content"]});
        if let Some(tokens) = prompt.compact_at {
            fields["context_management"] =
                json!([{"type": "compaction", "compact_threshold": tokens.max(MIN_COMPACT_THRESHOLD)}]);
        }
        request_with(fields, model, prompt)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<ResponsesDecoder>::default()
    }
}

pub fn compact_request(model: &Model, prompt: &Prompt) -> Vec<u8> {
    request_with(json!({}), model, prompt)
}

/// All of the output is the new history, so every item is kept as it is.
pub fn decode_compacted(body: &str) -> Result<Reply, Failure> {
    let response: Value = dialect::parse_event(body)?;
    let items = response["output"].as_array().into_iter().flatten().filter_map(Value::as_object);
    let parts: Vec<_> = items.map(|item| Part { content: Content::Opaque, state: item.clone() }).collect();
    if !parts.iter().any(|part| part.state.contains_key("encrypted_content")) {
        return Err(Failure::new(Kind::Rejected, "the answer holds no compaction item"));
    }
    Ok(Reply { parts, usage: decode_usage(&response["usage"]), ..Reply::default() })
}

fn request_with(mut fields: Value, model: &Model, prompt: &Prompt) -> Vec<u8> {
    fields["model"] = json!(model.wire_name());
    if !model.provider.signs_in_by(AuthKind::Yandex) {
        fields["prompt_cache_key"] = json!(prompt.cache_key);
    }
    if let Message::Instructions(text) = &prompt.instructions.message {
        fields["instructions"] = json!(text);
    }
    if !prompt.tools.is_empty() {
        // Left to itself, OpenAI makes a schema strict, and with that every parameter required.
        let tools = prompt.tools.iter().map(|tool| {
                json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": false})
            });
        fields["tools"] = tools.collect();
    }
    if !model.provider.signs_in_by(AuthKind::Chatgpt) {
        return dialect::request_body(&fields, "input", &prompt.items, &model.issuer, encode);
    }
    // A ChatGPT plan takes functions only inside a namespace, which their calls then name.
    if let Some(tools) = fields.get_mut("tools") {
        *tools = json!([{"type": "namespace", "name": NAMESPACE, "description": "Tools on the user's machine", "tools": tools.take()}]);
    }
    dialect::request_body(&fields, "input", &prompt.items, &model.issuer, |message, issuer| {
        let mut items = encode(message, issuer);
        items
            .iter_mut()
            .filter(|item| item["type"] == "function_call")
            .for_each(|call| call["namespace"] = json!(NAMESPACE));
        items
    })
}

fn encode(message: &Message, issuer: &str) -> Vec<Value> {
    match message {
        Message::Instructions(text) | Message::User(text) | Message::Note(text) => {
            vec![json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]})]
        }
        Message::Result { call_id, text } => {
            vec![json!({"type": "function_call_output", "call_id": call_id, "output": text})]
        }
        Message::Reply(reply) => encode_reply(reply, reply.issuer == issuer),
    }
}

/// The server ties reasoning to the item after it, by id. So either all of a reply's reasoning goes
/// back with all the ids, or none of either.
fn encode_reply(reply: &Reply, is_own: bool) -> Vec<Value> {
    let is_reasoning = |part: &Part| matches!(part.content, Content::Reasoning { .. });
    let is_encrypted =
        |part: &Part| part.state.get("encrypted_content").and_then(Value::as_str).is_some_and(|blob| !blob.is_empty());
    let parts = &reply.parts[..reply.parts.iter().rposition(|part| !is_reasoning(part)).map_or(0, |last| last + 1)];
    let keeps_ids = is_own && parts.iter().all(|part| !is_reasoning(part) || is_encrypted(part));

    let encode_part = |part: &Part| {
        let mut item = Value::Object(if is_own { part.state.clone() } else { Map::new() });
        if !keeps_ids {
            item.as_object_mut()?.remove("id");
        }
        match &part.content {
            Content::Text { text } if keeps_ids || !text.is_empty() => {
                item["type"] = json!("message");
                item["role"] = json!("assistant");
                item["content"] = json!([{"type": "output_text", "text": text, "annotations": []}]);
            }
            Content::Call(call) => {
                item["type"] = json!("function_call");
                item["call_id"] = json!(call.id);
                item["name"] = json!(call.name);
                item["arguments"] = json!(dialect::valid_arguments(call));
            }
            Content::Reasoning { .. } | Content::Opaque if keeps_ids => {}
            Content::Compaction if is_own => {}
            _ => return None,
        }
        Some(item)
    };
    parts.iter().filter_map(encode_part).collect()
}

#[derive(Default)]
struct ResponsesDecoder {
    /// From `output_item.done`, which alone has whole encrypted reasoning.
    items: Vec<Value>,
    /// For servers whose final items lack the text that they streamed.
    streamed: String,
    response: Option<Value>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(default, rename = "type")]
    kind: String,
    #[serde(default)]
    delta: Value,
    item: Option<Value>,
    #[serde(default)]
    response: Value,
    error: Option<Value>,
}

impl Decoder for ResponsesDecoder {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure> {
        if data == "[DONE]" {
            return Ok(Flow::Done);
        }
        let event: Event = dialect::parse_event(data)?;
        let delta = event.delta.as_str().unwrap_or_default();
        match event.kind.strip_prefix("response.").unwrap_or(&event.kind) {
            "output_text.delta" | "refusal.delta" => {
                self.streamed.push_str(delta);
                observer.delta(Source::Text, delta);
            }
            "reasoning_summary_text.delta" | "reasoning_text.delta" => observer.delta(Source::Reasoning, delta),
            "output_item.done" => self.items.extend(event.item),
            "completed" | "incomplete" | "failed" => {
                if event.kind.ends_with("failed") || event.response["status"] == "failed" {
                    return Err(Failure::from_event(&event.response["error"]));
                }
                self.response = Some(event.response);
                return Ok(Flow::Done);
            }
            kind if kind == "error" || event.error.is_some() => {
                return Err(Failure::from_event(&dialect::parse_event(data)?));
            }
            _ => {}
        }
        Ok(Flow::More)
    }

    fn finish(mut self: Box<Self>) -> Result<Reply, Failure> {
        let mut response = self.response.filter(Value::is_object).ok_or_else(Failure::unfinished)?;
        let cut = match response["incomplete_details"]["reason"].as_str() {
            Some("content_filter") => return Err(Failure::filtered()),
            Some("max_output_tokens") => Some(Cut::OutputLimit),
            Some(reason) => return Err(Failure::transient(format!("the reply is incomplete: {reason}"))),
            None => (response["status"] == "incomplete").then_some(Cut::OutputLimit),
        };
        if let Value::Array(output) = response["output"].take()
            && output.len() > self.items.len()
        {
            self.items = output;
        }
        let mut reply = Reply {
            parts: self.items.into_iter().filter_map(decode_item).collect(),
            issuer: String::new(),
            usage: decode_usage(&response["usage"]),
            cut,
        };
        if !self.streamed.is_empty() && reply.text().is_empty() {
            reply.parts.push(Content::Text { text: self.streamed }.into());
        }
        Ok(reply)
    }
}

fn decode_usage(usage: &Value) -> Option<Usage> {
    usage["input_tokens"].as_u64().map(|input_tokens| Usage {
        input_tokens,
        cached_tokens: usage["input_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
        output_tokens: usage["output_tokens"].as_u64().unwrap_or(0),
    })
}

/// Takes what any provider can read out of an item. The rest stays as its state.
fn decode_item(item: Value) -> Option<Part> {
    let Value::Object(mut state) = item else { return None };
    let kind = state.get("type")?.as_str()?.to_owned();
    let mut take = |key| state.remove(key).unwrap_or_default();
    let content = match kind.as_str() {
        "message" => {
            drop((take("type"), take("role")));
            Content::Text { text: joined_text(&take("content")) }
        }
        "function_call" => {
            drop(take("type"));
            let [id, name, arguments] = ["call_id", "name", "arguments"].map(|key| dialect::arguments_text(take(key)));
            Content::Call(Call { id, name, arguments })
        }
        "reasoning" => {
            // The server refuses this output-only field as input.
            drop(take("status"));
            Content::Reasoning {
                text: ["summary", "content"].iter().filter_map(|key| state.get(*key)).map(joined_text).collect(),
            }
        }
        "compaction" => Content::Compaction,
        _ => Content::Opaque,
    };
    Some(Part { content, state })
}

fn joined_text(parts: &Value) -> String {
    let texts =
        parts.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str().or(part["refusal"].as_str()));
    parts.as_str().into_iter().chain(texts).collect()
}
