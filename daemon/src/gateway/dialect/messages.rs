//! Serving Anthropic's Messages API.

use agentd_protocol::{
    entry::{Call, Usage},
    prompt::{Format, Image, ToolChoice},
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Block, Dialect, Stop, Writer, add_delta, chat, full_name, overlay, remove, unsupported_type};
use crate::{
    config::Api,
    gateway::{
        delivery::Outbox,
        draft::{Draft, Parts},
        error::ApiError,
        fields::{Fields, fill},
        memo, new_id,
    },
    provider::Model,
};

pub struct Messages;

impl Dialect for Messages {
    const API: Api = Api::Messages;
    type Writer = MessagesWriter;

    fn read(mut request: Fields, is_same_dialect: bool) -> Result<Draft, ApiError> {
        let mut draft = Draft::default();
        chat::require_messages(&request)?;
        draft.message("system", read_parts(&mut request, "system")?)?;
        request.each("messages", |message| read_message(&mut draft, message))?;
        request.each("tools", |mut tool| match tool.take::<String>("type")?.filter(|kind| kind != "custom") {
            None => draft.function(tool, "input_schema"),
            Some(kind) => {
                draft.omit(format!("tools.{kind}"));
                Ok(())
            }
        })?;

        let mut choice: Fields = request.or_default("tool_choice")?;
        draft.options.parallel_calls = choice.take::<bool>("disable_parallel_tool_use")?.map(|disable| !disable);
        draft.options.tool_choice = match choice.take::<String>("type")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(choice.require("name")?),
            Some(kind) => return Err(unsupported_type(kind).at("tool_choice")),
        };
        let mut output: Fields = request.or_default("output_config")?;
        let schema = output.or_default::<Fields>("format")?.take("schema")?;
        draft.options.format =
            schema.map(|schema| Format { name: "answer".into(), schema: Some(schema), strict: true });
        let effort = match (wants_thinking(&request), request.value("thinking")["budget_tokens"].as_u64()) {
            (false, _) => None,
            (true, Some(..4096)) => Some("low"),
            (true, Some(16_384..)) => Some("high"),
            (true, _) => Some("medium"),
        };
        draft.options.effort = output.take("effort")?.or(effort.map(String::from));
        draft.omit_rest("output_config", output);
        draft.options.max_output_tokens = request.take("max_tokens")?;
        draft.options.stop = request.or_default("stop_sequences")?;
        draft.take_rest(request, is_same_dialect)?;
        Ok(draft)
    }

    fn prepare_relay(request: &mut Fields, _: &Model) -> bool {
        let messages = request.0.get_mut("messages").and_then(Value::as_array_mut);
        let Some(messages) = messages.filter(|messages| !messages.is_empty()) else { return false };
        for blocks in messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut()) {
            blocks.retain(|block| !memo::is_ticket(&block["signature"]));
        }
        true
    }

    fn writer(request: &Fields, outbox: Outbox, model: &Model) -> MessagesWriter {
        MessagesWriter {
            outbox,
            model: full_name(model),
            wants_thinking: wants_thinking(request),
            message: Value::Null,
            blocks: Vec::new(),
            is_open: false,
        }
    }
}

fn wants_thinking(request: &Fields) -> bool {
    request.get("thinking")["type"].as_str().is_some_and(|kind| kind != "disabled")
}

fn read_message(draft: &mut Draft, mut message: Fields) -> Result<(), ApiError> {
    let role: String = message.require("role")?;
    let mut parts = Parts::default();
    message.each_part("content", |mut block| {
        match block.get("type").as_str().unwrap_or_default() {
            "thinking" | "redacted_thinking" => draft.reasoning(block.get("signature")),
            "tool_use" => {
                draft.message(&role, std::mem::take(&mut parts))?;
                let arguments = block.value("input").to_string();
                draft.call(Call { id: block.require("id")?, name: block.require("name")?, arguments }, None);
            }
            "tool_result" => {
                let mut result = read_parts(&mut block, "content")?;
                if block.get("is_error") == true {
                    result.text("[the call failed]".into());
                }
                draft.result(&block.require::<String>("tool_use_id")?, result)?;
            }
            _ => read_part(&mut parts, block)?,
        }
        Ok(())
    })?;
    draft.message(&role, parts)
}

fn read_parts(holder: &mut Fields, name: &str) -> Result<Parts, ApiError> {
    let mut parts = Parts::default();
    holder.each_part(name, |block| read_part(&mut parts, block))?;
    Ok(parts)
}

fn read_part(parts: &mut Parts, mut block: Fields) -> Result<(), ApiError> {
    let kind: String = block.require("type")?;
    let mut source = Fields::of(block.value("source")).unwrap_or_default();
    match (kind.as_str(), source.or_default::<String>("type")?.as_str()) {
        ("text", _) => parts.text(block.require("text")?),
        ("image", "url") => parts.image(source.require("url")?),
        ("image", _) => {
            let (media_type, data): (String, String) = (source.require("media_type")?, source.require("data")?);
            parts.image(Image::from_base64(&media_type, &data).url);
        }
        ("document", "text") => parts.text(source.require("data")?),
        (kind, _) => return Err(unsupported_type(kind)),
    }
    Ok(())
}

pub struct MessagesWriter {
    outbox: Outbox,
    model: String,
    /// Programs that did not ask for it take the first block for the answer.
    wants_thinking: bool,
    /// Null until it has started.
    message: Value,
    /// They fill only for a caller that wants no stream.
    blocks: Vec<Value>,
    is_open: bool,
}

#[derive(Serialize)]
struct Delta {
    r#type: &'static str,
    index: usize,
    delta: Value,
}

impl MessagesWriter {
    fn hides(&self, block: &Block) -> bool {
        matches!(block, Block::Reasoning { .. }) && !self.wants_thinking
    }

    fn delta(&mut self, delta: Value) {
        let event = Delta { r#type: "content_block_delta", index: self.blocks.len() - 1, delta };
        if self.outbox.is_streaming() {
            self.outbox.send_as(Some(event.r#type), &event)
        } else {
            self.add(json!(event))
        }
    }

    fn stop_block(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.relay(json!({"type": "content_block_stop", "index": self.blocks.len() - 1}));
        }
    }

    fn add(&mut self, mut event: Value) {
        let mut delta = remove(&mut event, "delta");
        if event["type"] == "message_delta" {
            overlay(&mut self.message["usage"], remove(&mut event, "usage"));
            remove(&mut event, "type");
            [delta, event].into_iter().for_each(|newer| overlay(&mut self.message, newer));
        } else if let Some(block) = event["index"].as_u64().and_then(|index| self.blocks.get_mut(index as usize)) {
            match remove(&mut delta, "citation") {
                Value::Null => add_delta(block, delta),
                citation => add_delta(block, json!({"citations": [citation]})),
            }
        }
    }
}

impl Writer for MessagesWriter {
    fn open(&mut self, block: &Block) {
        let start = match block {
            _ if self.hides(block) => return,
            Block::Text => json!({"type": "text", "text": ""}),
            Block::Reasoning { .. } => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Block::Call { id, name } => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
        };
        self.stop_block();
        self.relay(json!({"type": "content_block_start", "index": self.blocks.len(), "content_block": start}));
        self.is_open = true;
    }

    fn append(&mut self, block: &Block, piece: &str) {
        self.delta(match block {
            _ if piece.is_empty() || self.hides(block) => return,
            Block::Text => json!({"type": "text_delta", "text": piece}),
            Block::Reasoning { .. } => json!({"type": "thinking_delta", "thinking": piece}),
            Block::Call { .. } => json!({"type": "input_json_delta", "partial_json": piece}),
        });
    }

    fn close(&mut self, block: &Block, _: &str) {
        if let Block::Reasoning { ticket } = block
            && self.wants_thinking
        {
            self.delta(json!({"type": "signature_delta", "signature": ticket}));
        }
        self.stop_block();
    }

    fn whole_call(&mut self, block: &Block, arguments: &str) {
        self.open(block);
        self.append(block, &as_object(arguments).to_string());
        self.stop_block();
    }

    fn end(&mut self, stop: Stop, usage: Usage) {
        let reason = match stop {
            Stop::Answer => "end_turn",
            Stop::Calls => "tool_use",
            Stop::OutputLimit | Stop::StepLimit => "max_tokens",
            Stop::Filter => "refusal",
        };
        self.stop_block();
        self.relay(json!({"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": null}, "usage": {
            "input_tokens": usage.input_tokens.saturating_sub(usage.cached_tokens),
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }}));
    }

    fn relay(&mut self, mut event: Value) {
        if self.message.is_null() {
            self.message = json!({"model": self.model});
            fill(&mut self.message, remove(&mut event, "message"));
            let usage = json!({"input_tokens": 0, "output_tokens": 0});
            let rest = json!({"id": new_id("msg"), "type": "message", "role": "assistant", "content": [], "stop_reason": null, "usage": usage});
            fill(&mut self.message, rest);
            self.outbox.send(&json!({"type": "message_start", "message": self.message}));
        }
        match event["type"].as_str() {
            Some("message_start" | "message_stop") => return,
            Some("content_block_start") => self.blocks.push(event["content_block"].clone()),
            Some("message_delta") => fill(&mut event, json!({"usage": {"output_tokens": 0}})),
            _ => {}
        }
        if self.outbox.is_streaming() { self.outbox.send(&event) } else { self.add(event) }
    }

    fn finish(&mut self) -> Value {
        self.outbox.send(&json!({"type": "message_stop"}));
        for block in &mut self.blocks {
            if let Some(arguments) = remove(block, "partial_json").as_str().filter(|json| !json.is_empty()) {
                block["input"] = as_object(arguments);
            }
        }
        self.message["content"] = std::mem::take(&mut self.blocks).into();
        self.message.take()
    }

    fn fail(&mut self, error: &ApiError) {
        self.outbox.send(&error.for_anthropic());
    }
}

/// The input has to be an object. Arguments that are none fail the tool's schema, so the model hears of it.
fn as_object(arguments: &str) -> Value {
    serde_json::from_str::<Map<String, Value>>(arguments)
        .map_or_else(|_| json!({"INVALID_JSON": arguments}), Value::Object)
}
