//! Keeps a conversation's prompt inside its model's window, without making the turn wait.

use std::sync::Arc;

use agentd_protocol::entry::{Author, Body, Compaction, Seq, Usage};
use anyhow::{Result, bail};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Context, Windows,
    plan::{self, Bounds, Budgets},
    summary::{self, Summary},
    tokens::Meter,
};
use crate::{
    config,
    provider::{Failure, Kind, Message, Model, Prompt},
    tools::OutputLimits,
};

/// One that was already under way, one of everything, and one in case that left too much.
const MAX_WAITS: usize = 3;

/// It outlives a turn, so that a summary can be written while the user reads.
pub struct Compactor {
    windows: Arc<Windows>,
    meter: Meter,
    model: Arc<Model>,
    settings: config::Compaction,
    /// The size of a request that the model refused without naming its window.
    refused_size: Option<u64>,
    pending: Option<Pending>,
    /// What summaries have cost since this was last taken.
    pub usage: Usage,
}

struct Pending {
    /// The last entry that the summary has seen.
    covered: Seq,
    task: AbortOnDropHandle<Summary>,
}

impl Compactor {
    /// Takes over from the previous turn's, if the model is the same.
    pub fn new(
        previous: Option<Self>,
        windows: &Arc<Windows>,
        model: &Arc<Model>,
        settings: &config::Compaction,
    ) -> Self {
        let (windows, model, settings) = (windows.clone(), model.clone(), settings.clone());
        match previous.filter(|previous| previous.model.issuer == model.issuer) {
            Some(previous) => Self { model, settings, ..previous },
            None => Self {
                windows,
                meter: Meter::new(),
                model,
                settings,
                refused_size: None,
                pending: None,
                usage: Usage::default(),
            },
        }
    }

    /// Returns the prompt for the next step, no larger than the limit.
    pub async fn fit(&mut self, context: &mut Context) -> Result<Prompt> {
        if self.pending.as_ref().is_some_and(|pending| pending.task.is_finished()) {
            self.swap_in(context).await?;
        }
        let mut waits = 0;
        loop {
            let (prompt, bounds) = (context.prompt(), self.bounds());
            let size = self.size(context, &prompt).await?;
            if size <= bounds.limit {
                return Ok(prompt);
            }
            let counter = self.meter.counter().await?;
            let fixed = counter.fixed(&prompt.instructions);
            if waits == MAX_WAITS || fixed > bounds.limit * 9 / 10 {
                bail!(Failure::new(
                    Kind::Overflow { window: None },
                    format!(
                        "the conversation cannot be made to fit: a request may have {} tokens, and the instructions and tools \
                         alone take {fixed}. Shorten AGENTS.md, or use a model with a larger context_window",
                        bounds.limit
                    )
                ));
            }
            if self.pending.is_none() {
                self.start(context, prompt, size, bounds.usable);
            }
            // Stubs spoil the provider's cache, so they come in batches.
            let wanted = size - bounds.threshold.midpoint(bounds.limit);
            if let Some(before) = plan::stubs(&context.items, size - bounds.limit, wanted, &counter) {
                context.append(Body::Stubs { before })?;
            } else {
                self.swap_in(context).await?;
                waits += 1;
            }
        }
    }

    /// Past the threshold, starts a summary of `prompt` in the background. It is called only when
    /// the conversation is going on, so nobody pays for a summary that is never used.
    pub async fn anticipate(&mut self, context: &Context, prompt: Prompt) -> Result<()> {
        if self.pending.is_some() || !prompt.items.iter().any(|item| matches!(item.message, Message::Reply(_))) {
            return Ok(());
        }
        let bounds = self.bounds();
        let size = self.size(context, &context.prompt()).await?;
        let counter = self.meter.counter_at_hand();
        if size > bounds.threshold && size > Budgets::new(context, &bounds, &counter).threshold {
            let left_out = counter.items(&context.prompt().items[prompt.items.len()..]);
            self.start(context, prompt, size.saturating_sub(left_out), bounds.usable);
        }
        Ok(())
    }

    /// The provider has refused the prompt as too long, although it seemed to fit.
    pub async fn recover_from_overflow(&mut self, context: &mut Context, window: Option<u64>) -> Result<()> {
        let prompt = context.prompt();
        let size = self.meter.size(&prompt, self.reported(context), 0, 0).await?;
        match window {
            Some(window) => self.windows.learn(&self.model, window),
            // No model's window is this small, so the cause lies elsewhere.
            None if size < 2048 => {}
            None => self.refused_size = Some(size),
        }
        if size <= self.bounds().limit {
            if self.pending.is_none() {
                self.start(context, prompt, size, size.max(2048) * 3 / 4);
            }
            self.swap_in(context).await?;
        }
        Ok(())
    }

    /// Waits for the summary under way, if any, and logs the compaction. It may be cancelled.
    pub async fn swap_in(&mut self, context: &mut Context) -> Result<()> {
        let Some(pending) = &mut self.pending else { return Ok(()) };
        let counter = self.meter.counter().await?;
        let (covered, summary) = (pending.covered, (&mut pending.task).await);
        self.pending = None;
        let Summary { text, usage } = summary?;
        self.usage += usage;

        context.catch_up()?;
        let budgets = Budgets::new(context, &self.bounds(), &counter);
        let plan = plan::compaction(context, covered, &budgets, &counter);
        let (summary, author) = match text {
            Ok(summary) => (summary, Author::Model),
            Err(error) => {
                context.append(Body::Notice {
                    text: format!("the summary failed, so a digest stands in for it: {error:#}"),
                })?;
                let replaced = context.items.iter().take_while(|item| item.seq < plan.before).count();
                (
                    summary::digest(context.record.as_ref(), &context.items[..replaced], &budgets, &counter),
                    Author::Digest,
                )
            }
        };
        let tokens_before = budgets.fixed + counter.items(&context.prompt().items);
        context.append(Body::Compaction(Compaction { summary, author, tokens_before, usage, ..plan })).map(drop)
    }

    pub fn is_summarising(&self) -> bool {
        self.pending.is_some()
    }

    pub fn output_limits(&self, calls: usize) -> OutputLimits {
        self.bounds().output_limits(calls)
    }

    fn start(&mut self, context: &Context, prompt: Prompt, prompt_tokens: u64, capacity: u64) {
        let counter = self.meter.counter_at_hand();
        let budgets = Budgets::new(context, &self.bounds(), &counter);
        let covered =
            prompt.items.iter().filter(|item| plan::starts_step(item)).map(|item| item.seq).max().unwrap_or(0);
        let request = summary::Request { model: self.model.clone(), prompt, prompt_tokens, capacity, budgets, counter };
        self.pending = Some(Pending { covered, task: AbortOnDropHandle::new(tokio::spawn(request.run())) });
    }

    async fn size(&mut self, context: &Context, prompt: &Prompt) -> Result<u64> {
        let Bounds { threshold, limit, .. } = self.bounds();
        self.meter.size(prompt, self.reported(context), threshold, limit).await
    }

    fn reported<'a>(&self, context: &'a Context) -> Option<&'a super::Reported> {
        context.reported.as_ref().filter(|reported| reported.issuer == self.model.issuer)
    }

    fn bounds(&self) -> Bounds {
        Bounds::new(self.windows.get(&self.model).min(self.refused_size.unwrap_or(u64::MAX)), &self.settings)
    }
}
