//! What real providers refuse, in their words.

use std::collections::HashSet;

use serde_json::Value;

use super::{Api, Request};

pub struct Refusal {
    pub status: u16,
    pub code: &'static str,
    pub message: String,
}

fn refuse(message: String) -> Result<(), Refusal> {
    Err(Refusal { status: 400, code: "invalid_request", message })
}

pub fn check(request: &Request, issuer: u16, window: Option<usize>) -> Result<(), Refusal> {
    if let Some(window) = window.filter(|window| request.tokens > *window) {
        let message = format!(
            "This model's maximum context length is {window} tokens. However, you requested {} tokens.",
            request.tokens
        );
        return Err(Refusal { status: 400, code: "context_length_exceeded", message });
    }
    check_calls(request)?;
    match request.api {
        Api::Responses => check_replay(request, issuer),
        Api::Chat => check_chat(request),
    }
}

/// Each call has valid arguments and its own id, and one result follows before any other message.
fn check_calls(request: &Request) -> Result<(), Refusal> {
    let (mut open, mut seen) = (Vec::new(), HashSet::new());
    for message in request.messages() {
        let id = &message.call_id;
        match message.role {
            "call" if id.is_empty() || !seen.insert(id) => refuse(format!("Duplicate call id '{id}'."))?,
            "call" if !serde_json::from_str::<Value>(&message.text).is_ok_and(|json| json.is_object()) => {
                refuse("invalid tool call arguments".into())?
            }
            "call" => open.push(id),
            "tool" if open.first() == Some(&id) => drop(open.remove(0)),
            "tool" => refuse(format!("No tool call found for function call output with call_id {id}."))?,
            "assistant" => {}
            _ if open.is_empty() => {}
            _ => break,
        }
    }
    open.first().map_or(Ok(()), |id| refuse(format!("No tool output found for function call {id}.")))
}

/// The mock's ids tie things together: `rs_7` is followed by `fc_7_0_rs` or `msg_7_0_rs`.
fn check_replay(request: &Request, issuer: u16) -> Result<(), Refusal> {
    if request.path.ends_with("responses") && request.json()["store"] != false {
        refuse("A stateless client must send store: false.".into())?;
    }
    let items = request.items();
    let id_at = |index: usize| items.get(index).and_then(|item| item["id"].as_str()).unwrap_or_default();
    let reply_of = |id: &str| id.split('_').nth(1).map(String::from);
    for (index, item) in items.iter().enumerate() {
        let (id, kind) = (id_at(index), item["type"].as_str().unwrap_or("message"));
        let blob = item["encrypted_content"].as_str();
        if kind == "item_reference" || (kind == "reasoning" && blob.is_none()) {
            let message =
                format!("Item with id '{id}' not found. Items are not persisted when `store` is set to false.");
            return Err(Refusal { status: 404, code: "not_found", message });
        }
        if blob.is_some_and(|blob| !blob.starts_with(&format!("sealed-by-{issuer}"))) {
            return Err(Refusal {
                status: 400,
                code: "invalid_encrypted_content",
                message: "The encrypted content could not be verified.".into(),
            });
        }
        if kind == "reasoning" && reply_of(id_at(index + 1)) != reply_of(id) {
            refuse(format!("Item '{id}' of type 'reasoning' was provided without its required following item."))?;
        }
        let reasoning = format!("rs_{}", reply_of(id).unwrap_or_default());
        if id.ends_with("_rs") && !(0..index).any(|earlier| id_at(earlier) == reasoning) {
            refuse(format!(
                "Item '{id}' of type '{kind}' was provided without its required 'reasoning' item: '{reasoning}'"
            ))?;
        }
    }
    Ok(())
}

fn check_chat(request: &Request) -> Result<(), Refusal> {
    for (index, message) in request.items().iter().enumerate() {
        if (message["role"] == "system") != (index == 0) {
            refuse("The system message must be the first message.".into())?;
        }
        if !message["content"].is_string()
            || (message["role"] == "assistant" && message["content"] == "" && message["tool_calls"].is_null())
        {
            refuse(format!("Message {index} has no content."))?;
        }
    }
    Ok(())
}
