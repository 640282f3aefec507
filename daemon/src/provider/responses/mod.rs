//! OpenAI's Responses API, used statelessly.

mod decode;
mod shell;

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply},
    prompt::{Format, Tool, ToolChoice},
};
use serde_json::{Map, Value, json};

pub use self::decode::decode_usage;
use super::{
    Failure, Kind, Message, Model, Prompt,
    dialect::{self, Decoder, Dialect},
};

const MIN_COMPACT_THRESHOLD: u64 = 1000;
const NAMESPACE: &str = "agentd";

pub(super) struct Responses;

impl Dialect for Responses {
    fn path(&self) -> &'static str {
        "responses"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let options = &prompt.options;
        let mut fields = json!({
            "stream": true,
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "max_output_tokens": options.max_output_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "text": options.format.as_ref().map(|format| json!({"format": text_format(format)})),
        });
        if !prompt.tools.is_empty() {
            fields["parallel_tool_calls"] = json!(options.parallel_calls);
            fields["tool_choice"] = match &options.tool_choice {
                ToolChoice::Auto => Value::Null,
                ToolChoice::Named(name) => json!({"type": "function", "name": name}),
                choice => json!(choice),
            };
        }
        if let Some(tokens) = prompt.compact_at {
            fields["context_management"] =
                json!([{"type": "compaction", "compact_threshold": tokens.max(MIN_COMPACT_THRESHOLD)}]);
        }
        request_with(fields, model, prompt)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<decode::ResponsesDecoder>::default()
    }

    /// llama-server calls a reply complete even where it has cut it.
    fn amend(&self, _: &Model, prompt: &Prompt, reply: &mut Reply) {
        if reply.usage.is_some_and(|usage| Some(usage.output_tokens) == prompt.options.max_output_tokens) {
            reply.cut = Some(Cut::OutputLimit);
        }
    }
}

pub(super) fn compact_request(model: &Model, prompt: &Prompt) -> Vec<u8> {
    request_with(json!({}), model, prompt)
}

/// All of the output is the new history, so every item is kept as it is.
pub(super) fn decode_compacted(response: &Value) -> Result<Reply, Failure> {
    let items = response["output"].as_array().into_iter().flatten().filter_map(Value::as_object);
    let parts: Vec<_> = items.map(|item| Part { content: Content::Opaque, state: item.clone() }).collect();
    if !parts.iter().any(|part| part.state.contains_key("encrypted_content")) {
        return Err(Failure::new(Kind::Rejected, "the answer holds no compaction item"));
    }
    Ok(Reply { parts, usage: decode_usage(&response["usage"]), ..Reply::default() })
}

fn text_format(Format { name, schema, strict }: &Format) -> Value {
    match schema {
        Some(schema) => json!({"type": "json_schema", "name": name, "schema": schema, "strict": strict}),
        None => json!({"type": "json_object"}),
    }
}

fn request_with(mut fields: Value, model: &Model, prompt: &Prompt) -> Vec<u8> {
    fields["model"] = json!(model.wire_name());
    fields["prompt_cache_key"] =
        json!(Some(&prompt.cache_key).filter(|key| model.quirks.cache_hints && !key.is_empty()));
    fields["instructions"] = json!(Some(prompt.instructions_text()).filter(|text| !text.is_empty()));
    fields["reasoning"] =
        json!(prompt.options.effort.as_ref().map(|effort| json!({"effort": effort, "summary": "auto"})));
    if !prompt.tools.is_empty() {
        let tools: Value = prompt.tools.iter().map(|tool| encode_tool(tool, model)).collect();
        fields["tools"] = match model.quirks.tool_namespace {
            true => {
                json!([{"type": "namespace", "name": NAMESPACE, "description": "Tools on the user's machine", "tools": tools}])
            }
            false => tools,
        };
    }
    dialect::request_body(fields, "input", model, prompt, |message, last_reply| encode(message, last_reply, model))
}

fn encode_tool(Tool { name, description, parameters }: &Tool, model: &Model) -> Value {
    if model.quirks.native_shell && name == shell::NAME {
        return json!({"type": "shell", "environment": {"type": "local"}});
    }
    // Left to itself, OpenAI makes a schema strict, and with that every parameter required.
    json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": false})
}

fn encode(message: &Message, last_reply: Option<&Reply>, model: &Model) -> Vec<Value> {
    let from_user = |part: Value| vec![json!({"type": "message", "role": "user", "content": [part]})];
    match message {
        Message::Instructions(_) => Vec::new(),
        Message::User(text) | Message::Note(text) => from_user(json!({"type": "input_text", "text": text})),
        Message::Image(image) => from_user(json!({"type": "input_image", "image_url": image.url, "detail": "auto"})),
        Message::Reply(reply) => encode_reply(reply, model),
        Message::Result { call_id, text } => {
            let action = last_reply.iter().flat_map(|reply| &reply.parts).find_map(|part| match &part.content {
                Content::Call(call) if call.id == *call_id && is_native(call, model) => {
                    Some(shell::action(call, &part.state))
                }
                _ => None,
            });
            vec![match action {
                Some(action) => shell::output(call_id, &action, text),
                None => json!({"type": "function_call_output", "call_id": call_id, "output": text}),
            }]
        }
    }
}

/// The server ties reasoning to the item after it, by id. So either all of a reply's reasoning goes
/// back with all the ids, or none of either.
fn encode_reply(reply: &Reply, model: &Model) -> Vec<Value> {
    let is_own = reply.issuer == model.issuer;
    let is_reasoning = |part: &Part| matches!(part.content, Content::Reasoning { .. });
    let can_go_back = |part: &Part| match &part.content {
        Content::Reasoning { .. } => {
            part.state.get("encrypted_content").and_then(Value::as_str).is_some_and(|blob| !blob.is_empty())
        }
        // An id names the kind of its item.
        Content::Call(call) => is_native(call, model) == part.state.contains_key("action"),
        _ => true,
    };
    let parts = &reply.parts[..reply.parts.iter().rposition(|part| !is_reasoning(part)).map_or(0, |last| last + 1)];
    let keeps_ids = is_own && parts.iter().all(can_go_back);

    let encode_part = |part: &Part| {
        let mut item = Value::Object(if is_own && can_go_back(part) { part.state.clone() } else { Map::new() });
        if !keeps_ids {
            item.as_object_mut()?.remove("id");
        }
        match &part.content {
            Content::Text { text } if keeps_ids || !text.is_empty() => {
                item["type"] = json!("message");
                item["role"] = json!("assistant");
                item["content"] = json!([{"type": "output_text", "text": text, "annotations": []}]);
            }
            Content::Call(call) if is_native(call, model) => {
                item["type"] = json!("shell_call");
                item["call_id"] = json!(call.id);
                item["action"] = shell::action(call, &part.state);
            }
            Content::Call(call) => {
                item["type"] = json!("function_call");
                item["call_id"] = json!(call.id);
                item["name"] = json!(call.name);
                item["arguments"] = json!(dialect::valid_arguments(call));
                if model.quirks.tool_namespace {
                    item["namespace"] = json!(NAMESPACE);
                }
            }
            Content::Reasoning { .. } | Content::Opaque if keeps_ids => {}
            Content::Compaction if is_own => {}
            _ => return None,
        }
        Some(item)
    };
    parts.iter().filter_map(encode_part).collect()
}

fn is_native(call: &Call, model: &Model) -> bool {
    model.quirks.native_shell && call.name == shell::NAME
}
