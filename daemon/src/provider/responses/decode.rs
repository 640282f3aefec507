//! From a stream of Responses events to a reply.

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::shell;
use crate::provider::{
    Failure, Observer,
    dialect::{self, Decoder, Flow, Text},
};

#[derive(Default)]
pub struct ResponsesDecoder {
    /// From `output_item.done`, which alone has whole encrypted reasoning.
    items: Vec<Value>,
    /// For servers whose final items lack the text that they streamed.
    streamed: String,
    /// The item id, call id and name of each function call that has begun.
    calls: Vec<[String; 3]>,
    response: Option<Value>,
}

/// The raw fields differ in type from event to event, and most events need none of them.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    delta: Option<&'a RawValue>,
    text: Option<&'a RawValue>,
    item_id: Option<&'a RawValue>,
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
        let [spare, spare_delta] = &mut [String::new(), String::new()];
        let event: Event<'_> = dialect::parse_event(data, spare)?;
        let kind = Text::or_empty(&event.kind);
        let kind = kind.strip_prefix("response.").unwrap_or(kind);
        let delta = event.delta.or(event.text).filter(|raw| kind.ends_with(".delta") && raw.get().starts_with('"'));
        let delta = delta.map(|raw| dialect::parse_event(raw.get(), spare_delta)).transpose()?;
        let delta = Text::or_empty(&delta);
        match kind {
            "output_text.delta" | "refusal.delta" => {
                self.streamed.push_str(delta);
                observer.delta(Source::Text, delta);
            }
            "reasoning_summary_text.delta" | "reasoning_text.delta" => observer.delta(Source::Reasoning, delta),
            "output_item.added" => {
                if let Some(item) = event.item.filter(|item| item["type"] == "function_call") {
                    let call = ["id", "call_id", "name"].map(|key| dialect::arguments_text(item[key].clone()));
                    observer.call(self.calls.len(), &call[1], &call[2], "");
                    self.calls.push(call);
                }
            }
            "function_call_arguments.delta" => {
                let item_id = event.item_id.and_then(|raw| serde_json::from_str::<String>(raw.get()).ok());
                let index = item_id.and_then(|id| self.calls.iter().rposition(|call| call[..2].contains(&id)));
                index.inspect(|index| observer.call(*index, &self.calls[*index][1], &self.calls[*index][2], delta));
            }
            "output_item.done" => self.items.extend(event.item),
            // Yandex has been seen to send the whole response so far, with no type.
            "" if ["in_progress", "queued"].iter().any(|status| event.response["status"] == *status) => {
                let items = event.response["output"].as_array().into_iter().flatten();
                let text: String =
                    items.filter(|item| item["type"] == "message").map(|item| joined_text(&item["content"])).collect();
                if let Some(new) = text.strip_prefix(&self.streamed) {
                    observer.delta(Source::Text, new);
                    self.streamed = text;
                }
            }
            "completed" | "incomplete" | "failed" | "" if event.response.is_object() => {
                if kind == "failed" || event.response["status"] == "failed" {
                    return Err(match &event.response["error"] {
                        Value::Null => Failure::transient("the reply failed, and the provider gave no reason"),
                        error => Failure::from_event(error),
                    });
                }
                self.response = Some(event.response);
                return Ok(Flow::Done);
            }
            _ if kind == "error" || event.error.is_some() => {
                return Err(Failure::from_event(&dialect::parse_value(data)?));
            }
            _ => {}
        }
        Ok(Flow::More)
    }

    fn usage(&self) -> Option<Usage> {
        decode_usage(&self.response.as_ref()?["usage"])
    }

    fn finish(mut self: Box<Self>) -> Result<Reply, Failure> {
        let mut response = self.response.ok_or_else(Failure::unfinished)?;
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
        let mut reply =
            Reply { parts: self.items.into_iter().filter_map(decode_item).collect(), cut, ..Reply::default() };
        if !self.streamed.is_empty() && reply.text().is_empty() {
            reply.parts.push(Content::Text { text: self.streamed }.into());
        }
        Ok(reply)
    }
}

pub fn decode_usage(usage: &Value) -> Option<Usage> {
    usage["input_tokens"].as_u64().map(|input_tokens| Usage {
        input_tokens,
        cached_tokens: usage["input_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0),
        output_tokens: usage["output_tokens"].as_u64().unwrap_or(0),
        reasoning_tokens: usage["output_tokens_details"]["reasoning_tokens"].as_u64().unwrap_or(0),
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
        "shell_call" => {
            let (_, id) = (take("type"), dialect::arguments_text(take("call_id")));
            Content::Call(Call { id, name: shell::NAME.into(), arguments: shell::arguments(state.get("action")?) })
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
    let texts = parts
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|part| ["text", "refusal", "value"].iter().find_map(|key| part[key].as_str()));
    parts.as_str().into_iter().chain(texts).collect()
}
