//! Ollama's native chat. Its `/v1` cannot be given a window, and cuts a long prompt without a word.

mod library;
mod server;

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
    prompt::{Options, ToolChoice},
};
use serde_json::{Value, json};

pub use self::{
    library::Import,
    server::{Lease, Server},
};
use super::{
    Failure, Message, Model, Observer, Prompt,
    dialect::{self, Decoder, Dialect, Flow},
};

pub struct Ollama;

impl Dialect for Ollama {
    fn path(&self) -> &'static str {
        "api/chat"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let mut fields = json!({"model": model.name, "stream": true, "truncate": false, "shift": false});
        let options = &prompt.options;
        fields["options"] = model_options(model, options);
        fields["think"] = json!(options.effort.as_ref().map(|effort| effort != "none"));
        fields["format"] = json!(options.format.as_ref().map(|format| format.schema.clone().unwrap_or(json!("json"))));
        // It has no `tool_choice`.
        if !prompt.tools.is_empty() && options.tool_choice != ToolChoice::None {
            fields["tools"] = prompt.tools.iter().map(|tool| json!({"type": "function", "function": tool})).collect();
        }
        dialect::request_body(fields, "messages", model, prompt, |message, _| {
            Vec::from_iter(encode(message, &model.issuer))
        })
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<OllamaDecoder>::default()
    }
}

/// The request's settings win over the user's `options`, and those over our defaults.
fn model_options(model: &Model, options: &Options) -> Value {
    let window = model.provider.context_window(&model.name);
    let thinks = model.quirks.reasoning_effort;
    let defaults = json!({
        // Without a bound, a model that misses its stop fills the whole window.
        "num_predict": window.map(|window| if thinks { window / 2 } else { window / 4 }),
        // Ollama's own 1.1 makes a model misspell the paths and the text that it has to copy.
        "repeat_penalty": model.is_guided().then_some(1.0),
    });
    let requested = json!({
        "num_ctx": window,
        "num_predict": options.max_output_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "stop": dialect::unless_empty(&options.stop),
    });
    let layers = [defaults.as_object(), Some(&model.provider.options), requested.as_object()];
    let settings = layers.into_iter().flatten().flatten().filter(|(_, value)| !value.is_null());
    settings.map(|(name, value)| (name, value.clone())).collect()
}

fn encode(message: &Message, issuer: &str) -> Option<Value> {
    let reply = match message {
        Message::Instructions(text) => return Some(json!({"role": "system", "content": text})),
        Message::User(text) | Message::Note(text) => return Some(json!({"role": "user", "content": text})),
        Message::Result { call_id, text } => {
            return Some(json!({"role": "tool", "tool_call_id": call_id, "content": text}));
        }
        Message::Image(image) => return Some(json!({"role": "user", "content": "", "images": [image.base64()?.1]})),
        Message::Reply(reply) => reply,
    };
    let encode_call = |call: &Call| json!({"id": call.id, "function": {"name": call.name, "arguments": dialect::arguments_object(call)}});
    let (text, calls) = (reply.text(), reply.calls().map(encode_call).collect::<Vec<_>>());
    let thinking = reply.parts.iter().find_map(|part| match &part.content {
        Content::Reasoning { text } if reply.issuer == issuer => Some(text),
        _ => None,
    });
    (!text.is_empty() || !calls.is_empty())
        .then(|| json!({"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls}))
}

#[derive(Default)]
struct OllamaDecoder {
    text: String,
    reasoning: String,
    calls: Vec<Part>,
    last: Option<Value>,
}

impl Decoder for OllamaDecoder {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure> {
        let chunk = dialect::parse_value(data)?;
        if !chunk["error"].is_null() {
            return Err(Failure::from_event(&chunk));
        }
        let text_of = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        for (field, source, all) in
            [("thinking", Source::Reasoning, &mut self.reasoning), ("content", Source::Text, &mut self.text)]
        {
            let text = chunk["message"][field].as_str().unwrap_or_default();
            all.push_str(text);
            observer.delta(source, text);
        }
        self.calls.extend(chunk["message"]["tool_calls"].as_array().into_iter().flatten().map(|call| {
            let arguments = dialect::arguments_text(call["function"]["arguments"].clone());
            Part::from(Content::Call(Call {
                id: text_of(&call["id"]),
                name: text_of(&call["function"]["name"]),
                arguments,
            }))
        }));
        self.last = Some(chunk).filter(|chunk| chunk["done"] == true);
        Ok(if self.last.is_some() { Flow::Done } else { Flow::More })
    }

    fn usage(&self) -> Option<Usage> {
        let last = self.last.as_ref()?;
        let output_tokens = last["eval_count"].as_u64().unwrap_or(0);
        Some(Usage {
            input_tokens: last["prompt_eval_count"].as_u64()?,
            cached_tokens: 0,
            output_tokens,
            reasoning_tokens: 0,
        })
    }

    fn finish(self: Box<Self>) -> Result<Reply, Failure> {
        let cut = (self.last.ok_or_else(Failure::unfinished)?["done_reason"] == "length").then_some(Cut::OutputLimit);
        Ok(Reply { parts: dialect::plain_parts(self.reasoning, self.text, self.calls), cut, ..Reply::default() })
    }
}
