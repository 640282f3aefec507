//! A prompt as it is read from a request, in whichever dialect, and its fitting to one model.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use agentd_protocol::{
    entry::{Call, Content, Reply},
    prompt::{Image, Options, Tool, ToolChoice},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{Caller, account, error::ApiError, fields::Fields, memo};
use crate::{
    config::Api,
    provider::{Message, Model, Prompt, Tools, without_tags},
    text,
};

/// Fields that change what an answer has to be, and that no prompt can express.
const CONSTRAINTS: [&str; 10] = [
    "n",
    "logprobs",
    "top_logprobs",
    "logit_bias",
    "audio",
    "functions",
    "function_call",
    "moderation",
    "mcp_servers",
    "compaction",
];

/// Well below the length at which Yandex's filter is reported to refuse a message.
const MAX_PLAIN_CHARS: usize = 12_000;

#[derive(Default)]
pub struct Draft {
    pub tools: Vec<Tool>,
    pub options: Options,
    pub cache_key: Option<String>,
    /// The hints and tools that were left out.
    pub omitted: BTreeSet<String>,
    instructions: Vec<String>,
    steps: Vec<Step>,
    /// By the call's id: its step, and its place among that step's results.
    open_calls: HashMap<String, (usize, usize)>,
    /// Whether the last step is a reply that may get more parts.
    is_replying: bool,
}

enum Step {
    Said(Message),
    Reply { reply: Reply, ticket: Option<String>, results: Vec<Option<String>> },
}

/// The content of a message or of a tool's result, in order.
#[derive(Default)]
pub struct Parts(Vec<Message>);

impl Parts {
    pub fn text(&mut self, text: String) {
        match self.0.last_mut() {
            Some(Message::User(before)) => before.extend(["\n", &text]),
            _ => self.0.push(Message::User(text)),
        }
    }

    pub fn image(&mut self, url: String) {
        self.0.push(Message::Image(Image { url }));
    }

    /// `data` is base64, bare or in a `data:` address. Only text can go to every model.
    pub fn file(&mut self, name: Option<String>, data: &str) -> Result<(), ApiError> {
        let bytes = BASE64_STANDARD.decode(data.rsplit(',').next().unwrap_or_default());
        let content = bytes.ok().filter(|bytes| !bytes.starts_with(b"%PDF")).and_then(|it| String::from_utf8(it).ok());
        let content = content.ok_or_else(|| ApiError::unsupported("a file that is not UTF-8 text"))?;
        self.text(format!("[The file {}]\n{content}", name.as_deref().unwrap_or("that is attached")));
        Ok(())
    }

    fn split(self) -> (String, Vec<Message>) {
        let (mut texts, mut images) = (Vec::new(), Vec::new());
        for part in self.0 {
            match part {
                Message::User(text) => texts.push(text),
                image => images.push(image),
            }
        }
        (texts.join("\n"), images)
    }
}

impl Draft {
    pub fn message(&mut self, role: &str, parts: Parts) -> Result<(), ApiError> {
        let (text, images) = match role {
            "user" => (None, parts.0),
            "assistant" | "system" | "developer" => {
                let (text, images) = parts.split();
                (Some(text).filter(|text| !text.is_empty()), images)
            }
            _ => return Err(ApiError::invalid(format!("`{}` is no role", text::one_line(role, 40))).at("role")),
        };
        match text {
            Some(text) if role == "assistant" => self.part(Content::Text { text }),
            Some(text) if self.steps.is_empty() => self.instructions.push(text),
            text => self.say(text.map(Message::Note)),
        }
        self.say(images);
        Ok(())
    }

    /// Only the ticket counts: it brings back the provider's own reasoning.
    pub fn reasoning(&mut self, signature: &Value) {
        if memo::is_ticket(signature) {
            *self.reply().1 = signature.as_str().map(String::from);
        }
    }

    /// A call needs a result, unless it has a `stand_in`.
    pub fn call(&mut self, call: Call, stand_in: Option<String>) {
        let results = self.reply().2;
        results.push(stand_in);
        let place = results.len() - 1;
        self.open_calls.insert(call.id.clone(), (self.steps.len() - 1, place));
        self.part(Content::Call(call));
    }

    pub fn result(&mut self, call_id: &str, parts: Parts) -> Result<(), ApiError> {
        let orphan = || ApiError::invalid(format!("no call before this result has the id `{call_id}`"));
        let (step, place) = self.open_calls.remove(call_id).ok_or_else(orphan)?;
        let (text, images) = parts.split();
        if let Step::Reply { results, .. } = &mut self.steps[step] {
            results[place] = Some(text);
        }
        self.is_replying = false;
        self.say(images);
        Ok(())
    }

    /// Takes `name`, `description` and the schema under `schema_field`.
    pub fn function(&mut self, mut tool: Fields, schema_field: &str) -> Result<(), ApiError> {
        if tool.get("strict") == true {
            self.omit("tools.strict");
        }
        let schema = tool.object(schema_field)?.map(|schema| Value::Object(schema.0));
        self.tools.push(Tool {
            name: tool.require("name")?,
            description: tool.or_default("description")?,
            parameters: schema.unwrap_or_else(|| json!({"type": "object", "properties": {}})),
        });
        Ok(())
    }

    pub fn omit(&mut self, name: impl Into<String>) {
        self.omitted.insert(name.into());
    }

    /// Names what is left of an object whose known fields were taken.
    pub fn omit_rest(&mut self, name: &str, rest: Fields) {
        self.omitted
            .extend(rest.0.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| format!("{name}.{key}")));
    }

    /// Takes the fields that the dialects share. What nobody knows goes on only in its own dialect.
    pub fn take_rest(&mut self, mut request: Fields, is_same_dialect: bool) -> Result<(), ApiError> {
        self.options.temperature = request.take("temperature")?;
        self.options.top_p = request.take("top_p")?;
        self.options.parallel_calls = request.take("parallel_tool_calls")?.or(self.options.parallel_calls);
        self.cache_key = request.take("prompt_cache_key")?;
        account::keep_out(&request)?;
        for (name, value) in request.0 {
            let is_idle = value.is_null() || value == false || value == json!({}) || value == json!([]);
            match name.as_str() {
                _ if is_idle => {}
                "n" if value == 1 => {}
                "top_logprobs" if value == 0 => {}
                name if CONSTRAINTS.contains(&name) => return Err(ApiError::unsupported("this field").at(name)),
                _ if is_same_dialect => drop(self.options.extra.insert(name, value)),
                _ => self.omit(name),
            }
        }
        Ok(())
    }

    /// Refuses what the model cannot be held to, and names the hints that it will not get.
    pub fn fit(&mut self, model: &Model) -> Result<(), ApiError> {
        let (options, quirks, api) = (&self.options, &model.quirks, model.provider.api);
        let forces_call = matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let is_guided = model.is_guided() && !self.tools.is_empty();
        let has_images = self.steps.iter().any(|step| matches!(step, Step::Said(Message::Image(_))));
        let constraints = [
            ("an image", has_images && !quirks.images),
            ("the answer's `format`", options.format.is_some() && !quirks.structured_output),
            ("`stop`", !options.stop.is_empty() && (is_guided || matches!(api, Api::Responses | Api::Gigachat))),
            ("`tools`", !self.tools.is_empty() && !model.has_tools()),
            ("`tool_choice`", forces_call && (self.tools.is_empty() || (api == Api::Ollama && !is_guided))),
        ];
        if let Some((name, _)) = constraints.iter().find(|(_, is_lost)| *is_lost) {
            return Err(ApiError::unsupported(name));
        }
        let hints = [
            ("reasoning.effort", options.effort.is_some() && !quirks.reasoning_effort),
            ("temperature", options.temperature.is_some() && !quirks.sampling),
            ("top_p", options.top_p.is_some() && !quirks.sampling),
            ("max_output_tokens", options.max_output_tokens.is_some() && !quirks.output_limit),
        ];
        self.omitted.extend(hints.iter().filter(|(_, is_lost)| *is_lost).map(|(name, _)| name.to_string()));
        if quirks.plain_instructions {
            self.make_plain();
        }
        Ok(())
    }

    /// Each reply gets back its provider's state, and is followed by its results in the order of its calls.
    pub fn into_prompt(self, caller: &Caller) -> Result<Prompt, ApiError> {
        let (mut messages, mut ids) = (Vec::new(), HashSet::new());
        let has_replies = self.steps.iter().any(|step| matches!(step, Step::Reply { .. }));
        let arrange = || {
            for step in self.steps {
                let (reply, ticket, results) = match step {
                    Step::Said(message) => {
                        messages.push(message);
                        continue;
                    }
                    Step::Reply { reply, ticket, results } => (reply, ticket, results),
                };
                let mut reply = memo::recall(caller, &reply, ticket.as_deref())?.unwrap_or(reply);
                let calls = reply.parts.iter_mut().filter_map(|part| match &mut part.content {
                    Content::Call(call) => Some(call),
                    _ => None,
                });
                let answer = |(call, result): (&mut Call, Option<String>)| {
                    let text =
                        result.ok_or_else(|| ApiError::invalid(format!("the call `{}` has no result", call.id)))?;
                    // Some providers give every call one id, and the others refuse that.
                    while !ids.insert(call.id.clone()) {
                        call.id += &format!("_{}", ids.len());
                    }
                    Ok(Message::Result { call_id: call.id.clone(), text })
                };
                let results: Vec<_> = calls.zip(results).map(answer).collect::<Result<_, ApiError>>()?;
                messages.push(Message::Reply(reply));
                messages.extend(results);
            }
            Ok::<_, ApiError>(())
        };
        if has_replies { block_in_place(arrange) } else { arrange() }?;

        let instructions = self.instructions.join("\n\n");
        // Requests that start alike belong together, for the provider's cache.
        let cache_key = self.cache_key.unwrap_or_else(|| {
            let first = if let Some(Message::User(text)) = messages.first() { text } else { "" };
            let start = [&caller.key.id, &instructions, first].map(|part| text::head(part, 4096));
            blake3::hash(start.concat().as_bytes()).to_hex()[..32].to_owned()
        });
        let prompt = Prompt::new(&instructions, messages, &cache_key);
        Ok(Prompt { tools: Tools::new(self.tools), options: Arc::new(self.options), ..prompt })
    }

    /// For a filter that refuses tags in instructions, and a long message before the first reply. No word is lost.
    fn make_plain(&mut self) {
        let instructions = without_tags(&self.instructions.join("\n\n"));
        let mut pieces = pieces_of(&instructions);
        self.instructions = Vec::from_iter(pieces.next());
        let mut steps: Vec<_> = pieces.map(Message::Note).map(Step::Said).collect();
        let mut is_opening = true;
        for step in std::mem::take(&mut self.steps) {
            is_opening &= matches!(step, Step::Said(_));
            match step {
                Step::Said(Message::User(text)) if is_opening => {
                    steps.extend(pieces_of(&text).map(Message::User).map(Step::Said))
                }
                Step::Said(Message::Note(text)) => {
                    steps.extend(pieces_of(&without_tags(&text)).map(Message::Note).map(Step::Said))
                }
                step => steps.push(step),
            }
        }
        self.steps = steps;
    }

    fn part(&mut self, content: Content) {
        self.reply().0.parts.push(content.into());
    }

    fn say(&mut self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            self.is_replying = false;
            self.steps.push(Step::Said(message));
        }
    }

    fn reply(&mut self) -> (&mut Reply, &mut Option<String>, &mut Vec<Option<String>>) {
        if !std::mem::replace(&mut self.is_replying, true) {
            self.steps.push(Step::Reply { reply: Reply::default(), ticket: None, results: Vec::new() });
        }
        match self.steps.last_mut() {
            Some(Step::Reply { reply, ticket, results }) => (reply, ticket, results),
            _ => unreachable!("a reply is open"),
        }
    }
}

/// Cut after a line where there is one.
fn pieces_of(mut text: &str) -> impl Iterator<Item = String> {
    std::iter::from_fn(move || {
        let most = text::head(text, MAX_PLAIN_CHARS);
        let line_end = most.rfind('\n').filter(|_| most.len() < text.len());
        let (piece, rest) = text.split_at(line_end.map_or(most.len(), |end| end + 1));
        text = rest;
        (!piece.is_empty()).then(|| piece.to_owned())
    })
}
