//! Anthropic's Messages API.

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
    prompt::ToolChoice,
};
use blake3::Hasher;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Failure, Message, Model, Observer, Prompt,
    dialect::{self, Decoder, Dialect, Flow, Text},
};

/// The API demands a limit, and every model allows this one.
const DEFAULT_MAX_TOKENS: u64 = 8192;

/// In a thinking block's state: a hash of all that came before it. Its signature covers the same, so the
/// block goes back only while that is unchanged, whether by a compaction, a stub or another tool.
const BOUND_TO: &str = "bound_to";

pub struct Messages;

impl Dialect for Messages {
    fn path(&self) -> &'static str {
        "messages"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let mut body = dialect::open_array(fields(model, prompt), prompt, "messages");
        let mut open_role = "";
        walk(model, prompt, |role, blocks| {
            if role != open_role {
                close_message(&mut body, open_role);
                body.extend_from_slice(format!("{{\"role\":\"{role}\",\"content\":[").as_bytes());
                open_role = role;
            }
            body.extend_from_slice(blocks);
        });
        close_message(&mut body, open_role);
        dialect::close_array(body)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<MessagesDecoder>::default()
    }

    fn amend(&self, model: &Model, prompt: &Prompt, reply: &mut Reply) {
        let mut thinking = reply.parts.iter_mut().filter(|part| is_thinking(part)).peekable();
        if thinking.peek().is_some() {
            let prefix = walk(model, prompt, |_, _| {});
            thinking.for_each(|part| drop(part.state.insert(BOUND_TO.into(), prefix.as_str().into())));
        }
    }
}

fn fields(model: &Model, prompt: &Prompt) -> Value {
    let options = &prompt.options;
    let cache_mark = model.quirks.cache_hints.then(|| json!({"type": "ephemeral"}));
    let mut fields = json!({
        "model": model.wire_name(),
        "stream": true,
        "max_tokens": options.max_output_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
        "temperature": options.temperature,
        "top_p": options.top_p,
        "stop_sequences": dialect::unless_empty(&options.stop),
        // This one moves with the conversation. The one on the instructions outlasts a compaction.
        "cache_control": cache_mark,
    });
    if !prompt.instructions_text().trim().is_empty() {
        let block = json!({"type": "text", "text": prompt.instructions_text(), "cache_control": cache_mark});
        fields["system"] = json!([dialect::without_nulls(block)]);
    }
    if !prompt.tools.is_empty() {
        let tools = prompt.tools.iter();
        fields["tools"] = tools
            .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}))
            .collect();
        fields["tool_choice"] = match &options.tool_choice {
            ToolChoice::Auto => json!({"type": "auto"}),
            ToolChoice::None => json!({"type": "none"}),
            ToolChoice::Required => json!({"type": "any"}),
            ToolChoice::Named(name) => json!({"type": "tool", "name": name}),
        };
        if options.parallel_calls == Some(false) && options.tool_choice != ToolChoice::None {
            fields["tool_choice"]["disable_parallel_tool_use"] = json!(true);
        }
    }
    match options.effort.as_deref() {
        None => {}
        Some("none") => fields["thinking"] = json!({"type": "disabled"}),
        Some(effort) => {
            fields["thinking"] = json!({"type": "adaptive"});
            fields["output_config"]["effort"] = json!(if effort == "minimal" { "low" } else { effort });
        }
    }
    if let Some(format) = &options.format {
        let schema = format.schema.clone().unwrap_or(json!({"type": "object"}));
        fields["output_config"]["format"] = json!({"type": "json_schema", "schema": schema});
    }
    fields
}

/// Hands each item's role and encoded blocks to `write`, and returns the hash of the whole prompt.
fn walk(model: &Model, prompt: &Prompt, mut write: impl FnMut(&'static str, &[u8])) -> String {
    let name_of = |hasher: &Hasher| hasher.finalize().to_hex()[..16].to_owned();
    let mut prefix = Hasher::new();
    for item in [&prompt.instructions, prompt.tools.item()] {
        prefix.update(item.encoded(model.encoding, false, |message| encode(message, false)).hash().as_bytes());
    }
    for item in &prompt.items {
        let (role, keeps_thinking) = match &item.message {
            Message::Reply(reply) => {
                let bound_to = reply.parts.iter().find_map(|part| part.state.get(BOUND_TO));
                ("assistant", reply.issuer == model.issuer && bound_to.is_none_or(|hash| *hash == name_of(&prefix)))
            }
            _ => ("user", false),
        };
        let encoded = item.encoded(model.encoding, keeps_thinking, |message| encode(message, keeps_thinking));
        if !encoded.bytes.is_empty() {
            prefix.update(encoded.hash().as_bytes());
            write(role, &encoded.bytes);
        }
    }
    name_of(&prefix)
}

fn close_message(body: &mut Vec<u8>, role: &str) {
    if !role.is_empty() {
        body.pop();
        body.extend_from_slice(b"]},");
    }
}

fn encode(message: &Message, keeps_thinking: bool) -> Vec<Value> {
    // The API refuses a text block with nothing in it.
    let text_block = |text: &str| (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}));
    let is_taken = |id: &str| id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let call_id = |id: &str| dialect::call_id(id, is_taken).into_owned();
    let reply = match message {
        Message::Instructions(text) | Message::User(text) | Message::Note(text) => {
            return Vec::from_iter(text_block(text));
        }
        Message::Result { call_id: id, text } => {
            return vec![json!({"type": "tool_result", "tool_use_id": call_id(id), "content": text})];
        }
        Message::Image(image) => {
            let source = match image.base64() {
                Some((media_type, data)) => json!({"type": "base64", "media_type": media_type, "data": data}),
                None => json!({"type": "url", "url": image.url}),
            };
            return vec![json!({"type": "image", "source": source})];
        }
        Message::Reply(reply) => reply,
    };
    // Thinking that led to nothing cannot end a message.
    let parts = &reply.parts[..reply.parts.iter().rposition(|part| !is_thinking(part)).map_or(0, |last| last + 1)];
    let encode_part = |part: &Part| match &part.content {
        Content::Text { text } => text_block(text),
        Content::Call(call) => Some(
            json!({"type": "tool_use", "id": call_id(&call.id), "name": call.name, "input": dialect::arguments_object(call)}),
        ),
        Content::Reasoning { text } if keeps_thinking => match (part.state.get("signature"), part.state.get("data")) {
            (Some(signature), _) => Some(json!({"type": "thinking", "thinking": text, "signature": signature})),
            (_, data) => data.map(|data| json!({"type": "redacted_thinking", "data": data})),
        },
        Content::Opaque if keeps_thinking => Some(Value::Object(part.state.clone())),
        _ => None,
    };
    parts.iter().filter_map(encode_part).collect()
}

fn is_thinking(part: &Part) -> bool {
    matches!(part.content, Content::Reasoning { .. })
}

#[derive(Default)]
struct MessagesDecoder {
    blocks: Vec<Block>,
    usage: Map<String, Value>,
    stop_reason: Option<String>,
}

struct Block {
    index: Option<u64>,
    /// As it was announced, and its signature.
    start: Value,
    /// Its text, its thinking or the JSON of its input, so far.
    body: String,
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    index: Option<u64>,
    delta: Option<Delta<'a>>,
    content_block: Option<Value>,
    #[serde(default)]
    message: Value,
    #[serde(default)]
    usage: Value,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    thinking: Option<Text<'a>>,
    partial_json: Option<Text<'a>>,
    signature: Option<String>,
    stop_reason: Option<String>,
}

impl Decoder for MessagesDecoder {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure> {
        let mut spare = String::new();
        let event: Event<'_> = dialect::parse_event(data, &mut spare)?;
        if let Some(error) = event.error {
            return Err(Failure::from_event(&json!({"error": error})));
        }
        let usage = [&event.message["usage"], &event.usage].into_iter().filter_map(Value::as_object).flatten();
        self.usage.extend(usage.filter(|(_, count)| count.is_u64()).map(|(key, count)| (key.clone(), count.clone())));
        let delta = event.delta.unwrap_or_default();
        match Text::or_empty(&event.kind) {
            "content_block_start" => {
                if let Some(start) = event.content_block.filter(Value::is_object) {
                    let text = ["text", "thinking"].map(|key| start[key].as_str().unwrap_or_default()).concat();
                    self.blocks.push(Block { index: event.index, start, body: String::new() });
                    self.add(self.blocks.len() - 1, &text, observer);
                }
            }
            "content_block_delta" => {
                if let Some(position) = self.blocks.iter().rposition(|block| block.index == event.index) {
                    if let Some(more) = &delta.signature {
                        let signature = &mut self.blocks[position].start["signature"];
                        *signature = [signature.as_str().unwrap_or_default(), more].concat().into();
                    }
                    self.add(position, Text::or_empty(&delta.text.or(delta.thinking).or(delta.partial_json)), observer);
                }
            }
            "message_delta" => self.stop_reason = delta.stop_reason.or(self.stop_reason.take()),
            "message_stop" => return Ok(Flow::Done),
            "ping" => return Ok(Flow::Idle),
            _ => {}
        }
        Ok(Flow::More)
    }

    fn usage(&self) -> Option<Usage> {
        decode_usage(&Value::Object(self.usage.clone()))
    }

    fn finish(self: Box<Self>) -> Result<Reply, Failure> {
        let cut = match self.stop_reason.as_deref().ok_or_else(Failure::unfinished)? {
            "refusal" => return Err(Failure::filtered()),
            "model_context_window_exceeded" => return Err(Failure::window_exceeded()),
            "tool_use" if !self.blocks.iter().any(Block::is_call) => return Err(Failure::no_call()),
            "max_tokens" | "pause_turn" => Some(Cut::OutputLimit),
            _ => None,
        };
        Ok(Reply { parts: self.blocks.into_iter().filter_map(Block::into_part).collect(), cut, ..Reply::default() })
    }
}

impl MessagesDecoder {
    fn add(&mut self, position: usize, more: &str, observer: &mut dyn Observer) {
        self.blocks[position].body.push_str(more);
        let text = |field| self.blocks[position].start[field].as_str().unwrap_or_default();
        match text("type") {
            "text" => observer.delta(Source::Text, more),
            "thinking" => observer.delta(Source::Reasoning, more),
            "tool_use" => {
                let index = self.blocks[..position].iter().filter(|block| block.is_call()).count();
                observer.call(index, text("id"), text("name"), more);
            }
            _ => {}
        }
    }
}

impl Block {
    fn is_call(&self) -> bool {
        self.start["type"] == "tool_use"
    }

    /// Takes what any provider can read out of it. The rest stays as its state.
    fn into_part(self) -> Option<Part> {
        let Self { start: Value::Object(mut state), body, .. } = self else { return None };
        let kind = state.get("type")?.as_str()?.to_owned();
        let mut take = |key| dialect::arguments_text(state.remove(key).unwrap_or_default());
        Some(match kind.as_str() {
            "text" => Content::Text { text: body }.into(),
            "tool_use" => {
                let arguments = if body.is_empty() { take("input") } else { body };
                Content::Call(Call { id: take("id"), name: take("name"), arguments }).into()
            }
            "thinking" | "redacted_thinking" => {
                state.remove("thinking");
                Part { content: Content::Reasoning { text: body }, state }
            }
            _ => {
                state.extend(serde_json::from_str(&body).ok().map(|input| ("input".into(), input)));
                Part { content: Content::Opaque, state }
            }
        })
    }
}

/// Here the cached tokens are not part of `input_tokens`.
fn decode_usage(usage: &Value) -> Option<Usage> {
    let [cached_tokens, written, output_tokens] =
        ["cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"]
            .map(|key| usage[key].as_u64().unwrap_or(0));
    let input_tokens = usage["input_tokens"].as_u64()?.saturating_add(cached_tokens).saturating_add(written);
    Some(Usage { input_tokens, cached_tokens, output_tokens, reasoning_tokens: 0 })
}
