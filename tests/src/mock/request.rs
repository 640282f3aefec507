//! A request to the model, readable in the same way whatever its dialect.

use std::{
    ops::Deref,
    sync::{LazyLock, OnceLock},
};

use serde_json::{Value, json};
use tiktoken_rs::CoreBPE;

use super::http::Http;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Responses,
    Chat,
    Messages,
    Gigachat,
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
    /// `system`, `developer`, `user`, `image`, `assistant`, `call` or `tool`.
    pub role: &'static str,
    /// A call's arguments, or else the content.
    pub text: String,
    pub call_id: String,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Responses, Self::Chat];

    pub const EVERY: [Self; 4] = [Self::Responses, Self::Chat, Self::Messages, Self::Gigachat];

    pub fn name(self) -> &'static str {
        match self {
            Self::Responses => "responses",
            Self::Chat => "chat",
            Self::Messages => "messages",
            Self::Gigachat => "gigachat",
        }
    }

    pub(super) fn of(http: &Http) -> Option<Self> {
        match http.path.rsplit_once("/v1/").filter(|_| http.method == "POST")?.1 {
            "responses" | "responses/compact" => Some(Self::Responses),
            "messages" => Some(Self::Messages),
            "chat/completions" if http.path.starts_with("/gigachat/") => Some(Self::Gigachat),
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
            let instructions = ["instructions", "system"].iter().filter_map(|key| self.json().get(key));
            let instructions =
                instructions.filter(|text| !text.is_null()).map(|text| message("system", text, &Value::Null));
            instructions.chain(self.items().iter().enumerate().flat_map(read_item)).collect()
        })
    }

    /// Only from the start of the body, so that a benchmark's mock need not parse all of it.
    pub(super) fn has_native_shell(&self) -> bool {
        String::from_utf8_lossy(&self.body[..self.body.len().min(8192)])
            .contains(r#"{"environment":{"type":"local"},"type":"shell"}"#)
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

    pub fn tools(&self) -> &Value {
        &self.json()[if self.api == Api::Gigachat { "functions" } else { "tools" }]
    }

    pub fn count_tokens(&self) -> usize {
        let messages = self.messages().iter().map(|message| count_tokens(&message.text) + 4);
        messages.sum::<usize>() + count_tokens(&self.tools().to_string())
    }
}

pub fn count_tokens(text: &str) -> usize {
    static TOKENIZER: LazyLock<CoreBPE> = LazyLock::new(|| tiktoken_rs::o200k_base().unwrap());
    TOKENIZER.count_ordinary(text)
}

fn read_item((index, item): (usize, &Value)) -> Vec<Message> {
    let role = item["role"].as_str().or(item["type"].as_str()).unwrap();
    let plain = |role| message(role, &item["content"], &Value::Null);
    let mut said = match role {
        "function_call" => return vec![message("call", &item["arguments"], &item["call_id"])],
        "custom_tool_call" => {
            return vec![message("call", &json!({"input": item["input"]}).to_string().into(), &item["call_id"])];
        }
        "shell_call" => return vec![message("call", &item["action"].to_string().into(), &item["call_id"])],
        "function_call_output" | "custom_tool_call_output" => {
            return vec![message("tool", &item["output"], &item["call_id"])];
        }
        "shell_call_output" => return vec![message("tool", &item["output"].to_string().into(), &item["call_id"])],
        "tool" => return vec![message("tool", &item["content"], &item["tool_call_id"])],
        // GigaChat has no ids: a result belongs to the message before it.
        "function" => {
            let content: Value = serde_json::from_str(item["content"].as_str().unwrap()).unwrap_or_default();
            return vec![message("tool", &content["result"], &(index - 1).to_string().into())];
        }
        "system" => return vec![plain("system")],
        "developer" => return vec![plain("developer")],
        "user" | "assistant" => Vec::new(),
        _ => return Vec::new(),
    };
    let role = if role == "user" { "user" } else { "assistant" };
    said.extend(item["content"].as_str().filter(|text| !text.is_empty()).map(|_| plain(role)));
    for part in item["content"].as_array().into_iter().flatten() {
        said.extend(match part["type"].as_str().unwrap() {
            "tool_use" => Some(message("call", &part["input"].to_string().into(), &part["id"])),
            "tool_result" => Some(message("tool", &part["content"], &part["tool_use_id"])),
            "image" | "image_url" | "input_image" => Some(message("image", &part.to_string().into(), &Value::Null)),
            _ => Some(message(role, &part["text"], &Value::Null)).filter(|said| !said.text.is_empty()),
        });
    }
    let calls = item["tool_calls"].as_array().into_iter().flatten();
    said.extend(calls.map(|call| message("call", &call["function"]["arguments"], &call["id"])));
    said.extend(
        item.get("function_call")
            .map(|call| message("call", &call["arguments"].to_string().into(), &index.to_string().into())),
    );
    said
}

fn message(role: &'static str, content: &Value, call_id: &Value) -> Message {
    let parts = content.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
    Message {
        role,
        text: content.as_str().into_iter().chain(parts).collect(),
        call_id: call_id.as_str().unwrap_or_default().to_owned(),
    }
}
