//! A request to the model, readable in the same way whatever its dialect.

use std::{
    ops::Deref,
    sync::{LazyLock, OnceLock},
};

use serde_json::Value;
use tiktoken_rs::CoreBPE;

use super::http::Http;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Responses,
    Chat,
}

pub struct Request {
    http: Http,
    pub api: Api,
    /// How many steps were served before it. Summaries and refused requests do not count.
    pub step: usize,
    /// As the mock reports them.
    pub tokens: usize,
    json: OnceLock<Value>,
    messages: OnceLock<Vec<Message>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// `system`, `user`, `assistant`, `call` or `tool`.
    pub role: &'static str,
    /// A call's arguments, or else the content.
    pub text: String,
    pub call_id: String,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Responses, Self::Chat];

    pub fn name(self) -> &'static str {
        match self {
            Self::Responses => "responses",
            Self::Chat => "chat",
        }
    }

    pub(super) fn of(http: &Http) -> Option<Self> {
        match http.path.rsplit_once("/v1/").filter(|_| http.method == "POST")?.1 {
            "responses" | "responses/compact" => Some(Self::Responses),
            "chat/completions" => Some(Self::Chat),
            _ => None,
        }
    }
}

impl Deref for Request {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.http
    }
}

impl Request {
    pub(super) fn new(http: Http, api: Api) -> Self {
        Self { tokens: http.body.len() / 4, http, api, step: 0, json: OnceLock::new(), messages: OnceLock::new() }
    }

    pub fn is_summary(&self) -> bool {
        self.headers.get("x-agentd-purpose").is_some_and(|purpose| purpose == "compaction")
    }

    pub fn json(&self) -> &Value {
        self.json.get_or_init(|| serde_json::from_slice(&self.body).unwrap())
    }

    /// The `input` or the `messages`, as they were sent.
    pub fn items(&self) -> &[Value] {
        self.json()[if self.api == Api::Responses { "input" } else { "messages" }].as_array().unwrap()
    }

    pub fn messages(&self) -> &[Message] {
        self.messages.get_or_init(|| {
            let instructions =
                self.json()["instructions"].as_str().map(|text| message("system", &text.into(), &Value::Null));
            instructions.into_iter().chain(self.items().iter().flat_map(read_item)).collect()
        })
    }

    pub fn last(&self) -> &Message {
        self.messages().last().unwrap()
    }

    pub fn texts(&self, role: &str) -> Vec<&str> {
        self.messages().iter().filter(|message| message.role == role).map(|message| message.text.as_str()).collect()
    }

    pub fn instructions(&self) -> &str {
        self.texts("system")[0]
    }

    /// Everything that the model reads, but the tools.
    pub fn text(&self) -> String {
        self.messages().iter().map(|message| message.text.as_str()).collect::<Vec<_>>().join("\n")
    }

    pub fn count_tokens(&self) -> usize {
        let messages = self.messages().iter().map(|message| count_tokens(&message.text) + 4);
        messages.sum::<usize>() + count_tokens(&self.json()["tools"].to_string())
    }
}

pub fn count_tokens(text: &str) -> usize {
    static TOKENIZER: LazyLock<CoreBPE> = LazyLock::new(|| tiktoken_rs::o200k_base().unwrap());
    TOKENIZER.count_ordinary(text)
}

fn read_item(item: &Value) -> Vec<Message> {
    let calls = item["tool_calls"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|call| message("call", &call["function"]["arguments"], &call["id"]));
    match item["role"].as_str().or(item["type"].as_str()).unwrap() {
        "function_call" => vec![message("call", &item["arguments"], &item["call_id"])],
        "function_call_output" => vec![message("tool", &item["output"], &item["call_id"])],
        "tool" => vec![message("tool", &item["content"], &item["tool_call_id"])],
        "system" => vec![message("system", &item["content"], &Value::Null)],
        "user" => vec![message("user", &item["content"], &Value::Null)],
        "assistant" => [message("assistant", &item["content"], &Value::Null)]
            .into_iter()
            .filter(|said| !said.text.is_empty())
            .chain(calls)
            .collect(),
        _ => Vec::new(),
    }
}

fn message(role: &'static str, content: &Value, call_id: &Value) -> Message {
    let parts = content.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
    Message {
        role,
        text: content.as_str().into_iter().chain(parts).collect(),
        call_id: call_id.as_str().unwrap_or_default().to_owned(),
    }
}
