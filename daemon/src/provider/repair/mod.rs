//! Mending what a model wrote: calls and reasoning that leaked into its text, and broken JSON.

mod json;
mod sieve;
mod syntax;
#[cfg(test)]
mod tests;

use agentd_protocol::{
    entry::{Call, Content, Part, Repair, Reply},
    method::Source,
    prompt::{Tool, ToolChoice},
};
use serde_json::Value;

pub use self::json::mend_arguments;
use self::{
    sieve::{Rules, Sieve, Sorted},
    syntax::Written,
};
use super::{Message, Observer, Prompt, Schema};
use crate::config::{Quirks, TextCalls, ToolSupport};

/// Stands between a decoder and its observer, which hears only what will stay prose.
pub struct Mender<'a> {
    prompt: &'a Prompt,
    rules: Rules<'a>,
    sieve: Sieve<'a>,
    observer: &'a mut dyn Observer,
}

impl<'a> Mender<'a> {
    pub fn new(quirks: &Quirks, prompt: &'a Prompt, observer: &'a mut dyn Observer) -> Self {
        let calls = match (quirks.tools, quirks.text_calls) {
            _ if prompt.options.tool_choice == ToolChoice::None => TextCalls::Off,
            (ToolSupport::None | ToolSupport::Guided, _) => TextCalls::Off,
            (ToolSupport::Prompt, TextCalls::Off) => TextCalls::Marked,
            (_, calls) => calls,
        };
        let expects_json = prompt.options.format.is_some();
        let rules = Rules { tools: &prompt.tools, calls, starts_thinking: quirks.starts_thinking, expects_json };
        Self { prompt, rules, sieve: Sieve::new(rules), observer }
    }

    pub fn finish(self, reply: &mut Reply) {
        for part in reply.parts.iter_mut().filter(|_| reply.cut.is_none()) {
            if let Content::Call(call) = &mut part.content
                && let Some(mended) = mend_arguments(&call.arguments)
            {
                call.arguments = mended;
                reply.repairs.push(Repair::Json);
            }
        }
        self.sort_text(reply);
        if let Some(held) = reply.text().strip_prefix(self.sieve.shown()) {
            self.observer.delta(Source::Text, held);
        }
    }

    /// From the reply rather than the deltas, so that the result never depends on how it was streamed.
    fn sort_text(&self, reply: &mut Reply) {
        let takes_calls = reply.calls().next().is_none() && reply.cut.is_none();
        let texts = reply.parts.iter_mut().enumerate().filter_map(|(index, part)| match &mut part.content {
            Content::Text { text } => Some((index, text)),
            _ => None,
        });
        let Some((index, text)) = texts.last() else { return };
        let sorted = Sieve::sort(
            Rules { calls: if takes_calls { self.rules.calls } else { TextCalls::Off }, ..self.rules },
            text,
        );
        let calls = self.calls_in(&sorted).unwrap_or_else(|flaw| {
            reply.flaw = Some(flaw);
            Vec::new()
        });
        let has_thought = sorted.prose.len() + sorted.tail.len() < text.len();
        *text = if calls.is_empty() { sorted.prose + &sorted.tail } else { sorted.prose };
        if !calls.is_empty() {
            // It was written as the final answer, which it no longer is.
            reply.parts[index].state.remove("phase");
            reply.repairs.push(Repair::TextCall);
            reply.parts.extend(calls.into_iter().map(|call| Part::from(Content::Call(call))));
        }
        if has_thought {
            reply.parts.insert(index, Content::Reasoning { text: sorted.reasoning }.into());
            reply.repairs.push(Repair::LeakedReasoning);
        }
    }

    /// Either every call is good, or none is made: a later one may rely on an earlier.
    fn calls_in(&self, sorted: &Sorted) -> Result<Vec<Call>, String> {
        if sorted.garbled.iter().chain(sorted.calls.iter().map(|(text, _)| text)).any(|text| self.is_echo(text)) {
            return Ok(Vec::new());
        }
        if sorted.garbled.is_some() {
            return Err("its arguments are cut off or are not valid JSON".into());
        }
        sorted.calls.iter().flat_map(|(_, calls)| calls).map(|call| checked(call, self.rules.tools)).collect()
    }

    /// Whether the model only repeats what it read in a file, a command's output or a message.
    fn is_echo(&self, written: &str) -> bool {
        let squeezed = |text: &str| text.split_whitespace().collect::<String>();
        let start = written.split_whitespace().next().unwrap_or_default();
        let (start, written) = (crate::text::head(start, 8), squeezed(written));
        [&self.prompt.instructions].into_iter().chain(&self.prompt.items).any(|item| match &item.message {
            Message::Instructions(text) | Message::User(text) | Message::Note(text) | Message::Result { text, .. } => {
                text.contains(start) && squeezed(text).contains(&written)
            }
            Message::Reply(_) | Message::Image(_) => false,
        })
    }
}

impl Observer for Mender<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        match source {
            Source::Text => self.sieve.push(text, self.observer),
            source => self.observer.delta(source, text),
        }
    }

    fn call(&mut self, index: usize, id: &str, name: &str, arguments: &str) {
        self.observer.call(index, id, name, arguments);
    }

    fn pause(&mut self) {
        self.observer.pause();
    }
}

/// Says what is wrong with a call whose arguments are JSON, if anything.
pub fn check_call(call: &Call, tools: &[Tool]) -> Result<(), String> {
    let arguments = serde_json::from_str(&call.arguments).map_err(|_| "its arguments are not a JSON object")?;
    checked(&Written { name: call.name.clone(), arguments, untyped: Vec::new() }, tools).map(drop)
}

fn checked(call: &Written, tools: &[Tool]) -> Result<Call, String> {
    let Written { name, arguments, untyped } = call;
    let tool = tools.iter().find(|tool| tool.name == *name).ok_or_else(|| format!("there is no tool `{name}`"))?;
    let mut arguments = arguments.clone();
    for key in untyped {
        let kind = &tool.parameters["properties"][key]["type"];
        let takes_text = kind == "string" || kind.as_array().is_some_and(|kinds| kinds.contains(&"string".into()));
        if !takes_text && let Some(typed) = arguments[key].as_str().and_then(|text| serde_json::from_str(text).ok()) {
            arguments[key] = typed;
        }
    }
    // Models write null for what they mean to leave out.
    let required = tool.parameters["required"].as_array();
    arguments.retain(|key, value| !value.is_null() || required.is_some_and(|keys| keys.iter().any(|it| it == key)));
    let arguments = Value::Object(arguments);
    Schema::compile(&tool.parameters)
        .and_then(|schema| schema.check(&arguments))
        .map_err(|problem| format!("its arguments do not fit `{name}`: {problem}"))?;
    Ok(Call { id: String::new(), name: name.clone(), arguments: arguments.to_string() })
}
