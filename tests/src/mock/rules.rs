//! What real providers refuse, in their words.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
};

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
        let tokens = request.tokens;
        let (status, code, message) = match request.api {
            Api::Messages => {
                (400, "invalid_request_error", format!("prompt is too long: {tokens} tokens > {window} maximum"))
            }
            Api::Gigachat => (413, "", format!("Tokens limit exceeded for index 0: {tokens} (max {window})")),
            _ => (
                400,
                "context_length_exceeded",
                format!(
                    "This model's maximum context length is {window} tokens. However, you requested {tokens} tokens."
                ),
            ),
        };
        return Err(Refusal { status, code, message });
    }
    check_calls(request)?;
    match request.api {
        Api::Responses => check_replay(request, issuer),
        Api::Chat => check_chat(request),
        Api::Messages => check_messages(request, issuer),
        Api::Gigachat => check_chat(request).and_then(|()| check_gigachat(request)),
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
        if kind == "shell_call_output" {
            let call = items.iter().find(|call| call["type"] == "shell_call" && call["call_id"] == item["call_id"]);
            if call.map(|call| call["action"]["commands"].as_array().map(Vec::len))
                != Some(item["output"].as_array().map(Vec::len))
            {
                refuse("A shell_call_output needs one entry for each command of its shell_call.".into())?;
            }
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
        if message["role"] == "system" && index > 0 {
            refuse("The system message must be the first message.".into())?;
        }
        let has_calls = !(message["tool_calls"].is_null() && message["function_call"].is_null());
        let has_parts = request.api == Api::Chat && message["role"] == "user" && message["content"].is_array();
        if !(message["content"].is_string() || has_parts || (has_calls && message["content"].is_null()))
            || (message["role"] == "assistant" && message["content"] == "" && !has_calls)
        {
            refuse(format!("Message {index} has no content."))?;
        }
    }
    Ok(())
}

/// Covers the instructions, the tools and the first `count` messages, as Anthropic's does.
pub fn signature(request: &Request, count: usize, issuer: u16) -> String {
    let mut hasher = DefaultHasher::new();
    (request.texts("system"), request.tools().to_string()).hash(&mut hasher);
    for message in &request.items()[..count] {
        let blocks = message["content"].as_array().cloned();
        for mut block in blocks.unwrap_or_else(|| vec![serde_json::json!({"type": "text", "text": message["content"]})])
        {
            block.as_object_mut().unwrap().remove("cache_control");
            block.to_string().hash(&mut hasher);
        }
    }
    format!("signed-by-{issuer}-{:x}", hasher.finish())
}

fn check_messages(request: &Request, issuer: u16) -> Result<(), Refusal> {
    if request.header("anthropic-version").is_empty() || !request.json()["max_tokens"].is_u64() {
        refuse("anthropic-version and max_tokens are required".into())?;
    }
    if String::from_utf8_lossy(&request.body).matches("\"cache_control\":").count() > 4 {
        refuse("A maximum of 4 blocks with cache_control may be provided.".into())?;
    }
    for (index, message) in request.items().iter().enumerate() {
        if message["role"] != ["user", "assistant"][index % 2] || message["content"] == serde_json::json!([]) {
            refuse(format!("messages.{index}: roles must alternate, and no content may be empty"))?;
        }
        for block in message["content"].as_array().into_iter().flatten() {
            let text = |key: &str| block[key].as_str().unwrap_or_default();
            match text("type") {
                "text" if text("text").trim().is_empty() => {
                    refuse(format!("messages.{index}: text content blocks must be non-empty"))?
                }
                "tool_use" if !text("id").chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) => {
                    refuse(format!("messages.{index}: tool_use.id should match '^[a-zA-Z0-9_-]+$'"))?
                }
                "thinking" if block.as_object().unwrap().len() > 3 => {
                    refuse(format!("messages.{index}: Extra inputs are not permitted"))?
                }
                "thinking" if text("signature") != signature(request, index, issuer) => {
                    refuse(format!("messages.{index}: The block is bound to a different conversation"))?
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn check_gigachat(request: &Request) -> Result<(), Refusal> {
    let invalid = |what: &str| Err(Refusal { status: 422, code: "", message: format!("Invalid params: {what}") });
    let (body, functions) = (request.json(), request.tools().to_string());
    if body.get("tools").is_some()
        || body["temperature"] == 0.0
        || (body["functions"].is_null() && !body["function_call"].is_null())
    {
        return invalid("tools, temperature or function_call");
    }
    if ["\"$ref\"", "\"anyOf\"", "\"oneOf\"", "\"allOf\"", "\"type\":["]
        .iter()
        .any(|construct| functions.contains(construct))
    {
        return invalid("a function's schema");
    }
    let is_name = |name: &str| {
        !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if !body["functions"].as_array().into_iter().flatten().all(|function| is_name(function["name"].as_str().unwrap())) {
        return invalid("a function's name");
    }
    for (index, message) in request.items().iter().enumerate() {
        let is_object =
            |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap()).is_ok_and(|json| json.is_object());
        let is_valid = match message["role"].as_str().unwrap() {
            "function" => {
                is_object(&message["content"]) && message["name"] == request.items()[index - 1]["function_call"]["name"]
            }
            role => ["system", "user", "assistant"].contains(&role) && message.get("functions_state_id").is_none(),
        };
        if !is_valid {
            return invalid(&format!("message {index}"));
        }
    }
    Ok(())
}
