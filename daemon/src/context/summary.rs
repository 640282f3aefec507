//! Getting a summary: from the model in one request or in pieces, or else a digest by code.

use std::{sync::Arc, time::Duration};

use agentd_protocol::{
    entry::{Content, Reply, Usage},
    method::Source,
    prompt::{Options, ToolChoice},
};
use anyhow::{Context, Result, bail};
use tokio::task;
use tokio_util::sync::CancellationToken;

use super::{
    NOTE_START, Settings,
    plan::{self, Bounds, Budgets},
    record::Record,
    tokens::Counter,
};
use crate::{
    config::Strategy,
    provider::{Failure, Item, Kind, Message, Model, Observer, Prompt, Purpose},
    text,
};

/// For a reply that is no use. Failed requests have their own retries.
const ATTEMPTS: usize = 2;

/// Bounds what one summary can cost. Of a longer history, the middle is left to the log.
const MAX_PIECES: u64 = 32;

/// Several times what any language needs.
const MAX_BYTES_PER_BUDGETED_TOKEN: usize = 24;

const MIN_PIECE_TOKENS: u64 = 300;

/// For the headings and roles around the instruction.
const FRAME_TOKENS: u64 = 80;

pub struct Request {
    pub model: Arc<Model>,
    pub settings: Settings,
    /// A prompt that was just sent, or is about to be, so that the provider has it cached.
    pub prompt: Prompt,
    pub prompt_tokens: u64,
    /// The largest request that the model takes.
    pub capacity: u64,
    pub focus: Option<String>,
    pub budgets: Budgets,
    pub counter: Counter,
}

pub struct Summary {
    pub written: Result<Written>,
    pub usage: Usage,
    /// Why a way that the user chose was not taken.
    pub fallback: Option<String>,
}

pub enum Written {
    Text(String),
    /// The provider's own items.
    Native(Reply),
}

impl Request {
    pub async fn run(self) -> Summary {
        let mut usage = Usage::default();
        let fallback = match self.as_configured(&mut usage).await {
            Ok(Some(written)) => return Summary { written: Ok(written), usage, fallback: None },
            Ok(None) => None,
            Err(error) => Some(format!("the conversation's own model writes the summary, since {error:#}")),
        };
        let written = self.summarise(&self.model, self.capacity, &mut usage).await.map(Written::Text);
        Summary { written, usage, fallback }
    }

    /// The provider's endpoint or a cheaper model, if the config names one.
    async fn as_configured(&self, usage: &mut Usage) -> Result<Option<Written>> {
        let Settings { config, compaction, models, windows, env, .. } = &self.settings;
        if self.model.provider.compaction == Strategy::Endpoint
            && self.prompt_tokens <= self.capacity
            && self.focus.is_none()
        {
            let reply = self.model.compact(&self.prompt).await.context("the provider could not compact")?;
            *usage += reply.usage.unwrap_or_default();
            return Ok(Some(Written::Native(Reply { usage: None, ..reply })));
        }
        let Some(name) = &compaction.model else { return Ok(None) };
        let summarise = async {
            let model = Arc::new(models.connect(config, name, env).await?);
            windows.discover(&model).await;
            self.summarise(&model, Bounds::new(windows.get(&model), compaction).usable, usage).await
        };
        summarise.await.map(|text| Some(Written::Text(text))).context("compaction.model failed")
    }

    async fn summarise(&self, model: &Model, mut capacity: u64, usage: &mut Usage) -> Result<String> {
        let instruction = self.instruction();
        let mut is_whole = self.prompt_tokens + self.counter.text(&instruction) + FRAME_TOKENS <= capacity;
        let mut overflows = 0;
        loop {
            let summary = if is_whole {
                // A small model would summarise its examples too.
                let mut prompt = Prompt { compact_at: None, primer: None, ..self.prompt.clone() };
                // For any other model, ruling out calls would spoil the provider's cache.
                let tool_choice = if model.is_guided() { ToolChoice::None } else { ToolChoice::Auto };
                let effort = prompt.options.effort.clone();
                prompt.options = Arc::new(Options { effort, tool_choice, ..Options::default() });
                prompt.items.push(Item::new(0, Message::Note(instruction.clone())));
                self.ask(model, &prompt, self.prompt_tokens.saturating_sub(self.budgets.fixed), usage).await
            } else {
                self.in_pieces(model, capacity, usage).await
            };
            match summary.as_ref().err().and_then(|error| error.downcast_ref()) {
                Some(Failure { kind: Kind::Overflow { .. }, .. }) if overflows < ATTEMPTS => {
                    (is_whole, capacity) = (false, capacity.min(self.prompt_tokens) / 2);
                    overflows += 1;
                }
                _ => return summary,
            }
        }
    }

    async fn in_pieces(&self, model: &Model, capacity: u64, usage: &mut Usage) -> Result<String> {
        let summary_tokens = self.max_tokens().min(capacity / 4);
        let piece_tokens =
            capacity.saturating_sub(summary_tokens + self.counter.text(&self.instruction()) + FRAME_TOKENS);
        if piece_tokens < MIN_PIECE_TOKENS {
            bail!("the window is too small to hold a piece of the conversation");
        }
        let (items, counter) = (self.prompt.items.clone(), self.counter.exact().await?);
        let splitter = counter.clone();
        let pieces = task::spawn_blocking(move || split(&transcript(&items), piece_tokens, &splitter)).await?;

        let mut summary = String::new();
        for piece in pieces {
            let earlier = counter.shorten(&summary, summary_tokens);
            let earlier =
                if earlier.is_empty() { earlier } else { format!("# Summary of what came before\n{earlier}\n\n") };
            let request = format!("{earlier}# The conversation\n{piece}\n\n{}", self.instruction());
            let replaced = counter.text(&request);
            let instructions = "You summarise your conversation with a user.";
            let prompt = Prompt::new(instructions, [Message::Note(request)], &self.prompt.cache_key);
            summary = self.ask(model, &prompt, replaced, usage).await?;
        }
        Ok(summary)
    }

    /// Asks for a summary that is to stand for `replaced` tokens.
    async fn ask(&self, model: &Model, prompt: &Prompt, replaced: u64, usage: &mut Usage) -> Result<String> {
        let mut problem = "";
        for _ in 0..ATTEMPTS {
            let too_long = CancellationToken::new();
            let mut watch = Runaway {
                room: self.budgets.summary.max(100) as usize * MAX_BYTES_PER_BUDGETED_TOKEN,
                written: 0,
                too_long: &too_long,
            };
            let reply = too_long.run_until_cancelled(model.ask(prompt, Purpose::Compaction, &mut watch)).await;
            let reply = reply.context("the model's summary ran far past its length")??;
            *usage += reply.usage.unwrap_or_default();
            let (summary, counter) = (reply.text(), self.counter.exact().await?);
            problem = if reply.cut.is_some() {
                "was cut off"
            } else if reply.calls().next().is_some() {
                "was a tool call"
            } else if counter.text(&summary) >= replaced {
                "was no shorter than the conversation"
            } else {
                return Ok(counter.shorten(summary.trim(), self.max_tokens()));
            };
        }
        bail!("the model's summary {problem}")
    }

    fn instruction(&self) -> String {
        // Most languages and most code take more than one token for a word.
        let instruction =
            include_str!("summarise.md").trim_end().replace("{words}", &(self.budgets.summary / 2).to_string());
        let focus = self.focus.as_ref().map(|focus| format!("\n\nThe user wants it to dwell on this: {focus}"));
        format!("{NOTE_START} {instruction}{}", focus.unwrap_or_default())
    }

    fn max_tokens(&self) -> u64 {
        self.budgets.summary * 3 / 2
    }
}

/// Stops a model that goes on and on, as small ones do, rather than waiting for it to fill its window.
struct Runaway<'a> {
    room: usize,
    written: usize,
    too_long: &'a CancellationToken,
}

impl Observer for Runaway<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        self.written += if source == Source::Text { text.len() } else { 0 };
        if self.written > self.room {
            self.too_long.cancel();
        }
    }

    fn retry(&mut self, _: &Failure, _: Duration) {
        self.written = 0;
    }
}

/// The previous summary, and the start of each thing that the model has said since.
pub fn digest(previous: Option<&Record>, items: &[Arc<Item>], budgets: &Budgets, counter: &Counter) -> String {
    let said = items.iter().filter_map(|item| match &item.message {
        Message::Reply(reply) => Some(text::one_line(&reply.text(), 200))
            .filter(|line| !line.is_empty())
            .map(|line| format!("In entry {}, you said: {line}", item.seq)),
        _ => None,
    });
    let said = plan::newest_within(said.collect(), budgets.summary / 2, counter).join("\n");
    let earlier = previous.map_or("There is none: use recall.", |record| &record.compaction.summary);
    format!("{}\n{said}", counter.shorten(earlier, budgets.summary)).trim_end().to_owned()
}

fn transcript(items: &[Arc<Item>]) -> String {
    let mut transcript = String::new();
    let mut add = |speaker: &str, text: &str| transcript.extend([speaker, ": ", text, "\n\n"]);
    for item in items {
        match &item.message {
            Message::Instructions(text) | Message::Note(text) => add("Note", text),
            Message::User(text) => add("User", text),
            Message::Image(_) => add("User", "[an image]"),
            Message::Result { text, .. } => add("Result", text),
            Message::Reply(reply) => reply.parts.iter().for_each(|part| match &part.content {
                Content::Text { text } => add("You", text),
                Content::Call(call) => add("You ran", &call.describe()),
                Content::Reasoning { .. } | Content::Compaction | Content::Opaque => {}
            }),
        }
    }
    transcript
}

fn split(transcript: &str, piece_tokens: u64, counter: &Counter) -> Vec<String> {
    let transcript = counter.shorten(transcript, piece_tokens * MAX_PIECES * 3 / 4);
    let mut pieces: Vec<String> = Vec::new();
    let mut room = 0;
    // Small enough that even at three tokens a byte, a slice is a fraction of a piece.
    for slice in text::slices(&transcript, (piece_tokens / 12) as usize) {
        let tokens = counter.text(slice);
        match pieces.last_mut().filter(|_| tokens <= room) {
            Some(piece) => piece.push_str(slice),
            None => {
                pieces.push(slice.to_owned());
                room = piece_tokens;
            }
        }
        room = room.saturating_sub(tokens);
    }
    pieces
}
