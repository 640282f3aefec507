//! A reply as each dialect's events: those up to its ending, and the ending.

use serde_json::{Value, json};

use super::Reply;

/// Input and output tokens.
type Usage = Option<(usize, usize)>;

fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2)).into()
}

fn named_event(kind: &str, mut fields: Value) -> String {
    fields["type"] = kind.into();
    format!("event: {kind}\ndata: {fields}\n\n")
}

impl Reply {
    pub(super) fn as_responses(&self, number: usize, usage: Usage, issuer: u16, has_shell: bool) -> (String, String) {
        let event = |kind: &str, mut fields: Value| {
            if let Some(response) = fields.get_mut("response") {
                (response["id"], response["object"]) = (format!("resp_{number}").into(), "response".into());
                (response["created_at"], response["model"]) = (1.into(), "m".into());
            }
            named_event(&format!("response.{kind}"), fields)
        };
        let id = |prefix: &str, index: usize| {
            format!("{prefix}_{number}_{index}{}", if self.reasoning.is_some() { "_rs" } else { "" })
        };
        let mut start = event("created", json!({"response": {"status": "in_progress", "output": []}}));
        let mut items = Vec::new();
        // `blank` holds the fields that are still empty when the item is announced.
        let mut add = |item: Value, blank: Value, events: Vec<(&str, Value)>| {
            let (index, mut begun) = (items.len(), item.clone());
            blank.as_object().unwrap().iter().for_each(|(key, value)| begun[key] = value.clone());
            start += &event("output_item.added", json!({"output_index": index, "item": begun}));
            for (kind, mut fields) in events {
                (fields["output_index"], fields["item_id"]) = (index.into(), item["id"].clone());
                start += &event(kind, fields);
            }
            start += &event("output_item.done", json!({"output_index": index, "item": item}));
            items.push(item);
        };
        if let Some(text) = &self.reasoning {
            let (part, blob) =
                (|text| json!({"type": "summary_text", "text": text}), format!("sealed-by-{issuer}-{number}"));
            let item = json!({"type": "reasoning", "id": format!("rs_{number}"), "summary": [part(text.as_str())], "encrypted_content": blob});
            let events = vec![
                ("reasoning_summary_part.added", json!({"summary_index": 0, "part": part("")})),
                ("reasoning_summary_text.delta", json!({"summary_index": 0, "delta": text})),
                ("reasoning_summary_text.done", json!({"summary_index": 0, "text": text})),
                ("reasoning_summary_part.done", json!({"summary_index": 0, "part": part(text)})),
            ];
            add(item, json!({"summary": [], "encrypted_content": "sealed"}), events);
        }
        if !self.deltas.is_empty() {
            let (text, part) =
                (self.deltas.concat(), |text| json!({"type": "output_text", "text": text, "annotations": []}));
            let phase = if self.calls.is_empty() { "final_answer" } else { "commentary" };
            let item = json!({"type": "message", "id": id("msg", 0), "role": "assistant", "status": "completed", "phase": phase, "content": [part(text.as_str())]});
            let mut events = vec![("content_part.added", json!({"content_index": 0, "part": part("")}))];
            events.extend(
                self.deltas
                    .iter()
                    .map(|delta| ("output_text.delta", json!({"content_index": 0, "delta": delta, "logprobs": []}))),
            );
            events.push(("output_text.done", json!({"content_index": 0, "text": text, "logprobs": []})));
            events.push(("content_part.done", json!({"content_index": 0, "part": part(&text)})));
            add(item, json!({"status": "in_progress", "content": []}), events);
        }
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let call_id = format!("call_{number}_{index}");
            if has_shell && name == "shell" {
                let mut action: Value = serde_json::from_str(arguments).unwrap();
                if let Some(command) = action.as_object_mut().unwrap().remove("command") {
                    action["commands"] = json!([command]);
                }
                let item = json!({"type": "shell_call", "id": id("sh", index), "call_id": call_id, "status": "completed", "action": action});
                add(item, json!({"status": "in_progress"}), Vec::new());
                continue;
            }
            let item = json!({"type": "function_call", "id": id("fc", index), "call_id": call_id, "name": name, "arguments": arguments});
            let mut events =
                halves(arguments).map(|half| ("function_call_arguments.delta", json!({"delta": half}))).to_vec();
            events.push(("function_call_arguments.done", json!({"name": name, "arguments": arguments})));
            add(item, json!({"arguments": ""}), events);
        }

        let status = if self.incomplete.is_some() { "incomplete" } else { "completed" };
        let details = self.incomplete.map(|reason| json!({"reason": reason.replace("length", "max_output_tokens")}));
        let usage = usage.map(|(input, output)| {
            json!({
                "input_tokens": input,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": input + output,
            })
        });
        (
            start,
            event(
                status,
                json!({"response": {"status": status, "output": items, "incomplete_details": details, "usage": usage}}),
            ),
        )
    }

    pub(super) fn as_chat(&self, number: usize, usage: Usage) -> (String, String) {
        let mut start = self.text_chunks();
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let ([first, second], id) = (halves(arguments), format!("call_{number}_{index}"));
            let begun =
                json!({"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": first}});
            start += &chunk(json!({"tool_calls": [begun]}), None, None);
            start += &chunk(json!({"tool_calls": [{"index": index, "function": {"arguments": second}}]}), None, None);
        }

        let mut ending =
            chunk(json!({}), self.incomplete.or(Some(if self.calls.is_empty() { "stop" } else { "tool_calls" })), None);
        ending.extend(usage.map(|(input, output)| {
            let cached = json!({"cached_tokens": self.cached_tokens});
            let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output, "prompt_tokens_details": cached});
            format!("data: {}\n\n", json!({"choices": [], "usage": usage}))
        }));
        (start, ending + "data: [DONE]\n\n")
    }

    /// It makes one call at a time, so any further ones are left out.
    pub(super) fn as_gigachat(&self, usage: Usage) -> (String, String) {
        let mut start = self.text_chunks();
        let mut reason = "stop";
        if let Some((name, arguments)) = self.calls.first() {
            let arguments = serde_json::from_str::<Value>(arguments).ok();
            reason = if arguments.is_some() { "function_call" } else { "error" };
            let call = json!({"name": name, "arguments": arguments});
            start += &chunk(
                json!({"function_call": call, "functions_state_id": "5b0c2f6e-91d4-4a37-8c55-0e7a3d1f42b9"}),
                None,
                None,
            );
        }
        let reason = self.incomplete.map_or(reason, |why| if why == "length" { why } else { "blacklist" });
        let usage = usage.map(|(input, output)| {
            json!({"prompt_tokens": input - self.cached_tokens, "completion_tokens": output, "precached_prompt_tokens": self.cached_tokens})
        });
        (start, chunk(json!({"content": ""}), Some(reason), usage) + "data: [DONE]\n\n")
    }

    pub(super) fn as_messages(
        &self,
        number: usize,
        usage: Usage,
        signature: impl FnOnce() -> String,
    ) -> (String, String) {
        let counts = usage.map(|(input, _)| {
            json!({"input_tokens": input - self.cached_tokens, "cache_read_input_tokens": self.cached_tokens, "output_tokens": 1})
        });
        let message = json!({"id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": "m", "content": [], "usage": counts});
        let mut start = named_event("message_start", json!({"message": message})) + &named_event("ping", json!({}));
        let mut indexes = 0..;
        let mut add = |block: Value, deltas: Vec<Value>| {
            let index = indexes.next();
            start += &named_event("content_block_start", json!({"index": index, "content_block": block}));
            start.extend(
                deltas.iter().map(|delta| named_event("content_block_delta", json!({"index": index, "delta": delta}))),
            );
            start += &named_event("content_block_stop", json!({"index": index}));
        };
        if let Some(text) = &self.reasoning {
            let deltas = vec![
                json!({"type": "thinking_delta", "thinking": text}),
                json!({"type": "signature_delta", "signature": signature()}),
            ];
            add(json!({"type": "thinking", "thinking": "", "signature": ""}), deltas);
        }
        if !self.deltas.is_empty() {
            add(
                json!({"type": "text", "text": ""}),
                self.deltas.iter().map(|text| json!({"type": "text_delta", "text": text})).collect(),
            );
        }
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let deltas = halves(arguments).map(|half| json!({"type": "input_json_delta", "partial_json": half}));
            add(
                json!({"type": "tool_use", "id": format!("toolu_{number}_{index}"), "name": name, "input": {}}),
                deltas.into(),
            );
        }

        let reason = match self.incomplete {
            Some("length") => "max_tokens",
            Some(_) => "refusal",
            None if self.calls.is_empty() => "end_turn",
            None => "tool_use",
        };
        let last = json!({"delta": {"stop_reason": reason, "stop_sequence": null}, "usage": {"output_tokens": usage.map_or(0, |(_, output)| output)}});
        (start, named_event("message_delta", last) + &named_event("message_stop", json!({})))
    }

    fn text_chunks(&self) -> String {
        let mut start = chunk(json!({"role": "assistant", "content": null}), None, None);
        start.extend(self.reasoning.iter().map(|text| chunk(json!({"reasoning_content": text}), None, None)));
        start.extend(self.deltas.iter().map(|text| chunk(json!({"content": text}), None, None)));
        start
    }
}

fn chunk(delta: Value, finish: Option<&str>, usage: Option<Value>) -> String {
    let mut chunk = json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]});
    usage.into_iter().for_each(|usage| chunk["usage"] = usage);
    format!("data: {chunk}\n\n")
}
