//! A context from a prompt that a program brought along, in place of a history of its own.

use std::{sync::Arc, time::Duration};

use agentd_protocol::entry::{Body, Reply, Section, ToolResult};
use anyhow::Result;
use tokio::time::sleep;

use super::{Context, NOTE_START, tokens::Meter};
use crate::{
    provider::{Message, Prompt},
    store::Log,
};

/// A program that counts one request counts the next too, and loading takes 200 ms.
const TOKENIZER_LINGERS: Duration = Duration::from_secs(45);

impl Context {
    /// Writes the prompt into an empty log, as the entries that would have led to it.
    pub fn of_prompt(log: Arc<Log>, prompt: &Prompt) -> Result<Self> {
        let mut context = Self::load(log, 0)?;
        (context.turn, context.tools, context.options) = (1, prompt.tools.clone(), prompt.options.clone());
        context.cache_key.clone_from(&prompt.cache_key);
        context.set_section(Section::General, prompt.instructions_text().to_owned())?;
        for item in &prompt.items {
            context.append(match item.message.clone() {
                Message::Instructions(text) | Message::User(text) | Message::Note(text) => {
                    // An earlier compaction's record is not the user's to be kept word for word.
                    match text.strip_prefix(NOTE_START) {
                        Some(note) => Body::Correction { text: note.trim_start().to_owned() },
                        None => Body::Steered { queued: 0, text },
                    }
                }
                Message::Image(image) => Body::Attached { text: String::new(), images: vec![image] },
                Message::Reply(reply) => Body::Reply(Reply { usage: None, ..reply }),
                Message::Result { call_id, text } => {
                    Body::ToolResult(ToolResult { call_id, output: text, ..ToolResult::default() })
                }
            })?;
        }
        // Even a prompt that ends with the model's words asks for more of them.
        context.answer = None;
        Ok(context)
    }
}

/// The prompt's size by our own tokenizer. Up to `exact_above` it may be an upper bound, which costs nothing.
pub async fn count_tokens(prompt: &Prompt, exact_above: u64) -> Result<u64> {
    let mut meter = Meter::new();
    let size = meter.size(prompt, None, exact_above, exact_above).await?;
    tokio::spawn(async move {
        sleep(TOKENIZER_LINGERS).await;
        drop(meter);
    });
    Ok(size)
}
