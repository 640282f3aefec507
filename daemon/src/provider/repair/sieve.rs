//! Sorts a reply's text, as it streams, into leaked reasoning, prose, and the calls that end it.

use std::ops::Range;

use agentd_protocol::{method::Source, prompt::Tool};

use super::{
    json::Stop,
    syntax::{Reader, Written},
};
use crate::{config::TextCalls, provider::Observer};

const THINKING: [(&str, &str); 2] = [("<think>", "</think>"), ("[THINK]", "[/THINK]")];

/// Up to here, held text is read again with every delta. Then only once it has doubled, to stay linear.
const EAGER_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub tools: &'a [Tool],
    pub calls: TextCalls,
    /// The prompt's template has opened the reasoning already.
    pub starts_thinking: bool,
    /// The answer itself is JSON, so an object with no marker is never a call.
    pub expects_json: bool,
}

pub struct Sieve<'a> {
    rules: Rules<'a>,
    text: String,
    phase: Phase,
    /// All before it has been passed on.
    position: usize,
    reasoning: Range<usize>,
    prose_start: usize,
    line_start: usize,
    /// The character and length of the open code fence.
    fence: Option<(u8, usize)>,
    is_in_code_span: bool,
    /// A failed reading got this far, so no call starts before it.
    read_until: usize,
    /// How much was held when it was last read.
    held: usize,
    garbled: Option<usize>,
}

enum Phase {
    Start,
    Thinking { end: &'static str },
    Prose,
}

/// A whole text, sorted.
pub struct Sorted {
    pub reasoning: String,
    pub prose: String,
    /// What follows the prose: each group of calls as it was written, and what it holds.
    pub calls: Vec<(String, Vec<Written>)>,
    /// All of the text that `calls` came from.
    pub tail: String,
    /// The end of the prose, where that is a call which cannot be read.
    pub garbled: Option<String>,
}

impl<'a> Sieve<'a> {
    pub fn new(rules: Rules<'a>) -> Self {
        Self {
            rules,
            text: String::new(),
            phase: Phase::Start,
            position: 0,
            reasoning: 0..0,
            prose_start: 0,
            line_start: 0,
            fence: None,
            is_in_code_span: false,
            read_until: 0,
            held: 0,
            garbled: None,
        }
    }

    /// Passes on all that cannot belong to a call.
    pub fn push(&mut self, delta: &str, observer: &mut dyn Observer) {
        self.text.push_str(delta);
        let held = self.text.len() - self.position;
        if held <= EAGER_BYTES || held >= 2 * self.held {
            self.advance(false, observer);
            self.held = self.text.len() - self.position;
        }
    }

    /// The prose that has been passed on.
    pub fn shown(&self) -> &str {
        if matches!(self.phase, Phase::Prose) { &self.text[self.prose_start..self.position] } else { "" }
    }

    pub fn sort(rules: Rules<'a>, text: &str) -> Sorted {
        Self { text: text.to_owned(), ..Self::new(rules) }.finish()
    }

    fn finish(mut self) -> Sorted {
        let calls = self.advance(true, &mut ());
        let (text, tail) = self.text.split_at(self.position);
        Sorted {
            reasoning: text[self.reasoning].trim().to_owned(),
            prose: text[self.prose_start..].to_owned(),
            garbled: self.garbled.filter(|_| calls.is_empty()).map(|start| text[start..].to_owned()),
            tail: tail.to_owned(),
            calls,
        }
    }

    fn advance(&mut self, is_final: bool, observer: &mut dyn Observer) -> Vec<(String, Vec<Written>)> {
        if !self.pass_reasoning(is_final, observer) {
            return Vec::new();
        }
        let start = self.position;
        let calls = self.pass_prose(is_final);
        observer.delta(Source::Text, &self.text[start..self.position]);
        calls
    }

    /// Returns whether the prose has begun.
    fn pass_reasoning(&mut self, is_final: bool, observer: &mut dyn Observer) -> bool {
        if let Phase::Start = self.phase {
            let text = self.text.trim_start();
            let opened = THINKING.iter().find(|(start, _)| text.starts_with(start));
            if opened.is_none() && !is_final && THINKING.iter().any(|(start, _)| start.starts_with(text)) {
                return false;
            }
            self.position = opened.map_or(0, |(start, _)| self.text.len() - text.len() + start.len());
            self.reasoning = self.position..self.position;
            let opened = opened.or(THINKING.first().filter(|_| self.rules.starts_thinking));
            self.phase = opened.map_or(Phase::Prose, |(_, end)| Phase::Thinking { end });
        }
        let Phase::Thinking { end } = self.phase else { return true };
        let rest = &self.text[self.position..];
        let found = rest.find(end);
        let known = found.unwrap_or(rest.floor_char_boundary(rest.len().saturating_sub(end.len())));
        observer.delta(Source::Reasoning, &rest[..known]);
        let prose = found.map(|found| rest[found + end.len()..].trim_start());
        self.position += known;
        match prose {
            Some(prose) if is_final || !prose.is_empty() => {
                self.reasoning.end = self.position;
                self.position = self.text.len() - prose.len();
            }
            // Never closed, so it was no reasoning.
            None if is_final => self.position = 0,
            _ => return false,
        }
        (self.phase, self.prose_start, self.line_start) = (Phase::Prose, self.position, self.position);
        true
    }

    /// Stops at the end of the text, or where calls may run to its end.
    fn pass_prose(&mut self, is_final: bool) -> Vec<(String, Vec<Written>)> {
        if self.rules.calls == TextCalls::Off || self.rules.tools.is_empty() {
            self.position = self.text.len();
        }
        while let Some(&byte) = self.text.as_bytes().get(self.position) {
            if self.may_start_call(byte) {
                let mut reader = Reader::new(&self.text[self.position..], is_final);
                match self.read_calls(&mut reader) {
                    Ok(calls) => return calls,
                    Err(Stop::Incomplete) if !is_final => return Vec::new(),
                    Err(stop) => {
                        let is_cut = stop == Stop::Incomplete;
                        let ends_like_call = || self.text.trim_end().ends_with(['}', ']', '>', '`']);
                        // Judged by the whole text, so only once that is known.
                        if is_final && reader.is_garbled && byte != b'{' && (is_cut || ends_like_call()) {
                            self.garbled = Some(self.position);
                        }
                        self.read_until = self.text.len() - if is_cut { 0 } else { reader.rest.len() };
                    }
                }
            }
            match byte {
                b'\n' => self.end_line(),
                b'`' => self.is_in_code_span = !self.is_in_code_span,
                _ => {}
            }
            // Past the first byte of the prose, only these can start a call or change where we are.
            let rest = &self.text.as_bytes()[self.position + 1..];
            let plain = rest.iter().position(|byte| matches!(byte, b'\n' | b'`' | b'<' | b'[' | b'T'));
            self.position += 1 + plain.unwrap_or(rest.len());
        }
        Vec::new()
    }

    fn may_start_call(&self, byte: u8) -> bool {
        let is_first = self.position == self.prose_start;
        let is_opener = match byte {
            b'<' | b'[' | b'T' => true,
            b'`' => self.rules.calls == TextCalls::Fenced && self.position == self.line_start,
            b'{' => is_first && !self.rules.expects_json,
            _ => is_first && self.rules.calls == TextCalls::Fenced,
        };
        if !is_opener || self.position < self.read_until || self.fence.is_some() || self.is_in_code_span {
            return false;
        }
        let line = &self.text[self.line_start..self.position];
        !([">", "    ", "\t"].iter().any(|quote| line.starts_with(quote)) || line.ends_with(['"', '\'', '«', '“']))
    }

    /// Succeeds only for calls that run to the end of the text: one with prose after it is an example.
    fn read_calls(&self, reader: &mut Reader<'_>) -> Result<Vec<(String, Vec<Written>)>, Stop> {
        let is_tool = |name: &str| self.rules.tools.iter().any(|tool| tool.name == name);
        let allows_fences = self.rules.calls == TextCalls::Fenced;
        let mut groups = Vec::new();
        loop {
            let text = reader.rest;
            let is_first = groups.is_empty() && self.position == self.prose_start;
            let may_be_name = |tool: &Tool| text.starts_with(&tool.name) || tool.name.starts_with(text);
            if allows_fences && reader.peek("```")? {
                reader.fenced(is_tool)?;
            } else if is_first
                && (reader.peek("{\"name\"")? || (allows_fences && self.rules.tools.iter().any(may_be_name)))
            {
                if text.starts_with('{') { reader.described() } else { reader.named("") }?;
                if !reader.calls.iter().all(|call| is_tool(&call.name)) {
                    return Err(Stop::Mismatch);
                }
            } else {
                reader.marked()?;
            }
            if reader.calls.is_empty() {
                return Err(Stop::Mismatch);
            }
            groups.push((text[..text.len() - reader.rest.len()].to_owned(), std::mem::take(&mut reader.calls)));
            reader.rest = reader.rest.trim_start();
            if reader.rest.is_empty() {
                return if reader.is_final { Ok(groups) } else { Err(Stop::Incomplete) };
            }
        }
    }

    fn end_line(&mut self) {
        let line = self.text[self.line_start..self.position].trim().as_bytes();
        if let Some(&mark @ (b'`' | b'~')) = line.first() {
            let length = line.iter().take_while(|byte| **byte == mark).count();
            self.fence = match self.fence {
                None if length >= 3 && !line[length..].contains(&b'`') => Some((mark, length)),
                Some((open, least)) if open == mark && length >= least && length == line.len() => None,
                fence => fence,
            };
        }
        (self.line_start, self.is_in_code_span) = (self.position + 1, false);
    }
}
