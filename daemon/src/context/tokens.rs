//! How large a prompt is.
//!
//! The provider's own count is the truth for what it has seen. For the rest, the number of bytes is
//! an upper bound that costs nothing, and only when that is too close does the tokenizer load: it
//! takes 200 ms and 40 MB.

use std::sync::{Arc, Weak};

use agentd_protocol::entry::Content;
use anyhow::Result;
use parking_lot::Mutex;
use tiktoken_rs::CoreBPE;
use tokio::task::{self, JoinHandle};

use super::Reported;
use crate::{
    provider::{Item, Message, Prompt, Tools},
    text,
};

/// For the roles and markers around a message or a call.
const FRAME_TOKENS: u64 = 8;

/// Providers scale an image down to about this.
const IMAGE_TOKENS: u64 = 1600;

/// The tokenizer panics on a very long run of white space.
const SLICE_BYTES: usize = 16 << 10;

/// A longer text is counted from evenly spread slices. It is larger than any window anyway.
const MAX_COUNTED_SLICES: usize = 512;

/// Up to here, counting takes less time than handing it to another thread would hide.
const INLINE_BYTES: u64 = 64 << 10;

/// A count below this share of the bytes is not believed: some servers cut prompts silently.
const MAX_BYTES_PER_TOKEN: u64 = 16;
const USUAL_BYTES_PER_TOKEN: u64 = 4;

/// Counts in one model's tokens.
#[derive(Clone)]
pub struct Counter {
    /// Without it, counts are guesses from the number of bytes.
    tokenizer: Option<Arc<Tokenizer>>,
    /// That model's tokens for each of ours.
    ratio: f64,
}

/// Measures one conversation's prompts, and holds the tokenizer once they need it.
pub struct Meter {
    tokenizer: Option<Arc<Tokenizer>>,
    loading: Option<JoinHandle<Result<Arc<Tokenizer>>>>,
    ratio: f64,
}

/// It is freed on a thread of its own, since it holds several allocations for each of 200,000 tokens.
struct Tokenizer(Option<CoreBPE>);

impl Drop for Tokenizer {
    fn drop(&mut self) {
        let ranks = self.0.take();
        let _ = std::thread::Builder::new().spawn(move || drop(ranks));
    }
}

impl Meter {
    pub fn new() -> Self {
        Self { tokenizer: None, loading: None, ratio: 1.0 }
    }

    /// The prompt's size: exact enough to compare with `limit`, and at worst a little late for `threshold`.
    pub(super) async fn size(
        &mut self,
        prompt: &Prompt,
        reported: Option<&Reported>,
        threshold: u64,
        limit: u64,
    ) -> Result<u64> {
        let mut all = vec![prompt.tools.item().clone(), prompt.instructions.clone()];
        all.extend(prompt.primer.into_iter().flat_map(|primer| primer.examples.iter().cloned()));
        let fixed = all.len();
        all.extend(prompt.items.iter().cloned());
        let bytes_in = |items: &[Arc<Item>]| items.iter().map(|item| bytes(item)).sum::<u64>();
        let believed = reported
            .map(|reported| (reported.items + fixed, reported.usage.input_tokens, reported.usage.output_tokens));
        let is_plausible =
            |seen: usize, tokens| seen < all.len() && tokens >= bytes_in(&all[..seen]) / MAX_BYTES_PER_TOKEN;
        let (seen, tokens, output) =
            believed.filter(|(seen, tokens, _)| is_plausible(*seen, *tokens)).unwrap_or_default();
        // The reply may hold reasoning that only the provider can count.
        let total = |reply: u64, rest: u64| tokens.saturating_add(reply.max(output)).saturating_add(rest);

        let (reply_bytes, rest_bytes) = (bytes(&all[seen]), bytes_in(&all[seen + 1..]));
        let bound = total(reply_bytes, rest_bytes);
        if bound <= threshold {
            return Ok(bound);
        }
        if bound <= limit && !self.start_loading(all.clone()) {
            return Ok(total(reply_bytes / USUAL_BYTES_PER_TOKEN, rest_bytes / USUAL_BYTES_PER_TOKEN));
        }

        let ours = Counter { ratio: 1.0, ..self.counter().await? };
        let is_quick =
            all.iter().filter(|item| item.tokens.get().is_none()).map(|item| bytes(item)).sum::<u64>() <= INLINE_BYTES;
        let count = move || (ours.items(&all[..seen]), ours.item(&all[seen]), ours.items(&all[seen + 1..]));
        let (old, reply, rest) = if is_quick { count() } else { task::spawn_blocking(count).await? };
        if seen > 0 {
            // Never below 1: what comes next may be in a script that the model's tokenizer knows less well.
            self.ratio = (tokens as f64 / old as f64).clamp(1.0, 3.0);
        }
        let theirs = self.counter_at_hand();
        Ok(total(theirs.scale(reply), theirs.scale(rest)))
    }

    /// Loads the tokenizer and counts `items` off the turn's path. Returns whether that is done.
    fn start_loading(&mut self, items: Vec<Arc<Item>>) -> bool {
        let load = move || {
            let tokenizer = shared_tokenizer()?;
            Counter { tokenizer: Some(tokenizer.clone()), ratio: 1.0 }.items(&items);
            Ok(tokenizer)
        };
        self.tokenizer.is_some() || self.loading.get_or_insert_with(|| task::spawn_blocking(load)).is_finished()
    }

    /// The best counter that can be had without waiting.
    pub fn counter_at_hand(&self) -> Counter {
        Counter { tokenizer: self.tokenizer.clone(), ratio: self.ratio }
    }

    pub async fn counter(&mut self) -> Result<Counter> {
        if self.tokenizer.is_none() {
            self.tokenizer =
                Some(self.loading.take().unwrap_or_else(|| task::spawn_blocking(shared_tokenizer)).await??);
        }
        Ok(self.counter_at_hand())
    }
}

/// One copy for all conversations, freed when the last of them lets go.
fn shared_tokenizer() -> Result<Arc<Tokenizer>> {
    static SHARED: Mutex<Weak<Tokenizer>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock();
    let tokenizer =
        shared.upgrade().map_or_else(|| tiktoken_rs::o200k_base().map(|ranks| Arc::new(Tokenizer(Some(ranks)))), Ok)?;
    *shared = Arc::downgrade(&tokenizer);
    Ok(tokenizer)
}

impl Counter {
    pub async fn exact(&self) -> Result<Self> {
        Ok(Self { tokenizer: Some(task::spawn_blocking(shared_tokenizer).await??), ratio: self.ratio })
    }

    pub fn text(&self, text: &str) -> u64 {
        self.scale(self.count(text))
    }

    pub fn item(&self, item: &Item) -> u64 {
        let count = || texts(item).map(|text| self.count(text) + FRAME_TOKENS).sum::<u64>() + opaque_tokens(item);
        self.scale(if self.tokenizer.is_some() { *item.tokens.get_or_init(count) } else { count() })
    }

    pub fn items(&self, items: &[Arc<Item>]) -> u64 {
        items.iter().map(|item| self.item(item)).sum()
    }

    /// What every request holds, whatever is compacted.
    pub fn fixed(&self, tools: &Tools, instructions: &Item) -> u64 {
        self.item(tools.item()) + self.item(instructions)
    }

    /// How many characters [`text::shorten`] may keep for the result to fit, unless all of it fits.
    pub fn chars_within(&self, text: &str, tokens: u64) -> Option<usize> {
        let mut size = self.text(text);
        let mut chars = None;
        while size > tokens && chars != Some(0) {
            let fitting =
                (chars.unwrap_or_else(|| text.chars().count()) as f64 * 0.95 * tokens as f64 / size as f64) as usize;
            size = self.text(&text::shorten(text, fitting));
            chars = Some(fitting);
        }
        chars
    }

    pub fn shorten(&self, text: &str, tokens: u64) -> String {
        text::shorten(text, self.chars_within(text, tokens).unwrap_or(usize::MAX))
    }

    fn count(&self, text: &str) -> u64 {
        let Some(Tokenizer(Some(tokenizer))) = self.tokenizer.as_deref() else {
            return text.len() as u64 / USUAL_BYTES_PER_TOKEN;
        };
        let stride = text.len().div_ceil(SLICE_BYTES * MAX_COUNTED_SLICES).max(1);
        let counts = text::slices(text, SLICE_BYTES).step_by(stride).map(|slice| tokenizer.count_ordinary(slice));
        (counts.sum::<usize>() * stride) as u64
    }

    fn scale(&self, tokens: u64) -> u64 {
        (tokens as f64 * self.ratio).ceil() as u64
    }
}

/// No tokenizer makes more of the tools and these instructions than this.
pub fn fixed_bound(tools: &Tools, instructions: &Item) -> u64 {
    bytes(tools.item()) + bytes(instructions)
}

fn bytes(item: &Item) -> u64 {
    texts(item).map(|text| text.len() as u64 + FRAME_TOKENS).sum::<u64>() + opaque_tokens(item)
}

/// A guess for images and a provider's own items, until its next reply counts them.
fn opaque_tokens(item: &Item) -> u64 {
    let reply = match &item.message {
        Message::Reply(reply) => reply,
        Message::Image(_) => return IMAGE_TOKENS,
        _ => return 0,
    };
    let opaque = reply.parts.iter().filter(|part| matches!(part.content, Content::Compaction | Content::Opaque));
    opaque.flat_map(|part| part.state.values()).map(|value| value.to_string().len() as u64).sum::<u64>() / 5
}

/// The texts of an item that the model reads.
fn texts(item: &Item) -> impl Iterator<Item = &String> {
    let (first, second, parts) = match &item.message {
        Message::Instructions(text) | Message::User(text) | Message::Note(text) => (Some(text), None, &[][..]),
        Message::Result { call_id, text } => (Some(text), Some(call_id), &[][..]),
        Message::Image(_) => (None, None, &[][..]),
        Message::Reply(reply) => (None, None, &reply.parts[..]),
    };
    let parts = parts.iter().flat_map(|part| match &part.content {
        Content::Text { text } | Content::Reasoning { text } => [Some(text), None],
        Content::Call(call) => [Some(&call.arguments), Some(&call.id)],
        Content::Compaction | Content::Opaque => [None, None],
    });
    [first, second].into_iter().chain(parts).flatten()
}
