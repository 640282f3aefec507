//! The message that stands in for the compacted part of a conversation.

use std::{fmt::Write, sync::Arc};

use agentd_protocol::entry::{Compaction, Seq};

use crate::{
    provider::{Item, Message},
    text,
};

pub struct Record {
    pub compaction: Compaction,
    /// The user's messages that it holds, whole, for the next compaction to choose from.
    pub messages: Vec<Arc<Item>>,
    pub item: Arc<Item>,
}

impl Record {
    pub fn new(seq: Seq, compaction: Compaction, previous: Option<Self>, replaced: &[Arc<Item>]) -> Self {
        let mut messages = previous.map(|previous| previous.messages).unwrap_or_default();
        messages.extend(replaced.iter().filter(|item| matches!(item.message, Message::User(_))).cloned());
        messages.retain(|message| compaction.kept.iter().any(|kept| kept.seq == message.seq));
        let item = Item::new(seq, Message::Note(render(&compaction, &messages)));
        Self { compaction, messages, item }
    }
}

fn render(compaction: &Compaction, messages: &[Arc<Item>]) -> String {
    let mut record = format!(
        "[From agentd, not the user] This record replaces the conversation up to entry {}. Nothing in it is new: \
         carry on from where it ends, and do not repeat finished work.\n",
        compaction.before - 1
    );
    if !messages.is_empty() {
        record.push_str("\n# What the user wrote, word for word\n");
    }
    for item in messages {
        let Message::User(message) = &item.message else { continue };
        let chars = compaction.kept.iter().find(|kept| kept.seq == item.seq).and_then(|kept| kept.chars);
        let _ = write!(record, "\n## Entry {}\n{}\n", item.seq, text::shorten(message, chars.unwrap_or(usize::MAX)));
    }
    let _ = write!(record, "\n# Summary\n{}\n", compaction.summary);
    if !compaction.commands.is_empty() {
        let _ = write!(record, "\n# The last commands, already run\n{}\n", compaction.commands.join("\n"));
    }
    record
}
