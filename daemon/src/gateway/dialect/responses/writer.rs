//! A response's events, and the response that they add up to.

use agentd_protocol::entry::Usage;
use serde::Serialize;
use serde_json::{Value, json};

use super::ToolTable;
use crate::gateway::{
    delivery::Outbox,
    dialect::{Block, Stop, Writer, overlay, remove},
    error::ApiError,
    fields::{elements, fill},
    new_id, now,
};

/// The fields of a response that are the gateway's, whatever a provider says.
const OWN_FIELDS: [&str; 7] = ["id", "object", "created_at", "model", "store", "background", "previous_response_id"];

pub struct ResponsesWriter {
    pub tools: ToolTable,
    /// Its `output` holds the items that are done.
    pub response: Value,
    outbox: Outbox,
    events: u64,
    /// How many items have been added, and the last one's id.
    items: usize,
    item_id: String,
    /// How many items came before the provider's own.
    own_items: usize,
    /// What the gateway has spent on the response, besides its reply.
    spent: Usage,
}

#[derive(Serialize)]
struct Snapshot<'a> {
    r#type: &'a str,
    sequence_number: u64,
    response: &'a Value,
}

#[derive(Serialize)]
struct Delta<'a> {
    r#type: &'a str,
    sequence_number: u64,
    output_index: usize,
    item_id: &'a str,
    delta: &'a str,
    #[serde(flatten)]
    place: Option<Place>,
}

/// Where in its item a delta goes.
#[derive(Serialize)]
#[serde(untagged)]
enum Place {
    Text { content_index: u8, logprobs: [(); 0] },
    Summary { summary_index: u8 },
}

impl ResponsesWriter {
    /// `response` has the request's settings.
    pub fn new(mut response: Value, tools: ToolTable, outbox: Outbox) -> Self {
        let defaults = json!({
            "object": "response", "created_at": now(), "status": "in_progress", "output": [], "usage": null,
            "error": null, "incomplete_details": null, "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        });
        fill(&mut response, defaults);
        let spent = Usage::default();
        Self { tools, response, outbox, events: 0, items: 0, item_id: String::new(), own_items: 0, spent }
    }

    pub fn is_streaming(&self) -> bool {
        self.outbox.is_streaming()
    }

    pub fn start(&mut self) {
        if self.events == 0 && self.outbox.is_streaming() {
            self.send_snapshot("response.created");
            self.send_snapshot("response.in_progress");
        }
    }

    pub fn compaction(&mut self, content: &str, usage: Usage) {
        self.whole_item("cmp", json!({"type": "compaction", "encrypted_content": content}), |_, _| {});
        self.own_items = self.items;
        self.spent += usage;
    }

    /// Starts the item for a hosted command's output, which has to be closed before another is added.
    pub fn open_output(&mut self, call_id: &str) {
        self.add_item(
            "sho",
            json!({"type": "shell_call_output", "call_id": call_id, "output": [], "status": "in_progress"}),
        );
    }

    pub fn append_output(&mut self, piece: &str) {
        self.item_event("shell_call_output_content.delta", json!({"command_index": 0, "delta": {"stdout": piece}}));
    }

    pub fn close_output(&mut self, call_id: &str, output: &Value) {
        self.item_event("shell_call_output_content.done", json!({"command_index": 0, "output": [output]}));
        self.finish_item(
            json!({"type": "shell_call_output", "call_id": call_id, "output": [output], "status": "completed"}),
        );
    }

    pub fn set_cancelled(&mut self) {
        self.response["status"] = "cancelled".into();
    }

    pub fn set_failed(&mut self, error: &ApiError) {
        let code = match (error.for_openai()["error"]["code"].as_str(), error.status().as_u16()) {
            (Some(code @ ("context_length_exceeded" | "insufficient_quota")), _) => code.to_owned(),
            (_, 429) => "rate_limit_exceeded".into(),
            (_, 400..500) => "invalid_prompt".into(),
            _ => "server_error".into(),
        };
        overlay(&mut self.response, json!({"status": "failed", "error": {"code": code, "message": error.message()}}));
    }

    /// The usage as the API spells it.
    pub fn usage(usage: Usage) -> Value {
        json!({
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens.saturating_add(usage.output_tokens),
        })
    }

    fn send_snapshot(&mut self, kind: &str) {
        self.outbox
            .send_as(Some(kind), &Snapshot { r#type: kind, sequence_number: self.events, response: &self.response });
        self.events += 1;
    }

    fn send(&mut self, mut event: Value) {
        self.start();
        event["sequence_number"] = self.events.into();
        self.events += 1;
        self.outbox.send(&event);
    }

    fn item_event(&mut self, kind: &str, mut event: Value) {
        event["type"] = format!("response.{kind}").into();
        event["output_index"] = (self.items - 1).into();
        if !kind.starts_with("output_item") {
            event["item_id"] = self.item_id.as_str().into();
        }
        self.send(event);
    }

    fn add_item(&mut self, prefix: &str, mut item: Value) {
        (self.items, self.item_id) = (self.items + 1, new_id(prefix));
        item["id"] = self.item_id.as_str().into();
        self.item_event("output_item.added", json!({"item": item}));
    }

    fn finish_item(&mut self, mut item: Value) {
        item["id"] = self.item_id.as_str().into();
        self.item_event("output_item.done", json!({"item": item}));
        self.output().push(item);
    }

    fn whole_item(&mut self, prefix: &str, item: Value, between: impl FnOnce(&mut Self, &Value)) {
        let mut start = item.clone();
        for (field, empty) in
            [("/status", json!("in_progress")), ("/input", json!("")), ("/action/commands", json!([]))]
        {
            start.pointer_mut(field).into_iter().for_each(|field| *field = empty.clone());
        }
        self.add_item(prefix, start);
        between(self, &item);
        self.finish_item(item);
    }

    /// A call that is no function's, whose item is known only once its arguments are whole.
    fn converted_call(&mut self, mut item: Value) {
        let prefix = match item["type"].as_str() {
            Some("custom_tool_call") => "ctc",
            Some("shell_call") => "sh",
            Some("apply_patch_call") => "apc",
            _ => "tsc",
        };
        item["status"] = "completed".into();
        self.whole_item(prefix, item, |writer, item| {
            if let Some(input) = item.get("input") {
                writer.item_event("custom_tool_call_input.delta", json!({"delta": input}));
                writer.item_event("custom_tool_call_input.done", json!({"input": input}));
            }
            for command in elements(&item["action"]["commands"]) {
                writer.item_event("shell_call_command.added", json!({"command_index": 0, "command": ""}));
                writer.item_event("shell_call_command.delta", json!({"command_index": 0, "delta": command}));
                writer.item_event("shell_call_command.done", json!({"command_index": 0, "command": command}));
            }
        });
    }

    fn output(&mut self) -> &mut Vec<Value> {
        self.response["output"].as_array_mut().expect("the output is an array")
    }

    fn take_ending(&mut self, mut theirs: Value) {
        OWN_FIELDS.iter().for_each(|name| drop(remove(&mut theirs, name)));
        // Some servers leave it empty, and others send no item as done.
        if let Value::Array(output) = remove(&mut theirs, "output")
            && self.own_items + output.len() > self.output().len()
        {
            let own_items = self.own_items;
            self.output().splice(own_items.., output);
        }
        if let Some(usage) = theirs.get_mut("usage").filter(|usage| usage.is_object()) {
            let mut total = crate::provider::responses::decode_usage(usage).unwrap_or_default();
            total += self.spent;
            ["input_tokens", "output_tokens", "total_tokens"].iter().for_each(|name| drop(remove(usage, name)));
            fill(usage, Self::usage(total));
        }
        self.response["status"] = "completed".into();
        overlay(&mut self.response, theirs);
    }
}

impl Writer for ResponsesWriter {
    fn open(&mut self, block: &Block) {
        match block {
            Block::Text => {
                self.add_item(
                    "msg",
                    json!({"type": "message", "role": "assistant", "status": "in_progress", "content": []}),
                );
                self.item_event("content_part.added", json!({"content_index": 0, "part": text_part("")}));
            }
            Block::Reasoning { .. } => {
                self.add_item("rs", json!({"type": "reasoning", "summary": []}));
                self.item_event("reasoning_summary_part.added", json!({"summary_index": 0, "part": summary_part("")}));
            }
            Block::Call { id, name } if self.tools.is_function(name) => {
                let mut item = self.tools.item(id, name, "");
                item["status"] = "in_progress".into();
                self.add_item("fc", item);
            }
            Block::Call { .. } => {}
        }
    }

    fn append(&mut self, block: &Block, piece: &str) {
        let (kind, place) = match block {
            _ if piece.is_empty() => return,
            Block::Text => ("response.output_text.delta", Some(Place::Text { content_index: 0, logprobs: [] })),
            Block::Reasoning { .. } => {
                ("response.reasoning_summary_text.delta", Some(Place::Summary { summary_index: 0 }))
            }
            Block::Call { name, .. } if self.tools.is_function(name) => {
                ("response.function_call_arguments.delta", None)
            }
            Block::Call { .. } => return,
        };
        let (sequence_number, output_index, item_id) = (self.events, self.items - 1, &self.item_id);
        self.outbox
            .send_as(Some(kind), &Delta { r#type: kind, sequence_number, output_index, item_id, delta: piece, place });
        self.events += 1;
    }

    fn close(&mut self, block: &Block, whole: &str) {
        match block {
            Block::Text => {
                let part = text_part(whole);
                self.item_event("output_text.done", json!({"content_index": 0, "text": whole, "logprobs": []}));
                self.item_event("content_part.done", json!({"content_index": 0, "part": part}));
                self.finish_item(
                    json!({"type": "message", "role": "assistant", "status": "completed", "content": [part]}),
                );
            }
            Block::Reasoning { ticket } => {
                let part = summary_part(whole);
                self.item_event("reasoning_summary_text.done", json!({"summary_index": 0, "text": whole}));
                self.item_event("reasoning_summary_part.done", json!({"summary_index": 0, "part": part}));
                self.finish_item(json!({"type": "reasoning", "summary": [part], "encrypted_content": ticket}));
            }
            Block::Call { id, name } if self.tools.is_function(name) => {
                let mut item = self.tools.item(id, name, whole);
                item["status"] = "completed".into();
                self.item_event("function_call_arguments.done", json!({"name": item["name"], "arguments": whole}));
                self.finish_item(item);
            }
            Block::Call { id, name } => self.converted_call(self.tools.item(id, name, whole)),
        }
    }

    fn end(&mut self, stop: Stop, mut usage: Usage) {
        usage += self.spent;
        let reason = match stop {
            Stop::Answer | Stop::Calls => None,
            Stop::OutputLimit => Some("max_output_tokens"),
            Stop::StepLimit => Some("max_messages"),
            Stop::Filter => Some("content_filter"),
        };
        self.start();
        let ending = json!({
            "status": if reason.is_some() { "incomplete" } else { "completed" },
            "incomplete_details": reason.map(|reason| json!({"reason": reason})),
            "completed_at": now(),
            "usage": Self::usage(usage),
        });
        overlay(&mut self.response, ending);
    }

    fn relay(&mut self, mut event: Value) {
        let kind = event["type"].as_str().unwrap_or_default();
        match kind.strip_prefix("response.").unwrap_or(kind) {
            // Ours go out with the first item, so that a failure before it still gets its status.
            "created" | "in_progress" | "queued" => return,
            "completed" | "incomplete" | "" => {
                self.start();
                return self.take_ending(remove(&mut event, "response"));
            }
            "output_item.added" => self.items += 1,
            "output_item.done" => {
                self.start();
                self.output().push(event["item"].clone());
            }
            "output_text.delta" | "output_text.done"
                if event["content_index"].is_null() || event["logprobs"].is_null() =>
            {
                fill(&mut event, json!({"content_index": 0, "logprobs": []}))
            }
            _ => {}
        }
        // llama-server leaves it out.
        if ["item", "item_id", "output_index"].iter().any(|name| event.get(name).is_some()) {
            let index = event["output_index"].as_u64().map(|index| self.own_items.saturating_add(index as usize));
            event["output_index"] = index.unwrap_or(self.items.saturating_sub(1)).into();
        }
        self.send(event);
    }

    fn finish(&mut self) -> Value {
        if self.outbox.is_streaming() {
            self.start();
            self.send_snapshot(match self.response["status"].as_str() {
                Some("completed") => "response.completed",
                Some("failed") => "response.failed",
                _ => "response.incomplete",
            });
            self.outbox.send_done();
        }
        self.response.take()
    }

    /// The SDKs raise on a nested `error`, and other clients wait for `response.failed`.
    fn fail(&mut self, error: &ApiError) {
        let mut event = error.for_openai();
        let details = event["error"].clone();
        fill(
            &mut event,
            json!({"type": "error", "code": details["code"], "message": details["message"], "param": details["param"]}),
        );
        self.send(event);
        self.set_failed(error);
        self.finish();
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

fn summary_part(text: &str) -> Value {
    json!({"type": "summary_text", "text": text})
}
