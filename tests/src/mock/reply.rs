//! What the mock answers, and how that goes on the wire in each dialect.

use std::{
    io::{self, ErrorKind, Write},
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use super::{Api, Gate, Request, http};

#[derive(Clone, Default)]
pub struct Reply {
    /// One delta each.
    deltas: Vec<String>,
    reasoning: Option<String>,
    calls: Vec<(String, String)>,
    /// `length` or `content_filter`.
    incomplete: Option<&'static str>,
    input_tokens: Option<Option<usize>>,
    /// Replaces the stream.
    raw: Option<String>,
    raw_ending: String,
    /// A status and a body, in place of a stream.
    whole: Option<(u16, Vec<u8>)>,
    headers: Vec<(String, String)>,
    /// These take effect just before the events that end the reply.
    pause: Option<Gate>,
    breaks_off: bool,
    chunk_bytes: Option<usize>,
}

impl Reply {
    pub fn text(text: &str) -> Self {
        let (first, second) = text.split_at(text.floor_char_boundary(text.len() / 2));
        Self::deltas([first, second].map(String::from))
    }

    pub fn deltas(deltas: impl IntoIterator<Item = String>) -> Self {
        Self { deltas: deltas.into_iter().filter(|delta| !delta.is_empty()).collect(), ..Self::default() }
    }

    pub fn shell(command: &str) -> Self {
        Self::default().and_shell(command)
    }

    pub fn call(name: &str, arguments: impl ToString) -> Self {
        Self::default().and_call(name, arguments)
    }

    /// A stream of these events, exactly.
    pub fn events(events: impl IntoIterator<Item = Value>) -> Self {
        Self::raw(events.into_iter().map(|event| format!("data: {event}\n\n")).collect::<String>())
    }

    pub fn raw(stream: impl Into<String>) -> Self {
        Self { raw: Some(stream.into()), ..Self::default() }
    }

    /// The part of a raw stream that a pause holds back.
    pub fn ending_with(self, ending: &str) -> Self {
        Self { raw_ending: ending.to_owned(), ..self }
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::bytes(status, body.to_string())
    }

    pub fn bytes(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { whole: Some((status, body.into())), ..Self::default() }
    }

    pub fn error(status: u16, code: &str, message: &str) -> Self {
        Self::json(status, &json!({"error": {"code": code, "message": message}}))
    }

    pub fn and_shell(self, command: &str) -> Self {
        self.and_call("shell", json!({"command": command}))
    }

    pub fn and_call(mut self, name: &str, arguments: impl ToString) -> Self {
        self.calls.push((name.to_owned(), arguments.to_string()));
        self
    }

    pub fn reasoning(self, text: &str) -> Self {
        Self { reasoning: Some(text.to_owned()), ..self }
    }

    pub fn cut_at_the_output_limit(self) -> Self {
        Self { incomplete: Some("length"), ..self }
    }

    pub fn filtered(self) -> Self {
        Self { incomplete: Some("content_filter"), ..self }
    }

    /// Reports this many input tokens, or no usage at all.
    pub fn usage(self, input_tokens: Option<usize>) -> Self {
        Self { input_tokens: Some(input_tokens), ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Streams the deltas, and the ending only once the gate opens.
    pub fn paused_by(self, gate: &Gate) -> Self {
        Self { pause: Some(gate.clone()), ..self }
    }

    /// Streams the deltas, or half of a body, and then drops the connection.
    pub fn broken_off(self) -> Self {
        Self { breaks_off: true, ..self }
    }

    pub fn in_chunks_of(self, bytes: usize) -> Self {
        Self { chunk_bytes: Some(bytes), ..self }
    }

    pub(super) fn write(&self, stream: &mut impl Write, request: &Request, issuer: u16) -> io::Result<()> {
        static REPLIES: AtomicUsize = AtomicUsize::new(0);
        if let Some((status, body)) = &self.whole {
            self.pause.iter().for_each(Gate::wait);
            let sent = if request.method == "HEAD" { 0 } else { body.len() >> usize::from(self.breaks_off) };
            stream.write_all(&[http::head(*status, &self.headers, body.len()).as_bytes(), &body[..sent]].concat())?;
            return if self.breaks_off { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) };
        }
        let number = REPLIES.fetch_add(1, Ordering::Relaxed);
        let usage = self.input_tokens.unwrap_or(Some(request.tokens)).map(|input| {
            let output = self.deltas.iter().chain(self.calls.iter().map(|(_, arguments)| arguments));
            (input, output.map(String::len).sum::<usize>() / 4 + 1)
        });
        let (start, ending) = match (&self.raw, request.api) {
            (Some(raw), _) => (raw.clone(), self.raw_ending.clone()),
            (None, Api::Responses) => self.as_responses(number, usage, issuer),
            (None, Api::Chat) => self.as_chat(number, usage),
        };

        let chunks = |text: &str| {
            text.as_bytes().chunks(self.chunk_bytes.unwrap_or(1 << 16)).map(http::chunk).collect::<Vec<_>>()
        };
        let mut stream = io::BufWriter::with_capacity(if self.chunk_bytes.is_some() { 0 } else { 1 << 16 }, stream);
        stream.write_all(http::STREAM_START)?;
        chunks(&start).iter().try_for_each(|chunk| stream.write_all(chunk))?;
        if let Some(gate) = &self.pause {
            stream.flush()?;
            gate.wait();
        }
        if self.breaks_off {
            return stream.flush().and(Err(ErrorKind::ConnectionAborted.into()));
        }
        chunks(&ending).iter().chain([&http::chunk(b"")]).try_for_each(|chunk| stream.write_all(chunk))?;
        stream.flush()
    }

    fn as_responses(&self, number: usize, usage: Option<(usize, usize)>, issuer: u16) -> (String, String) {
        let event = |kind: &str, mut fields: Value| {
            fields["type"] = format!("response.{kind}").into();
            format!("event: response.{kind}\ndata: {fields}\n\n")
        };
        let id = |prefix: &str, index: usize| {
            format!("{prefix}_{number}_{index}{}", if self.reasoning.is_some() { "_rs" } else { "" })
        };
        let mut start = event("created", json!({"response": {"status": "in_progress"}}));
        let mut items = Vec::new();
        if let Some(text) = &self.reasoning {
            start += &event("reasoning_summary_text.delta", json!({"delta": text}));
            let (summary, blob) =
                (json!([{"type": "summary_text", "text": text}]), format!("sealed-by-{issuer}-{number}"));
            items.push(json!({"type": "reasoning", "id": format!("rs_{number}"), "summary": summary, "encrypted_content": blob}));
        }
        if !self.deltas.is_empty() {
            start.extend(
                self.deltas
                    .iter()
                    .map(|delta| event("output_text.delta", json!({"item_id": id("msg", 0), "delta": delta}))),
            );
            let content = json!([{"type": "output_text", "text": self.deltas.concat(), "annotations": []}]);
            let phase = if self.calls.is_empty() { "final_answer" } else { "commentary" };
            items.push(json!({"type": "message", "id": id("msg", 0), "role": "assistant", "status": "completed", "phase": phase, "content": content}));
        }
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let call_id = format!("call_{number}_{index}");
            items.push(json!({"type": "function_call", "id": id("fc", index), "call_id": call_id, "name": name, "arguments": arguments}));
        }
        start.extend(
            items
                .iter()
                .enumerate()
                .map(|(index, item)| event("output_item.done", json!({"output_index": index, "item": item}))),
        );

        let status = if self.incomplete.is_some() { "incomplete" } else { "completed" };
        let details = self.incomplete.map(|reason| json!({"reason": reason.replace("length", "max_output_tokens")}));
        let usage = usage.map(|(input, output)| json!({"input_tokens": input, "output_tokens": output}));
        (
            start,
            event(
                status,
                json!({"response": {"status": status, "output": items, "incomplete_details": details, "usage": usage}}),
            ),
        )
    }

    fn as_chat(&self, number: usize, usage: Option<(usize, usize)>) -> (String, String) {
        let chunk = |delta: Value, finish: Option<&str>| {
            format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}))
        };
        let mut start = chunk(json!({"role": "assistant", "content": null}), None);
        start.extend(self.reasoning.iter().map(|text| chunk(json!({"reasoning_content": text}), None)));
        start.extend(self.deltas.iter().map(|text| chunk(json!({"content": text}), None)));
        for (index, (name, arguments)) in self.calls.iter().enumerate() {
            let (first, second) = arguments.split_at(arguments.floor_char_boundary(arguments.len() / 2));
            let id = format!("call_{number}_{index}");
            start += &chunk(
                json!({"tool_calls": [{"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": first}}]}),
                None,
            );
            start += &chunk(json!({"tool_calls": [{"index": index, "function": {"arguments": second}}]}), None);
        }

        let mut ending =
            chunk(json!({}), self.incomplete.or(Some(if self.calls.is_empty() { "stop" } else { "tool_calls" })));
        ending.extend(usage.map(|(input, output)| {
            format!(
                "data: {}\n\n",
                json!({"choices": [], "usage": {"prompt_tokens": input, "completion_tokens": output}})
            )
        }));
        (start, ending + "data: [DONE]\n\n")
    }
}
