//! Getting a summary: from the model in one request or in pieces, or else a digest by code.

use std::sync::Arc;

use agentd_protocol::entry::{Content, Usage};
use anyhow::{Result, bail};
use tokio::task;

use super::{
    plan::{self, Budgets},
    record::Record,
    tokens::Counter,
};
use crate::{
    provider::{Failure, Item, Kind, Message, Model, Prompt, Purpose},
    text,
};

/// For a reply that is no use. Failed requests have their own retries.
const ATTEMPTS: usize = 2;

/// Bounds what one summary can cost. Of a longer history, the middle is left to the log.
const MAX_PIECES: u64 = 32;

/// For the instructions around a piece.
const FRAME_TOKENS: u64 = 300;

pub struct Request {
    pub model: Arc<Model>,
    /// A prompt that was just sent, or is about to be, so that the provider has it cached.
    pub prompt: Prompt,
    pub prompt_tokens: u64,
    /// The largest request that the model takes.
    pub capacity: u64,
    pub budgets: Budgets,
    pub counter: Counter,
}

pub struct Summary {
    pub text: Result<String>,
    pub usage: Usage,
}

impl Request {
    pub async fn run(self) -> Summary {
        let mut usage = Usage::default();
        let text = self.summarise(&mut usage).await;
        Summary { text, usage }
    }

    async fn summarise(&self, usage: &mut Usage) -> Result<String> {
        let mut capacity = self.capacity;
        let mut is_whole = self.prompt_tokens + FRAME_TOKENS / 2 <= capacity;
        let mut overflows = 0;
        loop {
            let summary = if is_whole {
                let mut prompt = self.prompt.clone();
                prompt.items.push(Item::new(0, Message::Note(self.instruction())));
                self.ask(&prompt, self.prompt_tokens.saturating_sub(self.budgets.fixed), usage).await
            } else {
                self.in_pieces(capacity, usage).await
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

    async fn in_pieces(&self, capacity: u64, usage: &mut Usage) -> Result<String> {
        let summary_tokens = self.max_tokens().min(capacity / 4);
        let piece_tokens = capacity.saturating_sub(summary_tokens + FRAME_TOKENS);
        if piece_tokens < FRAME_TOKENS {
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
            let prompt = Prompt {
                instructions: Item::new(
                    0,
                    Message::Instructions("You summarise your conversation with a user.".into()),
                ),
                tools: &[],
                items: vec![Item::new(0, Message::Note(request))],
                cache_key: self.prompt.cache_key.clone(),
                compact_at: None,
            };
            summary = self.ask(&prompt, replaced, usage).await?;
        }
        Ok(summary)
    }

    /// Asks for a summary that is to stand for `replaced` tokens.
    async fn ask(&self, prompt: &Prompt, replaced: u64, usage: &mut Usage) -> Result<String> {
        let mut problem = "";
        for _ in 0..ATTEMPTS {
            let reply = self.model.ask(prompt, Purpose::Compaction, &mut ()).await?;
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
        include_str!("summarise.md").trim_end().replace("{words}", &(self.budgets.summary / 2).to_string())
    }

    fn max_tokens(&self) -> u64 {
        self.budgets.summary * 3 / 2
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
    let earlier = previous.map_or("No summary could be written.", |record| &record.compaction.summary);
    format!("{}\n{said}", counter.shorten(earlier, budgets.summary)).trim_end().to_owned()
}

fn transcript(items: &[Arc<Item>]) -> String {
    let mut transcript = String::new();
    let mut add = |speaker: &str, text: &str| transcript.extend([speaker, ": ", text, "\n\n"]);
    for item in items {
        match &item.message {
            Message::Instructions(text) | Message::Note(text) => add("Note", text),
            Message::User(text) => add("User", text),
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
