//! The message that stands in for the compacted part of a conversation.

use std::sync::Arc;

use agentd_protocol::entry::{Compaction, Seq};

use super::NOTE_START;
use crate::{
    provider::{Item, Message},
    text,
};

pub struct Record {
    pub seq: Seq,
    pub compaction: Compaction,
    /// The user's messages that it holds, whole, for the next compaction to choose from.
    pub messages: Vec<Arc<Item>>,
    /// The provider's own items, if any, and then ours.
    pub items: Vec<Arc<Item>>,
}

impl Record {
    pub fn new(
        seq: Seq,
        compaction: Compaction,
        previous: Option<Self>,
        replaced: &[Arc<Item>],
        plan: Option<&(Seq, String)>,
    ) -> Self {
        let mut messages = previous.map(|previous| previous.messages).unwrap_or_default();
        messages.extend(replaced.iter().filter(|item| matches!(item.message, Message::User(_))).cloned());
        messages.retain(|message| compaction.kept.iter().any(|kept| kept.seq == message.seq));
        let native = compaction.native.clone().map(Message::Reply);
        let items = native.into_iter().chain([Message::Note(render(&compaction, &messages, plan))]);
        Self { seq, items: items.map(|message| Item::new(seq, message)).collect(), compaction, messages }
    }
}

fn render(compaction: &Compaction, messages: &[Arc<Item>], plan: Option<&(Seq, String)>) -> String {
    let kept = |seq: Seq, text: &str| {
        Some(match compaction.kept.iter().find(|kept| kept.seq == seq)?.chars {
            Some(chars) => format!("{}\n[recall seq {seq} has all of it]", text::shorten(text, chars)),
            None => text.to_owned(),
        })
    };
    let messages = messages.iter().filter_map(|item| match &item.message {
        Message::User(text) => Some(format!("## Entry {}\n{}", item.seq, kept(item.seq, text)?)),
        _ => None,
    });
    let sections = [
        ("The user's first and latest messages, word for word", messages.collect::<Vec<_>>().join("\n\n")),
        ("Summary", compaction.summary.clone()),
        ("Your plan", plan.and_then(|(seq, text)| kept(*seq, text)).unwrap_or_default()),
        ("The last files changed", compaction.files.join("\n")),
        ("The last calls, all done, by entry", compaction.commands.join("\n")),
    ];
    let mut record = format!(
        "{NOTE_START} This record replaces entries 1 to {} of the log, which recall can search and read. Nothing in it \
         is new: carry on from where it ends, and do not repeat finished work.",
        compaction.before - 1
    );
    for (heading, text) in sections.iter().filter(|(_, text)| !text.is_empty()) {
        record.extend(["\n\n# ", heading, "\n", text.trim_end()]);
    }
    record
}
