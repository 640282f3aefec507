//! The task behind a live conversation. It runs the queued turns, and keeps the context and the
//! container for as long as they are likely to be wanted.

mod job;

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use agentd_protocol::{
    entry::Body,
    method::{Env, Source},
};
use anyhow::{Context as _, Result};
use tokio::time::sleep;

use super::{CompactionOrder, Conversation, Job};
use crate::{
    config::Config,
    context::{Compactor, Context, Settings},
    provider::Model,
    tools::Workbench,
};

/// How long an idle conversation keeps its context in memory.
const CONTEXT_IDLE: Duration = Duration::from_secs(60);

/// How long after that its background processes keep running.
const CONTAINER_IDLE: Duration = Duration::from_secs(29 * 60);

struct Worker {
    conversation: Arc<Conversation>,
    context: Option<Context>,
    compactor: Option<Compactor>,
    workbench: Workbench,
}

pub async fn run(conversation: Arc<Conversation>) {
    let workbench = Workbench::new(conversation.approvals.clone());
    let mut worker = Worker { conversation: conversation.clone(), context: None, compactor: None, workbench };
    // Only the store fails here, which ends the daemon.
    let worked = tokio::select! {
        worked = worker.work() => worked,
        never = show_summaries(&conversation) => match never {},
    };
    if let Err(error) = worked {
        tracing::error!(conversation = conversation.log.name(), "{error:#}");
        conversation.has_worker.send_replace(false);
    }
    conversation.services.released.notify_one();
}

impl Worker {
    async fn work(&mut self) -> Result<()> {
        let conversation = self.conversation.clone();
        loop {
            while let Some(job) = self.take_job()? {
                self.run_job(&job).await?;
            }
            let order = conversation.queue.lock().compactions.pop_front();
            if let Some(CompactionOrder { focus, env, done }) = order {
                let compacted = conversation.closing.run_until_cancelled(self.compact(focus, env)).await;
                let _ = done.send(compacted.context("the daemon is stopping").flatten());
                continue;
            }
            if self.idle().await {
                continue;
            }
            (self.context, self.compactor) = (None, None);
            self.workbench.stop().await;
            if conversation.log.is_ephemeral() {
                let folders = conversation.folders();
                tokio::task::spawn_blocking(move || folders.remove()).await??;
            }
            // The log may be opened anew as soon as this task lets go of it.
            conversation.log.sync(conversation.log.last_seq()).await?;
            let queue = conversation.queue.lock();
            if queue.compactions.is_empty() && (queue.waiting.is_empty() || self.is_suspended()) {
                conversation.has_worker.send_replace(false);
                return Ok(());
            }
        }
    }

    fn is_suspended(&self) -> bool {
        self.conversation.services.suspend.is_cancelled() && !self.conversation.log.is_ephemeral()
    }

    fn take_job(&self) -> Result<Option<Arc<Job>>> {
        let log = &self.conversation.log;
        let mut queue = self.conversation.queue.lock();
        queue.running = queue.waiting.pop_front_if(|_| !self.is_suspended());
        queue.takes_steers = true;
        if let Some(job) = &queue.running
            && log.header().last_started.is_none_or(|(started, _)| started != job.turn)
        {
            log.append(job.turn, Body::TurnStarted(job.spec.clone()))?;
        }
        Ok(queue.running.clone())
    }

    /// Waits for a reason to go on. Returns false when it is time to let go of everything.
    async fn idle(&mut self) -> bool {
        let patience = match self.context {
            Some(_) => CONTEXT_IDLE,
            None if self.workbench.is_running() && !self.conversation.log.is_ephemeral() => CONTAINER_IDLE,
            None => return false,
        };
        let conversation = &self.conversation;
        let time_passes = async {
            match (&mut self.compactor, &mut self.context) {
                (Some(compactor), Some(context)) if compactor.is_summarising() => {
                    if let Err(error) = compactor.swap_in(context).await {
                        tracing::error!(conversation = conversation.log.name(), "cannot compact: {error:#}");
                        self.compactor = None;
                    }
                    true
                }
                _ => {
                    sleep(patience).await;
                    self.compactor = None;
                    conversation.services.released.notify_one();
                    self.context.take().is_some()
                }
            }
        };
        tokio::select! {
            biased;
            () = conversation.closing.cancelled() => false,
            () = conversation.services.suspend.cancelled() => false,
            () = conversation.wake.notified() => true,
            goes_on = time_passes => goes_on,
        }
    }

    async fn compact(&mut self, focus: Option<String>, env: Env) -> Result<()> {
        let (conversation, log) = (&self.conversation, &self.conversation.log);
        let context = open_context(&mut self.context, conversation).await?;
        let config = conversation.services.config()?;
        let (_, compactor) = connect(&mut self.compactor, conversation, config, &log.header().model, env).await?;
        compactor.compact_now(context, focus).await?;
        log.sync(log.last_seq()).await
    }
}

/// Tells followers when a summary begins and ends.
async fn show_summaries(conversation: &Conversation) -> Infallible {
    let Conversation { log, previews, is_summarising, .. } = conversation;
    let (mut is_summarising, mut preview) = (is_summarising.subscribe(), None);
    while is_summarising.wait_for(|is| *is).await.is_ok() {
        let source = Source::Progress { label: "compacting".into() };
        let preview = preview.insert(previews.open(log, log.header().last_started.map_or(0, |(turn, _)| turn), source));
        preview.push("0\n");
        let _ = is_summarising.wait_for(|is| !is).await.map(drop);
        preview.push("100\n");
    }
    pending().await
}

async fn open_context<'a>(kept: &'a mut Option<Context>, conversation: &Conversation) -> Result<&'a mut Context> {
    let context = match kept {
        Some(context) => context,
        empty => empty.insert(Context::open(conversation.log.clone()).await?),
    };
    context.catch_up()?;
    Ok(context)
}

async fn connect<'a>(
    kept: &'a mut Option<Compactor>,
    conversation: &Conversation,
    config: Arc<Config>,
    model: &str,
    env: Env,
) -> Result<(Arc<Model>, &'a mut Compactor)> {
    let (models, windows) = (conversation.services.models.clone(), conversation.services.windows.clone());
    let model = Arc::new(models.connect(&config, model, &env).await?);
    let settings = Settings {
        compaction: config.compaction.clone(),
        config,
        models,
        windows,
        env: Arc::new(env),
        is_busy: conversation.is_summarising.clone(),
    };
    let compactor = Compactor::new(kept.take(), &model, settings).await;
    Ok((model, kept.insert(compactor)))
}
