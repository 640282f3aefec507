//! Serving the Responses API: from its items to a prompt, and back.

mod tools;
mod writer;

use agentd_protocol::entry::Content;
use serde_json::{Value, json};

pub use self::{tools::ToolTable, writer::ResponsesWriter};
use super::{chat, remove, unsupported_type};
use crate::{
    gateway::{
        draft::{Draft, Parts},
        error::ApiError,
        fields::{Fields, elements},
        memo,
    },
    provider::Message,
};

/// The request's `input` is its whole history by now.
pub fn read(mut request: Fields, is_same_dialect: bool) -> Result<(Draft, ToolTable), ApiError> {
    let (mut draft, mut table) = (Draft::default(), ToolTable::default());
    let mut instructions = Parts::default();
    instructions.text(request.or_default("instructions")?);
    draft.message("system", instructions)?;
    request.each("tools", |tool| table.offer(&mut draft, tool, None))?;
    request.each("input", |item| read_item(&mut draft, &mut table, item))?;

    let choice = request.value("tool_choice");
    draft.options.tool_choice = chat::tool_choice(&choice, tools::chosen(&choice).as_deref())?;
    let mut text: Fields = request.or_default("text")?;
    if let Some(mut format) = text.take::<Fields>("format")? {
        draft.options.format = chat::read_format(&format.require::<String>("type")?, format)?;
    }
    draft.omit_rest("text", text);
    let mut reasoning: Fields = request.or_default("reasoning")?;
    draft.options.effort = reasoning.take("effort")?;
    reasoning.value("summary");
    draft.omit_rest("reasoning", reasoning);
    let included: Vec<String> = request.or_default("include")?;
    let lacking = included.iter().filter(|name| *name != "reasoning.encrypted_content");
    lacking.for_each(|name| draft.omit(format!("include.{name}")));
    draft.options.max_output_tokens = request.take("max_output_tokens")?;
    request.0.retain(|name, value| !(name == "truncation" && value == "disabled") && name != "metadata");
    draft.take_rest(request, is_same_dialect)?;
    Ok((draft, table))
}

/// The provider stores nothing, and sees no item that only the gateway can read.
pub fn prepare_relay(request: &mut Fields) {
    request.0.insert("store".into(), false.into());
    if let Value::Array(included) = request.0.entry("include").or_insert(json!([]))
        && !included.contains(&json!("reasoning.encrypted_content"))
    {
        included.push(json!("reasoning.encrypted_content"));
    }
    retain_reasoning(request, |blob| blob.is_string() && !memo::is_ticket(blob));
}

/// `None` if it has no reasoning to drop.
pub fn without_reasoning(request: &Fields) -> Option<Fields> {
    elements(request.get("input")).iter().find(|item| item["type"] == "reasoning")?;
    let mut plain = request.clone();
    retain_reasoning(&mut plain, |_| false);
    Some(plain)
}

fn retain_reasoning(request: &mut Fields, is_kept: impl Fn(&Value) -> bool) {
    let Some(Value::Array(items)) = request.0.get_mut("input") else { return };
    let mut was_dropped = false;
    items.retain_mut(|item| {
        if item["type"] == "reasoning" {
            // The server refuses this output-only field as input.
            remove(item, "status");
            was_dropped = !is_kept(&item["encrypted_content"]);
            return !was_dropped;
        }
        // It also refuses the id of a call or a message whose reasoning is gone.
        if was_dropped && (item["role"] == "assistant" || item["call_id"].is_string()) {
            remove(item, "id");
        }
        !is_reference(item)
    });
}

pub fn is_reference(item: &Value) -> bool {
    item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null())
}

/// The items that [`read`] would make these messages of.
pub fn items_of(message: &Message) -> Vec<Value> {
    let said = |role: &str, part: Value| json!({"type": "message", "role": role, "content": [part]});
    match message {
        Message::Instructions(text) | Message::User(text) | Message::Note(text) => {
            vec![said("user", json!({"type": "input_text", "text": text}))]
        }
        Message::Image(image) => vec![said("user", json!({"type": "input_image", "image_url": image.url}))],
        Message::Result { call_id, text } => {
            vec![json!({"type": "function_call_output", "call_id": call_id, "output": text})]
        }
        Message::Reply(reply) => Vec::from_iter(reply.parts.iter().filter_map(|part| match &part.content {
            Content::Text { text } => Some(said("assistant", json!({"type": "output_text", "text": text}))),
            Content::Call(call) => Some(
                json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}),
            ),
            _ => None,
        })),
    }
}

fn read_item(draft: &mut Draft, table: &mut ToolTable, mut item: Fields) -> Result<(), ApiError> {
    let kind = item.take("type")?.unwrap_or_else(|| "message".to_owned());
    match kind.as_str() {
        "message" => draft.message(&item.require::<String>("role")?, read_parts(&mut item, "content")?)?,
        "reasoning" => draft.reasoning(item.get("encrypted_content")),
        // The provider's search leaves nothing in its item that a model reads.
        "web_search_call" => draft.omit("input.web_search_call"),
        kind if kind.ends_with("_output") => {
            let parts = table.read_output(draft, kind, &mut item)?;
            draft.result(&item.require::<String>("call_id")?, parts)?;
        }
        kind => tools::read_call(draft, kind, item)?,
    }
    Ok(())
}

fn read_parts(item: &mut Fields, name: &str) -> Result<Parts, ApiError> {
    let mut parts = Parts::default();
    item.each_part(name, |mut part| {
        match part.require::<String>("type")?.as_str() {
            "text" | "input_text" | "output_text" => parts.text(part.require("text")?),
            "refusal" => parts.text(part.require("refusal")?),
            "input_image" => parts.image(part.require("image_url")?),
            "input_file" if part.get("file_url").is_null() => {
                parts.file(part.take("filename")?, &part.require::<String>("file_data")?)?;
            }
            kind => return Err(unsupported_type(kind)),
        }
        Ok(())
    })?;
    Ok(parts)
}
