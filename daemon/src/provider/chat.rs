//! Chat Completions: the plain subset on the way out, and every known variant on the way in.

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
    prompt::{Format, ToolChoice},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    Failure, Message, Model, Observer, Prompt,
    dialect::{self, Decoder, Dialect, Flow, Text},
};

/// In a reasoning part's state: the field that its text came in, and must go back in.
const FIELD: &str = "field";
const DETAILS: &str = "reasoning_details";
/// On a call: Gemini's signature.
const SIGNATURE: &str = "extra_content";

pub struct Chat;

impl Dialect for Chat {
    fn path(&self) -> &'static str {
        "chat/completions"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let options = &prompt.options;
        let mut fields = json!({
            "model": model.wire_name(),
            "stream": true,
            "stream_options": {"include_usage": true},
            "reasoning_effort": options.effort,
            "response_format": options.format.as_ref().map(response_format),
            "temperature": options.temperature,
            "top_p": options.top_p,
            "stop": dialect::unless_empty(&options.stop),
        });
        let limit = if model.quirks.max_completion_tokens { "max_completion_tokens" } else { "max_tokens" };
        fields[limit] = json!(options.max_output_tokens);
        if !prompt.tools.is_empty() {
            fields["tools"] = prompt.tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect();
            fields["parallel_tool_calls"] = json!(options.parallel_calls);
            fields["tool_choice"] = match &options.tool_choice {
                ToolChoice::Auto => Value::Null,
                ToolChoice::Named(name) => json!({"type": "function", "function": {"name": name}}),
                choice => json!(choice),
            };
        }
        dialect::request_body(fields, "messages", model, prompt, |message, _| Vec::from_iter(encode(message, model)))
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<ChatDecoder>::default()
    }
}

fn response_format(Format { name, schema, strict }: &Format) -> Value {
    match schema {
        Some(schema) => {
            json!({"type": "json_schema", "json_schema": {"name": name, "schema": schema, "strict": strict}})
        }
        None => json!({"type": "json_object"}),
    }
}

fn encode(message: &Message, model: &Model) -> Option<Value> {
    Some(match message {
        Message::Instructions(text) if text.is_empty() => return None,
        Message::Instructions(text) => json!({"role": "system", "content": text}),
        Message::User(text) | Message::Note(text) => json!({"role": "user", "content": text}),
        Message::Result { call_id, text } => {
            json!({"role": "tool", "tool_call_id": wire_id(call_id, model), "content": text})
        }
        Message::Image(image) => json!({"role": "user", "content": [{"type": "image_url", "image_url": image}]}),
        Message::Reply(reply) => return encode_reply(reply, model),
    })
}

fn encode_reply(reply: &Reply, model: &Model) -> Option<Value> {
    let is_own = reply.issuer == model.issuer;
    let mut message = json!({"role": "assistant", "content": reply.text()});
    if model.quirks.echo_reasoning {
        message["reasoning_content"] = json!("");
    }
    let mut calls = Vec::new();
    for part in &reply.parts {
        match &part.content {
            Content::Call(call) => {
                let mut encoded = Value::Object(if is_own { part.state.clone() } else { Map::new() });
                encoded["id"] = json!(wire_id(&call.id, model));
                encoded["type"] = json!("function");
                encoded["function"] = json!({"name": call.name, "arguments": dialect::valid_arguments(call)});
                if model.quirks.thought_signatures && calls.is_empty() && encoded.get(SIGNATURE).is_none() {
                    encoded[SIGNATURE] = json!({"google": {"thought_signature": "skip_thought_signature_validator"}});
                }
                calls.push(encoded);
            }
            Content::Reasoning { text } if is_own => {
                if let Some(field) = part.state.get(FIELD).and_then(Value::as_str) {
                    message[field] = json!(text);
                }
                if let Some(details) = part.state.get(DETAILS) {
                    message[DETAILS] = details.clone();
                }
            }
            _ => {}
        }
    }
    if calls.is_empty() {
        // Servers refuse an empty assistant message.
        return (message["content"] != "").then_some(message);
    }
    message["tool_calls"] = calls.into();
    Some(message)
}

fn wire_id<'a>(id: &'a str, model: &Model) -> std::borrow::Cow<'a, str> {
    let is_short = |id: &str| id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    // OpenAI refuses one of more than 40 characters, which other providers do give.
    dialect::call_id(id, |id| if model.quirks.short_call_ids { is_short(id) } else { id.len() <= 40 })
}

#[derive(Default)]
struct ChatDecoder {
    text: String,
    reasoning: String,
    reasoning_state: Map<String, Value>,
    calls: Vec<PendingCall>,
    usage: Option<Usage>,
    finish_reason: Option<String>,
    saw_done: bool,
}

#[derive(Default)]
struct PendingCall {
    index: Option<u64>,
    call: Call,
    state: Map<String, Value>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Value>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<String>,
    usage: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<Text<'a>>,
    refusal: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<CallDelta>>,
}

#[derive(Deserialize)]
struct CallDelta {
    index: Option<u64>,
    id: Option<String>,
    #[serde(default)]
    function: Value,
    extra_content: Option<Value>,
}

impl Decoder for ChatDecoder {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure> {
        if data == "[DONE]" {
            self.saw_done = true;
            return Ok(Flow::Done);
        }
        let mut spare = String::new();
        let chunk: Chunk<'_> = dialect::parse_event(data, &mut spare)?;
        if let Some(error) = chunk.error {
            return Err(Failure::from_event(&json!({"error": error})));
        }
        let mut usage = chunk.usage;
        if let Some(choice) = chunk.choices.into_iter().flatten().next() {
            usage = usage.or(choice.usage);
            let finish_reason = choice.finish_reason.filter(|reason| !reason.is_empty());
            // Some servers send the last chunk twice, calls and all.
            let is_repeat =
                finish_reason.is_some() && self.finish_reason.is_some() && self.repeats(choice.delta.as_ref());
            // A filter's stock answer is not the model's text.
            if !is_repeat && finish_reason.as_deref() != Some("content_filter") {
                self.add(choice.delta.unwrap_or_default(), observer);
            }
            self.finish_reason = finish_reason.or(self.finish_reason.take());
        }
        self.usage = usage.as_ref().and_then(decode_usage).or(self.usage);
        Ok(Flow::More)
    }

    fn usage(&self) -> Option<Usage> {
        self.usage
    }

    fn finish(self: Box<Self>) -> Result<Reply, Failure> {
        let cut = match self.finish_reason.as_deref() {
            None if !self.saw_done => return Err(Failure::unfinished()),
            Some("content_filter") => return Err(Failure::filtered()),
            Some("error") => return Err(Failure::transient("the reply ended with an error")),
            Some("tool_calls") if self.calls.is_empty() => return Err(Failure::no_call()),
            Some("model_context_window_exceeded") => return Err(Failure::window_exceeded()),
            Some("length") => Some(Cut::OutputLimit),
            _ => None,
        };
        let mut parts = Vec::new();
        if !self.reasoning_state.is_empty() {
            parts.push(Part { content: Content::Reasoning { text: self.reasoning }, state: self.reasoning_state });
        }
        if !self.text.is_empty() {
            parts.push(Content::Text { text: self.text }.into());
        }
        parts.extend(
            self.calls.into_iter().map(|pending| Part { content: Content::Call(pending.call), state: pending.state }),
        );
        Ok(Reply { parts, cut, ..Reply::default() })
    }
}

impl ChatDecoder {
    fn add(&mut self, delta: Delta<'_>, observer: &mut dyn Observer) {
        // Some hosts send the same reasoning in both fields.
        let fields = [("reasoning_content", &delta.reasoning_content), ("reasoning", &delta.reasoning)];
        if let Some((field, text)) =
            fields.into_iter().map(|(field, text)| (field, Text::or_empty(text))).find(|(_, text)| !text.is_empty())
        {
            if !self.reasoning_state.contains_key(FIELD) {
                self.reasoning_state.insert(FIELD.into(), field.into());
            }
            self.reasoning.push_str(text);
            observer.delta(Source::Reasoning, text);
        }
        if let Some(details) = delta.reasoning_details.filter(|details| !details.is_empty())
            && let Value::Array(all) = self.reasoning_state.entry(DETAILS).or_insert_with(|| json!([]))
        {
            all.extend(details);
        }
        for text in [&delta.content, &delta.refusal].into_iter().map(Text::or_empty).filter(|text| !text.is_empty()) {
            self.text.push_str(text);
            observer.delta(Source::Text, text);
        }
        delta.tool_calls.into_iter().flatten().for_each(|call| self.add_call(call, observer));
    }

    fn add_call(&mut self, mut delta: CallDelta, observer: &mut dyn Observer) {
        let id = delta.id.unwrap_or_default();
        let name = delta.function["name"].as_str().unwrap_or_default().to_owned();
        let arguments =
            delta.function.get_mut("arguments").map(Value::take).map(dialect::arguments_text).unwrap_or_default();

        // Indexes may all be 0 or absent, and so may ids. A new id starts a call, and so do a name
        // and fresh arguments once the last ones are whole.
        let continued = self.calls.iter().rposition(|pending| {
            (delta.index.is_none() || pending.index == delta.index)
                && (id.is_empty() || pending.call.id.is_empty() || pending.call.id == id)
        });
        let starts_anew = |call: &Call| {
            let has_more = !arguments.trim().is_empty() || name != call.name || !(id.is_empty() || id == call.id);
            // Some servers repeat the name with every fragment, so the cheap test comes first.
            let is_whole = || {
                call.arguments.trim_end().ends_with('}')
                    && serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_ok()
            };
            !name.is_empty() && has_more && is_whole()
        };
        let position = continued.filter(|position| !starts_anew(&self.calls[*position].call)).unwrap_or_else(|| {
            self.calls.push(PendingCall { index: delta.index, ..PendingCall::default() });
            self.calls.len() - 1
        });
        let pending = &mut self.calls[position];
        for (field, value) in [(&mut pending.call.id, id), (&mut pending.call.name, name)] {
            if field.is_empty() {
                *field = value;
            }
        }
        pending.call.arguments.push_str(&arguments);
        observer.call(position, &pending.call.id, &pending.call.name, &arguments);
        pending.state.extend(delta.extra_content.map(|signature| (SIGNATURE.to_owned(), signature)));
    }

    /// Whether a further finishing chunk brings no call that is not known already.
    fn repeats(&self, delta: Option<&Delta<'_>>) -> bool {
        let is_known = |id: &str| id.is_empty() || self.calls.iter().any(|pending| pending.call.id == id);
        delta
            .and_then(|delta| delta.tool_calls.as_ref())
            .into_iter()
            .flatten()
            .all(|call| is_known(call.id.as_deref().unwrap_or_default()))
    }
}

fn decode_usage(usage: &Value) -> Option<Usage> {
    let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().or(usage["prompt_cache_hit_tokens"].as_u64());
    Some(Usage {
        input_tokens: usage["prompt_tokens"].as_u64()?,
        cached_tokens: cached.unwrap_or(0),
        output_tokens: usage["completion_tokens"].as_u64().unwrap_or(0),
        reasoning_tokens: usage["completion_tokens_details"]["reasoning_tokens"].as_u64().unwrap_or(0),
    })
}
