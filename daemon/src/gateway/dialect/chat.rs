//! Serving Chat Completions.

use std::collections::{BTreeMap, HashSet};

use agentd_protocol::{
    entry::{Call, Usage},
    prompt::{Format, ToolChoice},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Block, Dialect, Stop, Writer, add_delta, custom, full_name, overlay, remove, unsupported_type};
use crate::{
    config::Api,
    gateway::{
        delivery::Outbox,
        draft::{Draft, Parts},
        error::ApiError,
        fields::{Fields, elements, fill, missing},
        new_id, now,
    },
    provider::Model,
};

pub struct Chat;

impl Dialect for Chat {
    const API: Api = Api::Chat;
    type Writer = ChatWriter;

    fn read(mut request: Fields, is_same_dialect: bool) -> Result<Draft, ApiError> {
        let mut draft = Draft::default();
        require_messages(&request)?;
        request.each("messages", |message| read_message(&mut draft, message))?;
        request.each("tools", |mut tool| {
            match tool.require::<String>("type")?.as_str() {
                "function" => {
                    draft.function(tool.object("function")?.ok_or_else(|| missing("function"))?, "parameters")?
                }
                "custom" => draft.tools.push(custom::tool(tool.require("custom")?)?),
                kind => draft.omit(format!("tools.{kind}")),
            }
            Ok(())
        })?;
        let choice = request.value("tool_choice");
        let named = ["function", "custom"].iter().find_map(|kind| choice[kind]["name"].as_str());
        draft.options.tool_choice = tool_choice(&choice, named)?;
        draft.options.format = match request.take::<Fields>("response_format")? {
            Some(mut format) => {
                let schema = format.or_default("json_schema")?;
                read_format(&format.require::<String>("type")?, schema).map_err(|error| error.at("response_format"))?
            }
            None => None,
        };
        draft.options.effort = request.take("reasoning_effort")?;
        draft.options.max_output_tokens = request.take("max_completion_tokens")?.or(request.take("max_tokens")?);
        draft.options.stop = match request.get("stop") {
            Value::String(_) => vec![request.require("stop")?],
            _ => request.or_default("stop")?,
        };
        request.0.remove("stream_options");
        draft.take_rest(request, is_same_dialect)?;
        Ok(draft)
    }

    fn prepare_relay(request: &mut Fields, model: &Model) -> bool {
        let messages = elements(request.get("messages"));
        // Only OpenAI's own server is sure to know these two.
        let is_new = messages.iter().any(|message| message["role"] == "developer")
            || !request.get("max_completion_tokens").is_null();
        let is_old = !request.get("max_tokens").is_null();
        if messages.is_empty() || if model.quirks.max_completion_tokens { is_old } else { is_new } {
            return false;
        }
        let mut options = json!({"include_usage": true});
        fill(&mut options, request.value("stream_options"));
        request.0.insert("stream_options".into(), options);
        true
    }

    fn writer(request: &Fields, outbox: Outbox, model: &Model) -> ChatWriter {
        let customs = elements(request.get("tools")).iter().filter_map(|tool| tool["custom"]["name"].as_str());
        ChatWriter {
            outbox,
            wants_usage: request.get("stream_options")["include_usage"] == true,
            customs: customs.map(String::from).collect(),
            head: Head {
                id: new_id("chatcmpl"),
                object: "chat.completion.chunk",
                created: now(),
                model: full_name(model),
            },
            has_role: false,
            calls: 0,
            whole: json!({}),
            choices: BTreeMap::new(),
        }
    }
}

pub(super) fn require_messages(request: &Fields) -> Result<(), ApiError> {
    let empty = || ApiError::invalid("expected an array of at least one message").at("messages");
    elements(request.get("messages")).first().map(drop).ok_or_else(empty)
}

/// Both of OpenAI's dialects spell it so, apart from where the name stands.
pub(super) fn tool_choice(choice: &Value, named: Option<&str>) -> Result<ToolChoice, ApiError> {
    match (choice.as_str(), named) {
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        _ => Err(ApiError::unsupported("this choice").at("tool_choice")),
    }
}

pub(super) fn read_format(kind: &str, mut fields: Fields) -> Result<Option<Format>, ApiError> {
    let name = fields.take("name")?.unwrap_or_else(|| "answer".into());
    match kind {
        "text" => Ok(None),
        "json_object" => Ok(Some(Format { name, schema: None, strict: false })),
        "json_schema" => {
            Ok(Some(Format { name, schema: fields.take("schema")?, strict: fields.or_default("strict")? }))
        }
        _ => Err(unsupported_type(kind)),
    }
}

fn read_message(draft: &mut Draft, mut message: Fields) -> Result<(), ApiError> {
    let role: String = message.require("role")?;
    let mut parts = Parts::default();
    message.each_part("content", |mut part| {
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => parts.text(part.require(kind)?),
            "image_url" if part.get("image_url").is_string() => parts.image(part.require("image_url")?),
            "image_url" => parts.image(part.require::<Fields>("image_url")?.require("url")?),
            "file" => {
                let mut file: Fields = part.require("file")?;
                parts.file(file.take("filename")?, &file.require::<String>("file_data")?)?;
            }
            kind => return Err(unsupported_type(kind)),
        }
        Ok(())
    })?;
    if role == "tool" {
        return draft.result(&message.require::<String>("tool_call_id")?, parts);
    }
    if let Some(name) = ["function_call", "audio"].into_iter().find(|name| !message.get(name).is_null()) {
        return Err(ApiError::unsupported("this field").at(name));
    }
    message.take("refusal")?.into_iter().for_each(|refusal| parts.text(refusal));
    draft.message(&role, parts)?;
    message.each("tool_calls", |mut call| {
        let (name, arguments) = match call.take::<Fields>("custom")? {
            Some(mut custom) => (custom.require("name")?, custom::arguments(&custom.require::<String>("input")?)),
            None => {
                let mut function: Fields = call.require("function")?;
                (function.require("name")?, function.or_default("arguments")?)
            }
        };
        draft.call(Call { id: call.require("id")?, name, arguments }, None);
        Ok(())
    })
}

pub struct ChatWriter {
    outbox: Outbox,
    wants_usage: bool,
    customs: HashSet<String>,
    head: Head,
    has_role: bool,
    calls: usize,
    /// The sum of the chunks, apart from their choices.
    whole: Value,
    /// By their index, each with its calls by theirs.
    choices: BTreeMap<u64, (Value, BTreeMap<u64, Value>)>,
}

/// The fields that are the gateway's, whatever a provider says.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

#[derive(Serialize)]
struct Chunk<'a, C> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [C],
    #[serde(flatten)]
    rest: Option<&'a Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: u8,
    delta: Value,
    finish_reason: Option<&'a str>,
}

impl ChatWriter {
    fn delta(&mut self, mut delta: Value, finish_reason: Option<&str>) {
        if !std::mem::replace(&mut self.has_role, true) {
            delta["role"] = "assistant".into();
        }
        let choices = &[Choice { index: 0, delta, finish_reason }];
        match self.outbox.is_streaming() {
            true => self.outbox.send_as(None, &Chunk { head: &self.head, choices, rest: None }),
            false => self.add(json!({"choices": choices})),
        }
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(block, Block::Call { name, .. } if self.customs.contains(name))
    }

    fn start_call(&mut self, id: &str, kind: &str, call: Value) {
        self.calls += 1;
        self.delta(json!({"tool_calls": [{"index": self.calls - 1, "id": id, "type": kind, kind: call}]}), None);
    }

    fn add(&mut self, mut chunk: Value) {
        if let Value::Array(choices) = remove(&mut chunk, "choices") {
            for mut choice in choices {
                let start = || (json!({"message": {"role": "assistant", "content": null}}), BTreeMap::new());
                let (sum, calls) = self.choices.entry(choice["index"].as_u64().unwrap_or(0)).or_insert_with(start);
                let mut delta = remove(&mut choice, "delta");
                for mut call in elements(&remove(&mut delta, "tool_calls")).iter().cloned() {
                    add_delta(calls.entry(remove(&mut call, "index").as_u64().unwrap_or(0)).or_default(), call);
                }
                add_delta(&mut sum["message"], delta);
                add_delta(&mut sum["logprobs"], remove(&mut choice, "logprobs"));
                overlay(sum, choice);
            }
        }
        overlay(&mut self.whole, chunk);
    }
}

impl Writer for ChatWriter {
    fn open(&mut self, block: &Block) {
        if let Block::Call { id, name } = block
            && !self.is_custom(block)
        {
            self.start_call(id, "function", json!({"name": name, "arguments": ""}));
        }
    }

    fn append(&mut self, block: &Block, piece: &str) {
        let delta = match block {
            _ if piece.is_empty() || self.is_custom(block) => return,
            Block::Text => json!({"content": piece}),
            Block::Reasoning { .. } => json!({"reasoning_content": piece}),
            Block::Call { .. } => json!({"tool_calls": [{"index": self.calls - 1, "function": {"arguments": piece}}]}),
        };
        self.delta(delta, None);
    }

    fn close(&mut self, block: &Block, whole: &str) {
        if let Block::Call { id, name } = block
            && self.is_custom(block)
        {
            self.start_call(id, "custom", json!({"name": name, "input": custom::input(whole)}));
        }
    }

    fn end(&mut self, stop: Stop, usage: Usage) {
        let reason = match stop {
            Stop::Answer => "stop",
            Stop::Calls => "tool_calls",
            Stop::OutputLimit | Stop::StepLimit => "length",
            Stop::Filter => "content_filter",
        };
        self.delta(json!({}), Some(reason));
        self.relay(json!({"choices": [], "usage": {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }}));
    }

    fn relay(&mut self, mut chunk: Value) {
        if let Some(usage) = chunk.get_mut("usage").filter(|usage| usage.is_object()) {
            let [input, output] = ["prompt_tokens", "completion_tokens"].map(|name| usage[name].as_u64().unwrap_or(0));
            let total = input.saturating_add(output);
            fill(usage, json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total}));
        }
        if !self.outbox.is_streaming() {
            return self.add(chunk);
        }
        let [choices, ..] = ["choices", "id", "object", "created", "model"].map(|name| remove(&mut chunk, name));
        let choices = elements(&choices);
        if self.wants_usage || !choices.is_empty() {
            self.outbox.send_as(None, &Chunk { head: &self.head, choices, rest: Some(&chunk) });
        }
    }

    fn finish(&mut self) -> Value {
        self.outbox.send_done();
        let choices = std::mem::take(&mut self.choices).into_iter().map(|(index, (mut choice, calls))| {
            if !calls.is_empty() {
                choice["message"]["tool_calls"] = calls.into_values().collect();
            }
            fill(&mut choice, json!({"index": index, "finish_reason": "stop"}));
            choice
        });
        self.whole["choices"] = choices.collect();
        overlay(&mut self.whole, json!(self.head));
        self.whole["object"] = "chat.completion".into();
        self.whole.take()
    }

    fn fail(&mut self, error: &ApiError) {
        self.outbox.send(&error.for_openai());
    }
}
