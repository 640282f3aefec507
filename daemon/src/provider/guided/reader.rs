//! Takes a guided reply apart: an answer as it streams, and all of it at the end.

use std::sync::LazyLock;

use agentd_protocol::{
    entry::{Call, Content, Cut, Reply},
    method::Source,
};
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::provider::{Observer, Prompt, repair};

/// A reply that has not opened its answer by now is not streamed.
const MAX_OPENING_BYTES: usize = 256;

/// A reply that ends in this much of one short piece over and over would go on so until its limit.
const LOOP_BYTES: usize = 800;
const MAX_PIECE_BYTES: usize = 200;

/// Stands between a decoder and its observer, which hears the answer without its JSON.
pub struct Reader<'a> {
    prompt: &'a Prompt,
    observer: &'a mut dyn Observer,
    phase: Phase,
    /// All of the text that has come.
    written: String,
    /// What has come and has not been passed on.
    unread: String,
    /// As much of the answer as has been passed on.
    answer: String,
}

enum Phase {
    Opening,
    InAnswer,
    /// The rest waits for the whole reply.
    Holding,
    /// The server has ignored the schema.
    Prose,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: Option<String>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    #[serde(borrow)]
    answer: Option<&'a RawValue>,
}

impl<'a> Reader<'a> {
    pub fn new(prompt: &'a Prompt, observer: &'a mut dyn Observer) -> Self {
        Self {
            prompt,
            observer,
            phase: Phase::Opening,
            written: String::new(),
            unread: String::new(),
            answer: String::new(),
        }
    }

    /// The reply so far, as one that was cut off, if the model is caught in a loop.
    pub fn runaway(&self) -> Option<Reply> {
        let parts = || vec![Content::Text { text: self.written.clone() }.into()];
        self.has_had_enough().then(|| Reply { parts: parts(), cut: Some(Cut::OutputLimit), ..Reply::default() })
    }

    /// Puts the call or the answer in the place of the reply's JSON.
    pub fn finish(self, reply: &mut Reply) {
        let text = reply.text();
        if !text.trim_start().starts_with('{') {
            return;
        }
        let json = repair::mend_arguments(&text).unwrap_or_else(|| text.clone());
        let content = match serde_json::from_str(&json) {
            Ok(Written { answer: Some(answer), .. }) => {
                let text = serde_json::from_str(answer.get()).unwrap_or_else(|_| answer.get().to_owned());
                Content::Text { text }
            }
            Ok(Written { name: Some(name), arguments, .. }) => {
                let arguments = arguments.map_or("{}", RawValue::get).to_owned();
                let call = Call { id: String::new(), name, arguments };
                if let Err(flaw) = repair::check_call(&call, &self.prompt.tools) {
                    reply.flaw = Some(flaw);
                    return;
                }
                // Only spaces can have been cut off a whole call.
                reply.cut = None;
                Content::Call(call)
            }
            Ok(_) => return,
            Err(_) if reply.cut.is_some() => cut_call(&text).unwrap_or(Content::Text { text: self.answer }),
            Err(error) => {
                reply.flaw = Some(format!("it is not one JSON object: {error}"));
                return;
            }
        };
        reply.parts.retain(|part| !matches!(part.content, Content::Text { .. }));
        reply.parts.push(content.into());
    }

    fn read_opening(&mut self) {
        static OPENING: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"^\s*\{\s*"answer"\s*:\s*""#).expect("the pattern is valid"));
        if let Some(opening) = OPENING.find(&self.unread) {
            self.phase = Phase::InAnswer;
            self.unread.drain(..opening.end());
        } else if self.unread.trim_start().starts_with(|first| first != '{') {
            self.phase = Phase::Prose;
        } else if self.unread.len() > MAX_OPENING_BYTES {
            self.phase = Phase::Holding;
        }
    }

    fn read_answer(&mut self) {
        /// Up to the closing quote, or to an escape or a surrogate pair that is not whole yet.
        static SETTLED: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"^(?:[^"\\]|\\[^u]|\\u(?i:d[89ab]..\\u....|d[0-7]..|[^d]...))*"#)
                .expect("the pattern is valid")
        });
        let end = SETTLED.find(&self.unread).map_or(0, |settled| settled.end());
        let Ok(text) = serde_json::from_str::<String>(&format!("\"{}\"", &self.unread[..end])) else {
            self.phase = Phase::Holding;
            return;
        };
        self.unread.drain(..end);
        if self.unread.starts_with('"') {
            self.phase = Phase::Holding;
        }
        self.answer.push_str(&text);
        self.observer.delta(Source::Text, &text);
    }
}

/// As much of a call as there is, which is then refused like a native one that is cut off.
fn cut_call(text: &str) -> Option<Content> {
    static OPENING: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*"#).expect("the pattern is valid")
    });
    let opening = OPENING.captures(text)?;
    let (name, arguments) = (opening[1].to_owned(), text[opening[0].len()..].to_owned());
    Some(Content::Call(Call { id: String::new(), name, arguments }))
}

impl Observer for Reader<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        if source != Source::Text {
            return self.observer.delta(source, text);
        }
        self.written.push_str(text);
        self.unread.push_str(text);
        if let Phase::Opening = self.phase {
            self.read_opening();
        }
        match self.phase {
            Phase::InAnswer => self.read_answer(),
            Phase::Prose => self.observer.delta(Source::Text, &std::mem::take(&mut self.unread)),
            Phase::Opening | Phase::Holding => {}
        }
    }

    fn has_had_enough(&self) -> bool {
        let Some(end) = self.written.as_bytes().last_chunk::<LOOP_BYTES>() else { return false };
        (1..=MAX_PIECE_BYTES).any(|piece| end[piece..] == end[..LOOP_BYTES - piece])
    }

    fn pause(&mut self) {
        self.observer.pause();
    }
}

#[cfg(test)]
mod tests {
    use agentd_protocol::prompt::Tool;
    use serde_json::json;

    use super::*;
    use crate::provider::Tools;

    #[derive(Default)]
    struct Heard(String);

    impl Observer for Heard {
        fn delta(&mut self, source: Source, text: &str) {
            self.0.push_str(if source == Source::Text { text } else { "" });
        }
    }

    /// Returns what was streamed as text, and the finished reply in short.
    fn read(written: &str, cut: Option<Cut>, piece_chars: usize) -> (String, String) {
        let parameters = json!({"type": "object", "properties": {"x": {"type": "string", "pattern": "^a"}}});
        let tools = Tools::new(vec![Tool { name: "t".into(), description: String::new(), parameters }]);
        let prompt = Prompt { tools, ..Prompt::new("", [], "") };
        let mut heard = Heard::default();
        let mut reader = Reader::new(&prompt, &mut heard);
        for piece in written.chars().collect::<Vec<_>>().chunks(piece_chars) {
            reader.delta(Source::Text, &String::from_iter(piece));
        }
        let mut reply = Reply { parts: vec![Content::Text { text: written.into() }.into()], cut, ..Reply::default() };
        reader.finish(&mut reply);
        let outcome = match (reply.calls().next(), &reply.flaw) {
            (Some(call), _) => format!("{}{}{}", reply.text(), call.name, call.arguments),
            (None, Some(_)) => "flawed".into(),
            (None, None) => reply.text(),
        };
        (heard.0, outcome)
    }

    #[test]
    fn a_reply_reads_the_same_however_it_is_split() {
        let cut = Some(Cut::OutputLimit);
        let cases = [
            (r#" { "answer" : "a\n\"б\"\\ \u00e9\uD83E\udd80" } "#, None, "a\n\"б\"\\ é🦀", "a\n\"б\"\\ é🦀"),
            (r#"{"answer": {"a": [1]}}"#, None, "", r#"{"a": [1]}"#),
            (r#"{"answer": "half of it\ud83e"#, cut, "half of it", "half of it"),
            (r#"{"name": "t", "arguments": {"x": "a"}}"#, None, "", r#"t{"x": "a"}"#),
            (r#"{"arguments": {"x": "a",}, "name": "t"}"#, None, "", r#"t{"x": "a"}"#),
            (r#"{"name": "t", "arguments": {"x": "a"#, cut, "", r#"t{"x": "a"#),
            (r#"{"name": "t", "arguments": {"x": "a"#, None, "", "flawed"),
            (r#"{"name": "t", "arguments": {"x": "b"}}"#, None, "", "flawed"),
            (r#"{"name": "other", "arguments": {}}"#, None, "", "flawed"),
            (r#"{"city": "Oslo"}"#, None, "", r#"{"city": "Oslo"}"#),
            ("\nPlain {words}", None, "\nPlain {words}", "\nPlain {words}"),
        ];
        for (written, cut, streamed, outcome) in cases {
            for piece_chars in [1, 2, 7, 1000] {
                assert_eq!(read(written, cut, piece_chars), (streamed.into(), outcome.into()), "{written}");
            }
        }
    }
}
