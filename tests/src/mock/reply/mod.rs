//! What the mock answers, and how that goes on the wire in each dialect.

mod dialects;

use std::{
    io::{self, ErrorKind, Write},
    sync::atomic::{AtomicUsize, Ordering},
};

use serde_json::{Value, json};

use super::{Api, Gate, Request, http, rules, yandex};

#[derive(Clone, Default)]
pub struct Reply {
    /// One delta each.
    deltas: Vec<String>,
    reasoning: Option<String>,
    calls: Vec<(String, String)>,
    /// `length` or `content_filter`.
    incomplete: Option<&'static str>,
    input_tokens: Option<Option<usize>>,
    cached_tokens: usize,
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

    pub fn cached(self, cached_tokens: usize) -> Self {
        Self { cached_tokens, ..self }
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// With its calls as text, a few characters to a delta.
    pub(super) fn leaking(mut self, is_fenced: bool) -> Self {
        let text: String =
            self.calls.drain(..).map(|(name, arguments)| yandex::leaked(&name, &arguments, is_fenced)).collect();
        self.deltas.extend(text.chars().collect::<Vec<_>>().chunks(7).map(String::from_iter));
        self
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
            (None, Api::Responses) => {
                let has_shell = self.has_calls() && request.has_native_shell();
                self.as_responses(number, usage, issuer, has_shell)
            }
            (None, Api::Messages) => {
                self.as_messages(number, usage, || rules::signature(request, request.items().len(), issuer))
            }
            (None, Api::Gigachat) => self.as_gigachat(usage),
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
}
