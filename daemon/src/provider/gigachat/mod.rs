//! GigaChat's chat API, version 1: one call a message, no call ids, and arguments as objects.

mod schema;

use agentd_protocol::{
    entry::{Call, Content, Cut, Part, Reply, Usage},
    method::Source,
    prompt::{Tool, ToolChoice},
};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{
    Failure, Message, Model, Observer, Prompt,
    adapt::NO_IMAGE,
    dialect::{self, Decoder, Dialect, Flow},
};

/// Kept with a call but never sent back: the vendor's own proxy strips it to pass validation.
const STATE_ID: &str = "functions_state_id";

/// A function of one of these names would be taken for the server's own.
const BUILT_IN: [&str; 3] = ["text2image", "text2model3d", "web_search"];

pub struct Gigachat;

impl Dialect for Gigachat {
    fn path(&self) -> &'static str {
        "chat/completions"
    }

    fn request(&self, model: &Model, prompt: &Prompt) -> Vec<u8> {
        let options = &prompt.options;
        let format = options.format.as_ref().map(|format| {
            json!({"type": "json_schema", "schema": schema::simplify(format.schema.as_ref().unwrap_or(&Value::Null))})
        });
        let mut body = json!({
            "model": model.name,
            "stream": true,
            "messages": messages(prompt),
            "max_tokens": options.max_output_tokens,
            // It refuses 0, and is deterministic up to this.
            "temperature": options.temperature.map(|temperature| temperature.max(0.001)),
            "top_p": options.top_p,
            "reasoning_effort": options.effort,
            "response_format": format,
        });
        // With "auto" and no functions, the model may run a built-in one.
        if !prompt.tools.is_empty() {
            let functions = prompt.tools.iter().map(|tool| {
                let parameters = schema::simplify(&tool.parameters);
                json!({"name": function_name(&tool.name), "description": tool.description, "parameters": parameters})
            });
            body["functions"] = functions.collect();
            body["function_call"] = match (&options.tool_choice, &prompt.tools[..]) {
                (ToolChoice::None, _) => json!("none"),
                (ToolChoice::Named(name), _) | (ToolChoice::Required, [Tool { name, .. }]) => {
                    json!({"name": function_name(name)})
                }
                _ => json!("auto"),
            };
        }
        dialect::without_nulls(body).to_string().into_bytes()
    }

    fn amend(&self, _: &Model, prompt: &Prompt, reply: &mut Reply) {
        for part in &mut reply.parts {
            if let Content::Call(call) = &mut part.content
                && let Some(tool) = prompt.tools.iter().find(|tool| function_name(&tool.name) == call.name)
            {
                call.name.clone_from(&tool.name);
            }
        }
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<GigachatDecoder>::default()
    }

    /// The server caches a prompt's start by session.
    fn with_headers(&self, request: RequestBuilder, prompt: &Prompt) -> RequestBuilder {
        request.header("x-session-id", &prompt.cache_key)
    }
}

/// The server takes Latin letters, digits and `_`, and no digit first.
fn function_name(name: &str) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    match plain == name && !name.starts_with(|c: char| c.is_ascii_digit()) && !BUILT_IN.contains(&name) {
        true => plain,
        false => format!("f{}_{plain}", &blake3::hash(name.as_bytes()).to_hex()[..4]),
    }
}

/// Each call is followed at once by its result, so parallel ones from another provider become pairs.
fn messages(prompt: &Prompt) -> Vec<Value> {
    let mut messages = Vec::new();
    let mut calls: Vec<&Call> = Vec::new();
    for item in [&prompt.instructions].into_iter().chain(&prompt.items) {
        match &item.message {
            Message::Instructions(text) if messages.is_empty() => say(&mut messages, "system", text),
            Message::Instructions(text) | Message::User(text) | Message::Note(text) => say(&mut messages, "user", text),
            Message::Image(_) => say(&mut messages, "user", NO_IMAGE),
            Message::Reply(reply) => {
                say(&mut messages, "assistant", &reply.text());
                calls = reply.calls().collect();
            }
            Message::Result { call_id, text } => {
                let Some(call) = calls.iter().find(|call| call.id == *call_id) else { continue };
                let said = messages.pop_if(|last| last["role"] == "assistant");
                let mut message = said.unwrap_or_else(|| json!({"role": "assistant", "content": ""}));
                let name = function_name(&call.name);
                message["function_call"] = json!({"name": name, "arguments": dialect::arguments_object(call)});
                let result = json!({"role": "function", "name": name, "content": json!({"result": text}).to_string()});
                messages.extend([message, result]);
            }
        }
    }
    messages
}

/// Neighbours of one role are merged.
fn say(messages: &mut Vec<Value>, role: &str, text: &str) {
    match messages.last_mut().filter(|last| last["role"] == role).map(|last| &mut last["content"]) {
        _ if text.is_empty() => {}
        Some(Value::String(content)) => content.extend(["\n\n", text]),
        _ => messages.push(json!({"role": role, "content": text})),
    }
}

#[derive(Default)]
struct GigachatDecoder {
    text: String,
    reasoning: String,
    call: Option<Part>,
    usage: Option<Usage>,
    finish_reason: Option<String>,
}

impl Decoder for GigachatDecoder {
    fn event(&mut self, data: &str, observer: &mut dyn Observer) -> Result<Flow, Failure> {
        if data == "[DONE]" {
            return Ok(Flow::Done);
        }
        let chunk = dialect::parse_value(data)?;
        if chunk["choices"].is_null() && chunk["message"].is_string() {
            return Err(Failure::from_event(&json!({"code": chunk["status"], "message": chunk["message"]})));
        }
        let (choice, usage) = (&chunk["choices"][0], &chunk["usage"]);
        let delta = &choice["delta"];
        self.finish_reason = choice["finish_reason"].as_str().map(String::from).or(self.finish_reason.take());
        // Neither a built-in's progress nor the filter's stock answer is the model's text.
        if delta["role"] != "function_in_progress" && choice["finish_reason"] != "blacklist" {
            for (field, source, all) in [
                ("reasoning_content", Source::Reasoning, &mut self.reasoning),
                ("content", Source::Text, &mut self.text),
            ] {
                let text = delta[field].as_str().unwrap_or_default();
                all.push_str(text);
                observer.delta(source, text);
            }
        }
        if let Some(name) = delta["function_call"]["name"].as_str() {
            let arguments = dialect::arguments_text(delta["function_call"]["arguments"].clone());
            self.call = Some(Content::Call(Call { id: String::new(), name: name.to_owned(), arguments }).into());
        }
        if let (Some(call), Some(id)) = (&mut self.call, delta.get(STATE_ID)) {
            call.state.insert(STATE_ID.into(), id.clone());
        }
        if let Some(billed) = usage["prompt_tokens"].as_u64() {
            let [cached_tokens, output_tokens] =
                ["precached_prompt_tokens", "completion_tokens"].map(|key| usage[key].as_u64().unwrap_or(0));
            self.usage = Some(Usage {
                input_tokens: billed.saturating_add(cached_tokens),
                cached_tokens,
                output_tokens,
                reasoning_tokens: 0,
            });
        }
        Ok(Flow::More)
    }

    fn usage(&self) -> Option<Usage> {
        self.usage
    }

    fn finish(self: Box<Self>) -> Result<Reply, Failure> {
        let cut = match self.finish_reason.as_deref().ok_or_else(Failure::unfinished)? {
            "blacklist" => return Err(Failure::filtered()),
            "error" => return Err(Failure::transient("the model wrote a call with invalid arguments")),
            "function_call" if self.call.is_none() => return Err(Failure::no_call()),
            "length" => Some(Cut::OutputLimit),
            _ => None,
        };
        let parts = dialect::plain_parts(self.reasoning, self.text, Vec::from_iter(self.call));
        Ok(Reply { parts, cut, ..Reply::default() })
    }
}
