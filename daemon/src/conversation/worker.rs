//! The task behind a live conversation. It runs the queued turns, and keeps the context and the
//! container for as long as they are likely to be wanted.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use agentd_protocol::{
    entry::{Body, Outcome, Status},
    method::Env,
    rpc,
};
use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::{
    Conversation, Job, Origin,
    checkpoint::Checkpoint,
    recovery,
    turn::{Ending, Tally, Turn},
};
use crate::{
    config::Config,
    context::{self, Compactor, Context},
    provider::Failure,
    sandbox::{Container, Policy},
};

/// How long an idle conversation keeps its context in memory.
const CONTEXT_IDLE: Duration = Duration::from_secs(60);

/// How long after that its background processes keep running.
const CONTAINER_IDLE: Duration = Duration::from_secs(29 * 60);

/// How long a recovered turn waits for its sender to come back with its variables.
const RESEND_WAIT: Duration = Duration::from_secs(2);

/// Smaller logs are read faster than another thread would wake.
const INLINE_ENTRIES: u64 = 8;

struct Worker {
    conversation: Arc<Conversation>,
    context: Option<Context>,
    compactor: Option<Compactor>,
    container: Option<Container>,
}

pub async fn run(conversation: Arc<Conversation>) {
    let mut worker = Worker { conversation: conversation.clone(), context: None, compactor: None, container: None };
    // Only the store fails here, which ends the daemon.
    if let Err(error) = worker.work().await {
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
            if self.idle().await {
                continue;
            }
            (self.context, self.compactor) = (None, None);
            self.stop_container().await;
            if conversation.log.is_ephemeral() {
                let folders = conversation.folders();
                tokio::task::spawn_blocking(move || folders.remove()).await??;
            }
            // The log may be opened anew as soon as this task lets go of it.
            conversation.log.sync(conversation.log.last_seq()).await?;
            let queue = conversation.queue.lock();
            if queue.waiting.is_empty() || self.is_suspended() {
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
        if let Some(job) = &queue.running
            && log.header().last_started.is_none_or(|(started, _)| started != job.turn)
        {
            log.append(job.turn, Body::TurnStarted(job.spec.clone()))?;
        }
        Ok(queue.running.clone())
    }

    /// Waits for a reason to go on. Returns false when it is time to let go of everything.
    async fn idle(&mut self) -> bool {
        let patience = match (&self.context, &self.container) {
            (Some(_), _) => CONTEXT_IDLE,
            (None, Some(_)) if !self.conversation.log.is_ephemeral() => CONTAINER_IDLE,
            (None, _) => return false,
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

    async fn run_job(&mut self, job: &Job) -> Result<()> {
        let conversation = self.conversation.clone();
        let (log, checkpoint) = (&conversation.log, Checkpoint::of(&conversation));
        let mut tally = Tally::default();
        let ending = tokio::select! {
            ending = AssertUnwindSafe(self.run_turn(job, &mut tally)).catch_unwind() => ending,
            never = checkpoint.keep_current(&conversation) => match never {},
        };
        let ending =
            ending.unwrap_or_else(|_| Err(anyhow!("agentd hit a bug; `agentctl daemon logs` has the details")));
        if let Some(compactor) = &mut self.compactor {
            tally.usage += std::mem::take(&mut compactor.usage);
        }
        let name = log.name();
        let outcome = match ending {
            Ok(Ending::Suspended) => return log.append(job.turn, Body::TurnSuspended).map(drop),
            Ok(Ending::Finished(outcome)) => outcome,
            Ok(Ending::Stopped) if job.cancel.is_cancelled() && !conversation.services.stop.is_cancelled() => {
                Outcome::new(Status::Cancelled, None)
            }
            Ok(Ending::Stopped) => Outcome::new(
                Status::Interrupted,
                Some(format!("the daemon stopped during the turn: `agentctl resume {name}` continues it")),
            ),
            Err(error) => {
                let status = error.downcast_ref().map_or_else(|| rpc::status_of(error.chain()), Failure::status);
                Outcome::new(status, Some(format!("{error:#}")))
            }
        };
        if job.cancel.is_cancelled() {
            self.stop_container().await;
        }
        tracing::info!(conversation = name, turn = job.turn, steps = tally.steps, "turn {}", outcome.status);

        let has_watcher = conversation.watchers.load(Ordering::Relaxed) > 0;
        let goes_on = outcome.status == Status::Completed && !log.is_ephemeral() && (job.turn > 1 || has_watcher);
        let seq = {
            let mut queue = conversation.queue.lock();
            queue.running = None;
            log.append(job.turn, Body::TurnFinished(Outcome { usage: tally.usage, ..outcome }))?
        };
        log.sync(seq).await?;
        checkpoint.remove();
        self.after_turn(goes_on).await;
        Ok(())
    }

    async fn run_turn(&mut self, job: &Job, tally: &mut Tally) -> Result<Ending> {
        let conversation = &self.conversation;
        let (log, services) = (conversation.log.clone(), &conversation.services);
        let context = match self.context.take() {
            Some(context) => context,
            None if log.last_seq() <= INLINE_ENTRIES => Context::load(log)?,
            None => tokio::task::spawn_blocking(move || Context::load(log)).await??,
        };
        let context = self.context.insert(context);
        context.catch_up()?;
        if job.origin != Origin::Submit {
            let goes_on;
            (*tally, goes_on) = recovery::salvage(conversation, context, job)?;
            if !goes_on {
                return Ok(Ending::Stopped);
            }
        }
        let no_env = Env::new();
        let Some(env) = job.cancel.run_until_cancelled(timeout(RESEND_WAIT, job.env.wait())).await else {
            return Ok(Ending::Stopped);
        };
        let env = env.unwrap_or(&no_env);

        let config = Config::load(&services.paths)?;
        let connected = job.cancel.run_until_cancelled(services.models.connect(&config, &job.spec.model, env)).await;
        let Some(model) = connected.transpose()?.map(Arc::new) else { return Ok(Ending::Stopped) };
        let policy = policy(conversation, job, &config, env);
        if let Some(container) = &self.container
            && !container.suits(&policy).await
        {
            let processes = container.processes().await.join(", ");
            if !processes.is_empty() {
                context.append(Body::Notice {
                    text: format!("this turn needs another container, so these were stopped: {processes}"),
                })?;
            }
            if let Some(container) = self.container.take() {
                container.stop().await;
            }
        }
        context::update_instructions(context, &policy)?;

        let compactor = Compactor::new(self.compactor.take(), &services.windows, &model, &config.compaction);
        let compactor = self.compactor.insert(compactor);
        Turn {
            conversation,
            job,
            context,
            compactor,
            container: &mut self.container,
            model: &model,
            policy: &policy,
            tally,
        }
        .run()
        .await
    }

    /// Off the turn's path: its ending has been reported.
    async fn after_turn(&mut self, goes_on: bool) {
        if let Some(container) = &self.container
            && container.processes().await.is_empty()
        {
            self.stop_container().await;
        }
        let is_ready = match (&mut self.context, &mut self.compactor) {
            (Some(context), Some(compactor)) if goes_on => {
                compactor.anticipate(context, context.prompt()).await.is_ok()
            }
            _ => false,
        };
        if !is_ready {
            (self.context, self.compactor) = (None, None);
        }
        self.conversation.services.released.notify_one();
    }

    async fn stop_container(&mut self) {
        if let Some(container) = self.container.take() {
            container.stop().await;
        }
    }
}

fn policy(conversation: &Conversation, job: &Job, config: &Config, client: &Env) -> Policy {
    let settings = config.sandbox(job.spec.workspace.as_deref());
    let mut env = job.spec.env.clone();
    env.extend(settings.env.into_iter().filter_map(|name| client.get(&name).map(|value| (name, value.clone()))));
    Policy {
        mode: job.spec.sandbox,
        workspace: job.spec.workspace.clone(),
        read: settings.read,
        write: settings.write,
        env,
        umask: job.spec.umask,
        bubblewrap: settings.bubblewrap,
        folders: conversation.folders(),
        paths: conversation.services.paths.clone(),
    }
}
