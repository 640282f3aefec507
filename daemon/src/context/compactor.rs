//! Keeps a conversation's prompt inside its model's window, without making the turn wait.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Author, Body, Compaction, Content, Reply, Seq, Usage},
    method::Env,
    rpc::RpcError,
};
use anyhow::{Context as _, Result, bail};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Context, Reported, Windows,
    plan::{self, Bounds, Budgets},
    summary::{self, Summary, Written},
    tokens::{self, Meter},
};
use crate::{
    config::{self, Config, Strategy},
    provider::{Failure, Item, Kind, Message, Model, Models, Prompt, Tools},
    snapshot::Tracker,
    tools::OutputLimits,
};

/// One that was already under way, one of everything, and one in case that left too much.
const MAX_WAITS: usize = 3;

/// No model's window is smaller, so the refusal of a smaller request says nothing about it.
const SMALLEST_WINDOW: u64 = 2048;

/// It outlives a turn, so that a summary can be written while the user reads.
pub struct Compactor {
    model: Arc<Model>,
    settings: Settings,
    meter: Meter,
    /// The size of a request that the model refused without naming its window.
    refused_size: Option<u64>,
    pending: Option<Pending>,
    /// Finds what the running turn has changed, for the ledger.
    pub tracker: Option<Arc<Tracker>>,
    /// What summaries have cost since this was last taken.
    pub usage: Usage,
}

/// What a summary needs to find its model.
#[derive(Clone)]
pub struct Settings {
    pub config: Arc<Config>,
    pub compaction: config::Compaction,
    pub models: Arc<Models>,
    pub windows: Arc<Windows>,
    pub env: Arc<Env>,
    /// Whether a summary is being written.
    pub is_busy: watch::Sender<bool>,
}

struct Pending {
    /// The last entry that the summary has seen.
    covered: Seq,
    /// With the files that the running turn has changed.
    task: AbortOnDropHandle<(Summary, Vec<String>)>,
}

struct Busy(watch::Sender<bool>);

impl Busy {
    fn begin(is_busy: watch::Sender<bool>) -> Self {
        is_busy.send_replace(true);
        Self(is_busy)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.send_replace(false);
    }
}

impl Compactor {
    /// Takes over from the previous turn's, if the model is the same.
    pub async fn new(previous: Option<Self>, model: &Arc<Model>, settings: Settings) -> Self {
        settings.windows.discover(model).await;
        let model = model.clone();
        match previous.filter(|previous| previous.model.issuer == model.issuer) {
            Some(previous) => Self { model, settings, ..previous },
            None => Self {
                model,
                settings,
                meter: Meter::new(),
                refused_size: None,
                pending: None,
                tracker: None,
                usage: Usage::default(),
            },
        }
    }

    /// Returns the prompt for the next step, no larger than the limit.
    pub async fn fit(&mut self, context: &mut Context) -> Result<Prompt> {
        drop_foreign_state(context, &self.model)?;
        // A provider that takes one request at a time would make the step wait for the summary anyway.
        let is_serial = self.model.provider.max_concurrent_requests.is_some_and(|requests| requests.get() == 1);
        if self.pending.as_ref().is_some_and(|pending| is_serial || pending.task.is_finished()) {
            self.swap_in(context).await?;
        }
        let mut waits = 0;
        loop {
            let (prompt, bounds) = (context.prompt(), self.bounds());
            let size = self.size(context, &prompt).await?;
            if size <= bounds.limit {
                return Ok(Prompt { compact_at: self.compacts_inline().then_some(bounds.threshold), ..prompt });
            }
            let counter = self.meter.counter().await?;
            let fixed = counter.fixed(&prompt.tools, &prompt.instructions);
            if waits == MAX_WAITS || fixed > bounds.limit * 9 / 10 {
                let message = format!(
                    "the conversation cannot be made to fit: a request may have {} tokens, and the instructions, pins and \
                     tools alone take {fixed}. Remove a pin, or use a model with a larger window",
                    bounds.limit
                );
                bail!(Failure::new(Kind::Overflow { window: None }, message));
            }
            if self.pending.is_none() {
                self.start(context, prompt, size, bounds.usable, None);
            }
            // Stubs spoil the provider's cache, so they come in batches.
            let wanted = size - bounds.threshold.midpoint(bounds.limit);
            // A summary of a context far over the window takes long, and the step would be blind meanwhile.
            let may_stub = !is_serial && size <= 2 * bounds.limit;
            if let Some(before) =
                plan::stubs(&context.items, size - bounds.limit, wanted, &counter).filter(|_| may_stub)
            {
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
        self.settings.windows.discover(&self.model).await;
        let has_steps = prompt.items.iter().any(|item| matches!(item.message, Message::Reply(_)));
        if self.pending.is_some() || !has_steps || self.compacts_inline() {
            return Ok(());
        }
        let (whole, bounds) = (context.prompt(), self.bounds());
        let size = self.size(context, &whole).await?;
        let counter = self.meter.counter_at_hand();
        if size > bounds.threshold && size > Budgets::new(context, &bounds, &counter).threshold {
            let newer = counter.items(whole.items.get(prompt.items.len()..).unwrap_or_default());
            self.start(context, prompt, size.saturating_sub(newer), bounds.usable, None);
        }
        Ok(())
    }

    /// Compacts because the user says so. If the summary fails, nothing changes.
    pub async fn compact_now(&mut self, context: &mut Context, focus: Option<String>) -> Result<()> {
        drop_foreign_state(context, &self.model)?;
        if !context.items.iter().any(|item| matches!(item.message, Message::Reply(_))) {
            bail!(RpcError::invalid("there is nothing to compact yet"));
        }
        let prompt = context.prompt();
        let size = self.meter.size(&prompt, self.reported(context), 0, 0).await?;
        self.start(context, prompt, size, self.bounds().usable, focus);
        let (covered, summary, changed) = self.finish_pending().await?;
        let written = summary.written.context("the conversation is unchanged")?;
        self.log(context, covered, Summary { written: Ok(written), ..summary }, changed).await
    }

    /// The provider has refused the prompt as too long, although it seemed to fit.
    pub async fn recover_from_overflow(&mut self, context: &mut Context, window: Option<u64>) -> Result<()> {
        let prompt = context.prompt();
        let size = self.meter.size(&prompt, self.reported(context), 0, 0).await?;
        match window {
            Some(window) => self.settings.windows.learn(&self.model, window),
            None if size < SMALLEST_WINDOW => {}
            None => self.refused_size = Some(size),
        }
        if size <= self.bounds().limit {
            // Our count is off, so a request of the same size would be refused again.
            if self.pending.is_none() {
                self.start(context, prompt, size, size.max(SMALLEST_WINDOW) * 3 / 4, None);
            }
            self.swap_in(context).await?;
        }
        Ok(())
    }

    /// Logs the compaction that a provider has made within a reply, which then holds only the rest.
    pub async fn take_inline(&mut self, context: &mut Context, reply: &mut Reply) -> Result<()> {
        let Some(item) = reply.parts.extract_if(.., |part| part.content == Content::Compaction).last() else {
            return Ok(());
        };
        let native = Reply { parts: vec![item], issuer: reply.issuer.clone(), ..Reply::default() };
        // Its count is of the prompt before the compaction, and must not pass for the size after it.
        let usage = reply.usage.take().unwrap_or_default();
        self.pending = None;
        self.usage += usage;
        let changed = changed_files(self.tracker.clone()).await;
        self.log(context, context.seq, Summary { written: Ok(Written::Native(native)), usage, fallback: None }, changed)
            .await
    }

    /// Waits for the summary under way, if any, and logs the compaction. It may be cancelled.
    pub async fn swap_in(&mut self, context: &mut Context) -> Result<()> {
        if self.pending.is_none() {
            return Ok(());
        }
        let (covered, summary, changed) = self.finish_pending().await?;
        self.log(context, covered, summary, changed).await
    }

    /// What to send in place of the project's instructions, if those would take over half of the window.
    pub(super) async fn fit_instructions(
        &mut self,
        tools: &Tools,
        others: &Item,
        project: &str,
        outline: impl FnOnce() -> String,
    ) -> Result<Option<String>> {
        let half = self.bounds().usable / 2;
        // No prose has fewer than three bytes for two tokens, and this spares most turns the tokenizer.
        if project.is_empty() || (tokens::fixed_bound(tools, others) + project.len() as u64) * 2 / 3 <= half {
            return Ok(None);
        }
        // Unscaled, so that the choice is the same after a restart.
        let counter = Meter::new().counter().await?;
        let room = half.saturating_sub(counter.fixed(tools, others)).max(half / 8);
        Ok((counter.text(project) > room).then(|| counter.shorten(&outline(), room)))
    }

    pub fn is_summarising(&self) -> bool {
        self.pending.is_some()
    }

    pub fn output_limits(&self, calls: usize) -> OutputLimits {
        self.bounds().output_limits(calls)
    }

    fn start(&mut self, context: &Context, prompt: Prompt, prompt_tokens: u64, capacity: u64, focus: Option<String>) {
        let counter = self.meter.counter_at_hand();
        let budgets = Budgets::new(context, &self.bounds(), &counter);
        let steps = prompt.items[context.record.as_ref().map_or(0, |record| record.items.len())..].iter();
        let covered = steps.filter(|item| plan::starts_step(item)).map(|item| item.seq).max().unwrap_or(0);
        let (model, settings, tracker) = (self.model.clone(), self.settings.clone(), self.tracker.clone());
        let request = summary::Request { model, settings, prompt, prompt_tokens, capacity, focus, budgets, counter };
        let busy = Busy::begin(self.settings.is_busy.clone());
        let task = tokio::spawn(async move {
            let _busy = busy;
            (request.run().await, changed_files(tracker).await)
        });
        self.pending = Some(Pending { covered, task: AbortOnDropHandle::new(task) });
    }

    async fn finish_pending(&mut self) -> Result<(Seq, Summary, Vec<String>)> {
        // First, so that nothing has to be waited for once the summary has been taken.
        self.meter.counter().await?;
        let pending = self.pending.as_mut().context("no summary is under way")?;
        let (covered, finished) = (pending.covered, (&mut pending.task).await);
        self.pending = None;
        let (summary, changed) = finished?;
        self.usage += summary.usage;
        Ok((covered, summary, changed))
    }

    async fn log(&mut self, context: &mut Context, covered: Seq, summary: Summary, changed: Vec<String>) -> Result<()> {
        let counter = self.meter.counter().await?;
        context.catch_up()?;
        let budgets = Budgets::new(context, &self.bounds(), &counter);
        let cut = match summary.written {
            Ok(Written::Native(_)) => plan::first_unseen(&context.items, covered),
            _ => plan::cut(&context.items, covered, &budgets, &counter),
        };
        let plan = Compaction { usage: summary.usage, ..plan::compaction(context, cut, changed, &budgets, &counter) };
        let digest = || summary::digest(context.record.as_ref(), &context.items[..cut], &budgets, &counter);
        let (compaction, failure) = match summary.written {
            Ok(Written::Text(summary)) => (Compaction { summary, ..plan }, None),
            Ok(Written::Native(native)) => {
                (Compaction { summary: digest(), author: Author::Provider, native: Some(native), ..plan }, None)
            }
            Err(error) => {
                let failure = format!("the summary failed, so a digest stands in for it: {error:#}");
                (Compaction { summary: digest(), author: Author::Digest, ..plan }, Some(failure))
            }
        };
        let notices = summary.fallback.into_iter().chain(failure).map(|text| Body::Notice { text });
        notices.chain([Body::Compaction(compaction)]).try_for_each(|body| context.append(body).map(drop))
    }

    async fn size(&mut self, context: &Context, prompt: &Prompt) -> Result<u64> {
        let Bounds { threshold, limit, .. } = self.bounds();
        self.meter.size(prompt, self.reported(context), threshold, limit).await
    }

    fn reported<'a>(&self, context: &'a Context) -> Option<&'a Reported> {
        context.reported.as_ref().filter(|reported| reported.issuer == self.model.issuer)
    }

    fn compacts_inline(&self) -> bool {
        self.model.provider.compaction == Strategy::Inline
    }

    fn bounds(&self) -> Bounds {
        let window = self.settings.windows.get(&self.model).min(self.refused_size.unwrap_or(u64::MAX));
        Bounds::new(window, &self.settings.compaction)
    }
}

/// Another provider's compaction is no use, so the readable history comes back from the log.
fn drop_foreign_state(context: &mut Context, model: &Model) -> Result<()> {
    if context.native_issuer().is_some_and(|issuer| issuer != model.issuer) {
        context.append(Body::StateDropped)?;
    }
    Ok(())
}

async fn changed_files(tracker: Option<Arc<Tracker>>) -> Vec<String> {
    match tracker {
        Some(tracker) => tracker.changed_so_far().await,
        None => Vec::new(),
    }
}
