//! A scripted hub and a scripted Ollama.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use agentd_tests::*;
use serde_json::{Value, json};

use crate::login::support::OpenSsl;

/// Serves the same bytes for each file whose path holds `offered`, by way of a redirect, as the real one does.
#[derive(Default)]
pub struct Hub {
    pub offered: &'static str,
    pub content: Vec<u8>,
    pub sha256: String,
    pub claimed_bytes: Option<u64>,
    /// How many more downloads break off in the middle, and whether any fails after that.
    pub breaks: usize,
    pub is_down: bool,
    pub corrupts: bool,
    pub ranges: Vec<String>,
}

impl Hub {
    pub fn start(offered: &'static str, content: Vec<u8>) -> (Mock, Arc<Mutex<Self>>) {
        let sha256 = String::from_utf8(OpenSsl::new().run("dgst -sha256 -r input", &content)).unwrap()[..64].to_owned();
        let hub = Arc::new(Mutex::new(Self { offered, content, sha256, ..Self::default() }));
        let shared = hub.clone();
        (Mock::answering("unused").with_front(move |http| Some(shared.lock().unwrap().answer(http))), hub)
    }

    fn answer(&mut self, http: &Http) -> Reply {
        if http.path != "/storage" {
            let bytes = self.claimed_bytes.unwrap_or(self.content.len() as u64).to_string();
            let found = Reply::bytes(302, "").header("location", "/storage").header("x-linked-size", &bytes);
            let is_offered =
                http.path.contains(self.offered) && !http.path.ends_with("sharded/resolve/main/model.safetensors");
            return if is_offered {
                found.header("x-linked-etag", &format!("\"{}\"", self.sha256))
            } else {
                Reply::bytes(403, "")
            };
        } else if http.method == "HEAD" {
            return Reply::bytes(200, "").header("etag", "\"the-storage's-own\"");
        }
        if self.is_down && self.breaks == 0 {
            return Reply::bytes(502, "");
        }
        self.ranges.push(http.header("range").to_owned());
        let from = http.header("range").trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
        let mut body = self.content[from..].to_vec();
        body[0] ^= u8::from(self.corrupts);
        let reply = Reply::bytes(if from > 0 { 206 } else { 200 }, body);
        if self.breaks == 0 {
            return reply;
        }
        self.breaks -= 1;
        reply.broken_off()
    }
}

#[derive(Default)]
pub struct Ollama {
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub created: Vec<Value>,
    pub chats: Vec<Value>,
    /// If it is given, a new model has no template, and these tokens.
    pub vocabulary: Option<Value>,
    /// The route at which it fails.
    pub fails_at: &'static str,
    pub only_chats: bool,
}

impl Ollama {
    pub fn start() -> (Mock, Arc<Mutex<Self>>) {
        let ollama = Arc::new(Mutex::new(Self::default()));
        let shared = ollama.clone();
        (Mock::answering("unused").with_front(move |http| Some(shared.lock().unwrap().answer(http))), ollama)
    }

    fn answer(&mut self, http: &Http) -> Reply {
        let lines = |lines: &[Value]| {
            Reply::bytes(200, lines.iter().map(|line| format!("{line}\n")).collect::<String>())
                .header("content-type", "application/x-ndjson")
        };
        if let Some(digest) = http.path.strip_prefix("/api/blobs/") {
            self.blobs.extend((http.method == "POST").then(|| (digest.to_owned(), http.body.clone())));
            return Reply::bytes(if self.blobs.contains_key(digest) { 200 } else { 404 }, "");
        }
        match http.route() {
            route if route == self.fails_at => Reply::json(500, &json!({"error": "it cannot be done"})),
            "/api/delete" => {
                self.created.retain(|model| model["model"] != http.parsed()["model"]);
                Reply::bytes(200, "")
            }
            "/api/tags" => lines(&[
                json!({"models": self.created.iter().map(|model| json!({"name": model["model"]})).collect::<Value>()}),
            ]),
            "/api/create" => {
                let request = http.parsed();
                match self.created.iter_mut().find(|model| model["model"] == request["from"]) {
                    Some(model) => model.as_object_mut().unwrap().extend(request.as_object().unwrap().clone()),
                    None => self.created.push(request),
                }
                lines(&[json!({"status": "parsing"}), json!({"status": "success"})])
            }
            "/api/show" => match self.created.iter().find(|model| model["model"] == http.parsed()["model"]) {
                Some(model) => {
                    let capabilities = match () {
                        () if model["model"] == "embedder" => json!(["embedding"]),
                        () if model["template"].is_string() => json!(["completion", "tools"]),
                        () => json!(["completion"]),
                    };
                    let is_bare = self.vocabulary.is_some() && model["template"].is_null();
                    let info = json!({"general.architecture": "a", "a.context_length": 8192, "tokenizer.ggml.tokens": self.vocabulary});
                    let template = if is_bare { "{{ .Prompt }}" } else { "{{ .Messages }}" };
                    lines(&[json!({"capabilities": capabilities, "model_info": info, "template": template})])
                }
                None => Reply::json(
                    404,
                    &json!({"error": format!("model '{}' not found", http.parsed()["model"].as_str().unwrap())}),
                ),
            },
            "/api/chat" => {
                let body = http.parsed();
                self.chats.push(body.clone());
                let last = body["messages"].as_array().unwrap().last().unwrap();
                let last = last["content"].as_str().unwrap().rsplit("\n\n").next().unwrap();
                let command =
                    last.strip_prefix("Run: ").or(last.starts_with("Read the file").then_some("cat ticket.txt"));
                let call = command
                    .filter(|_| !self.only_chats)
                    .map(|it| json!({"name": "shell", "arguments": {"command": it}}));
                let message = match (call, body["format"].is_object()) {
                    (Some(call), true) => json!({"content": call.to_string()}),
                    (Some(call), false) => json!({"tool_calls": [{"function": call}]}),
                    (None, true) => json!({"content": json!({"answer": last}).to_string()}),
                    (None, false) => json!({"content": last}),
                };
                let end = json!({"done": true, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 1});
                if body["stream"] == true {
                    lines(&[json!({"message": message, "done": false}), end])
                } else {
                    lines(&[end])
                }
            }
            _ => Reply::bytes(404, ""),
        }
    }
}
