//! Looking at a context from outside a turn: what fills it, and whether a pin still fits.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Body, Content, Section, Usage},
    method::{ContextMessage, ContextPart, ContextReport, PastCompaction},
    rpc::RpcError,
};
use anyhow::{Result, bail};

use super::{
    Context, Windows,
    plan::{Bounds, Budgets},
    tokens::{self, Meter},
};
use crate::{
    config::Config,
    provider::{Item, Message},
    store::Log,
};

const MAX_COMPACTIONS: usize = 20;

pub struct Inspector {
    pub context: Context,
    model: String,
    window: u64,
    bounds: Bounds,
}

impl Inspector {
    pub async fn new(log: Arc<Log>, config: &Config, windows: &Windows) -> Result<Self> {
        let model = log.header().model;
        let (provider, name) = config.split_model(&model)?;
        let window = windows.of(provider, name);
        Ok(Self { context: Context::open(log).await?, bounds: Bounds::new(window, &config.compaction), model, window })
    }

    pub async fn report(self) -> Result<ContextReport> {
        let (context, mut meter) = (&self.context, Meter::new());
        let tokens = meter.size(&context.prompt(), context.reported.as_ref(), 0, 0).await?;
        let counter = meter.counter().await?;

        let project = context.sections.get(&Section::Project).map_or(0, |(_, text)| counter.text(text));
        let pins = context.pins.iter().map(|pin| counter.text(&pin.text)).sum();
        let of_kind = |is_it: fn(&Message) -> bool| {
            context.items.iter().filter(|item| is_it(&item.message)).map(|item| counter.item(item)).sum()
        };
        let own = counter.item(&context.render(|_| true)).saturating_sub(project + pins);
        let parts = [
            ("instructions", own + counter.item(context.tools.item())),
            ("AGENTS.md", project),
            ("pins", pins),
            ("summary", context.record.as_ref().map_or(0, |record| counter.items(&record.items))),
            (
                "your messages",
                of_kind(|message| matches!(message, Message::User(_) | Message::Note(_) | Message::Image(_))),
            ),
            ("replies", of_kind(|message| matches!(message, Message::Reply(_)))),
            ("tool output", of_kind(|message| matches!(message, Message::Result { .. }))),
        ];
        // The total is the provider's, and the parts are our estimates of their shares in it.
        let estimated = parts.iter().map(|(_, tokens)| tokens).sum::<u64>().max(1);
        let parts = parts.map(|(name, part)| ContextPart { name: name.into(), tokens: part * tokens / estimated });

        let usages = context.items.iter().filter_map(|item| match &item.message {
            Message::Reply(reply) => reply.usage,
            _ => None,
        });
        let mut usage = Usage::default();
        usages.clone().for_each(|step| usage += step);
        let Bounds { usable, limit, .. } = self.bounds;
        Ok(ContextReport {
            threshold: Budgets::new(context, &self.bounds, &counter).threshold,
            last_usage: usages.clone().next_back(),
            compactions: self.compactions()?,
            parts: parts.into(),
            model: self.model,
            window: self.window,
            usable,
            limit,
            tokens,
            usage,
        })
    }

    /// AGENTS.md can give way to its outline, but a pin cannot, so pins may take only what it could.
    pub async fn check_pin(&self, text: &str) -> Result<()> {
        let (others, half) = (self.context.render(|section| section != Section::Project), self.bounds.usable / 2);
        if tokens::fixed_bound(&self.context.tools, &others) + text.len() as u64 <= half {
            return Ok(());
        }
        let counter = Meter::new().counter().await?;
        let (tokens, room) = (counter.text(text), half.saturating_sub(counter.fixed(&self.context.tools, &others)));
        if tokens > room {
            bail!(RpcError::invalid(format!(
                "the pin takes {tokens} tokens, and {} has room for {room} more: shorten it, or remove another pin",
                self.model
            )));
        }
        Ok(())
    }

    fn compactions(&self) -> Result<Vec<PastCompaction>> {
        let mut compactions = Vec::new();
        let mut next = self.context.record.as_ref().map(|record| record.seq);
        while let Some(seq) = next.filter(|_| compactions.len() < MAX_COMPACTIONS) {
            let entry = self.context.log.entry(seq)?;
            let Body::Compaction(past) = entry.body else { break };
            compactions.insert(
                0,
                PastCompaction {
                    seq,
                    time: entry.time,
                    before: past.before,
                    author: past.author,
                    tokens_before: past.tokens_before,
                },
            );
            next = past.previous;
        }
        Ok(compactions)
    }
}

impl Context {
    /// The prompt as text, in the order in which the model gets it.
    pub fn messages(&self) -> Result<Vec<ContextMessage>> {
        let prompt = self.prompt();
        let mut messages: Vec<_> =
            [&prompt.instructions].into_iter().chain(&prompt.items).flat_map(|item| spell_out(item)).collect();
        messages
            .insert(1, ContextMessage { role: "tools".into(), seq: 0, text: serde_json::to_string(&*prompt.tools)? });
        Ok(messages)
    }
}

pub(super) fn spell_out(item: &Item) -> Vec<ContextMessage> {
    let message = |role: &str, text: &str| ContextMessage { role: role.into(), seq: item.seq, text: text.into() };
    match &item.message {
        Message::Instructions(text) => vec![message("system", text)],
        Message::User(text) | Message::Note(text) => vec![message("user", text)],
        Message::Image(_) => vec![message("user", "[an image]")],
        Message::Result { text, .. } => vec![message("tool", text)],
        Message::Reply(reply) => Vec::from_iter(reply.parts.iter().map(|part| match &part.content {
            Content::Text { text } => message("assistant", text),
            Content::Reasoning { text } => message("reasoning", text),
            Content::Call(call) => message("call", &format!("{} {}", call.name, call.arguments)),
            Content::Compaction | Content::Opaque => {
                message("opaque", &format!("an item that only {} can read", reply.issuer))
            }
        })),
    }
}
