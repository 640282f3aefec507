//! One queued turn, from setting it up to logging how it ended.

use std::{
    convert::Infallible,
    future::pending,
    panic::AssertUnwindSafe,
    time::{Duration, UNIX_EPOCH},
};

use agentd_protocol::{
    approval::Subject,
    entry::{Body, Outcome, SandboxMode, Status},
};
use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::{Worker, connect, open_context};
use crate::{
    conversation::{
        Conversation, Job, Origin, Unstored,
        changes::MAX_PATHS,
        checkpoint::Checkpoint,
        equipment::{self, Outfitting},
        parking::{self, Parking},
        policy, recovery, terms,
        turn::{Ending, Tally, Turn},
    },
    provider::Tools,
    snapshot::Tracker,
    tools,
};

/// How long a recovered turn waits for its sender to come back with its variables.
const RESEND_WAIT: Duration = Duration::from_secs(2);

impl Worker {
    pub(super) async fn run_job(&mut self, job: &Job) -> Result<()> {
        let conversation = self.conversation.clone();
        let (log, checkpoint) = (&conversation.log, Checkpoint::of(&conversation));
        let (mut tally, mut is_late) = (Tally::default(), false);
        let time_limit = async {
            if let Some(left) = time_left(&conversation, job) {
                sleep(left).await;
                is_late = !job.cancel.is_cancelled();
                job.cancel.cancel();
            }
            pending::<Infallible>().await
        };
        let ending = tokio::select! {
            ending = AssertUnwindSafe(self.run_attempts(job, &mut tally)).catch_unwind() => ending,
            never = time_limit => match never {},
            never = checkpoint.keep_current(&conversation) => match never {},
        };
        let ending =
            ending.unwrap_or_else(|_| Err(anyhow!("agentd hit a bug; `agentctl daemon logs` has the details")));
        if let Some(compactor) = &mut self.compactor {
            tally.usage += std::mem::take(&mut compactor.usage);
        }
        tally.denied.extend(conversation.approvals.end_turn());
        let name = log.name();
        conversation.queue.lock().takes_steers = false;
        let mut outcome = match ending {
            Ok(Ending::Suspended) => return log.append(job.turn, Body::TurnSuspended).map(drop),
            Ok(Ending::Finished(outcome)) => outcome,
            Ok(Ending::Stopped) if is_late => Outcome::new(
                Status::Timeout,
                Some(format!("the turn ran out of time: `agentctl resume {name}` goes on")),
            ),
            Ok(Ending::Stopped) if job.cancel.is_cancelled() && !conversation.services.stop.is_cancelled() => {
                Outcome::new(Status::Cancelled, None)
            }
            Ok(Ending::Stopped) => Outcome::new(
                Status::Interrupted,
                Some(format!("the daemon stopped during the turn: `agentctl resume {name}` continues it")),
            ),
            Err(error) => Outcome::new(parking::status_of(&error), Some(format!("{error:#}"))),
        };
        // One that came too late for a step belongs to this turn, and must not follow the next one's message.
        if let Some(context) = &mut self.context
            && context.catch_up().is_ok()
        {
            context.deliver_steers()?;
        }
        if job.cancel.is_cancelled() {
            self.workbench.stop().await;
        }
        self.record_changes(job).await?;
        match equipment::produced(&conversation, job).await {
            Ok(files) => outcome.files = files,
            Err(error) if outcome.status == Status::Completed => {
                (outcome.status, outcome.error) = (Status::Failed, Some(format!("{error:#}")));
            }
            Err(error) => drop(log.append(job.turn, Body::Notice { text: format!("{error:#}") })?),
        }
        tracing::info!(conversation = name, turn = job.turn, steps = tally.steps, "turn {}", outcome.status);

        let has_watcher = *conversation.approvals.people.borrow() > 0;
        let goes_on = outcome.status == Status::Completed && !log.is_ephemeral() && (job.turn > 1 || has_watcher);
        let seq = {
            let mut queue = conversation.queue.lock();
            queue.running = None;
            log.append(job.turn, Body::TurnFinished(Outcome { usage: tally.usage, denied: tally.denied, ..outcome }))?
        };
        log.sync(seq).await?;
        checkpoint.remove();
        conversation.searcher.notice(log);
        self.after_turn(goes_on).await;
        Ok(())
    }

    /// Each attempt connects anew, so it follows a new login and a changed config.
    async fn run_attempts(&mut self, job: &Job, tally: &mut Tally) -> Result<Ending> {
        let conversation = &self.conversation.clone();
        if job.origin != Origin::Submit {
            let goes_on;
            (*tally, goes_on) =
                recovery::salvage(conversation, open_context(&mut self.context, conversation).await?, job)?;
            if !goes_on {
                return Ok(Ending::Stopped);
            }
        }
        let mut parking = None;
        loop {
            let steps = tally.steps;
            let error = match self.run_turn(job, tally).await {
                Err(error) => error,
                ending => return ending,
            };
            tally.denied.extend(conversation.approvals.end_turn());
            parking.take_if(|_| tally.steps > steps);
            parking.get_or_insert_with(Parking::new).wait(conversation, job, error).await?;
            if self.is_suspended() {
                return Ok(Ending::Suspended);
            }
        }
    }

    async fn run_turn(&mut self, job: &Job, tally: &mut Tally) -> Result<Ending> {
        let conversation = &self.conversation.clone();
        let context = open_context(&mut self.context, conversation).await?;
        let Some(unstored) = job.cancel.run_until_cancelled(timeout(RESEND_WAIT, job.unstored.wait())).await else {
            return Ok(Ending::Stopped);
        };
        let nothing = Unstored::default();
        let Unstored { env, wanted } = unstored.unwrap_or(&nothing);

        let config = conversation.services.config()?;
        let mut policy = policy::of_turn(conversation, &job.spec, &config, env)?;
        let connected = job
            .cancel
            .run_until_cancelled(connect(
                &mut self.compactor,
                conversation,
                config.clone(),
                &job.spec.model,
                env.clone(),
            ))
            .await;
        let Some((model, compactor)) = connected.transpose()? else { return Ok(Ending::Stopped) };
        let has_tools = model.has_tools() && !job.spec.terms.no_tools;
        context.tools =
            if has_tools { tools::definitions_for(&model, context.is_compacted()) } else { Tools::default() };
        let is_tracked = has_tools && policy.mode != SandboxMode::ReadOnly && !conversation.log.is_ephemeral();
        compactor.tracker = policy
            .workspace
            .as_ref()
            .filter(|_| is_tracked)
            .map(|workspace| Tracker::start(&policy, workspace, job.turn));

        // The last turn's flags must be gone from a running container before this turn begins.
        let wait = Duration::from_secs(job.spec.permits.wait_secs.unwrap_or(0));
        policy.may_write_git |=
            conversation.approvals.granted_in_workspace(policy.workspace.as_deref()).contains(&Subject::Git);
        let workbench = &mut self.workbench;
        let mut outfitting = Outfitting {
            conversation,
            job,
            wanted,
            config: &config,
            model: &model,
            context,
            policy: &mut policy,
            workbench,
        };
        outfitting.extend_policy().await?;
        let stopped = outfitting.workbench.adopt(outfitting.policy).await;
        stopped.map(|text| outfitting.context.append(Body::Notice { text })).transpose()?;
        conversation.approvals.begin_turn(job.turn, job.spec.workspace.clone(), wait, job.cancel.clone());
        let Some(coach) = job.cancel.run_until_cancelled(outfitting.equip()).await.transpose()? else {
            return Ok(Ending::Stopped);
        };

        context.has_primer = coach.is_some();
        context.options = terms::options(&job.spec.terms, &model, has_tools).into();
        Turn {
            conversation,
            job,
            context,
            compactor,
            workbench: &mut self.workbench,
            model: &model,
            policy,
            coach,
            tally,
        }
        .run()
        .await
    }

    /// Before the turn is reported, so that what a script does next is never taken for the turn's doing.
    async fn record_changes(&mut self, job: &Job) -> Result<()> {
        let Some(tracker) = self.compactor.as_mut().and_then(|compactor| compactor.tracker.take()) else {
            return Ok(());
        };
        let body = match tracker.finish().await {
            Ok(paths) if paths.is_empty() => return Ok(()),
            Ok(paths) => Body::FilesChanged { count: paths.len(), paths: paths.into_iter().take(MAX_PATHS).collect() },
            Err(error) => {
                Body::Notice { text: format!("`agentctl diff` and `undo` will not work for this turn: {error:#}") }
            }
        };
        self.conversation.log.append(job.turn, body).map(drop)
    }

    /// Off the turn's path: its ending has been reported.
    async fn after_turn(&mut self, goes_on: bool) {
        self.workbench.stop_if_idle().await;
        let is_ready = match (&mut self.context, &mut self.compactor) {
            (Some(context), Some(compactor)) if goes_on => {
                context.catch_up().is_ok() && compactor.anticipate(context, context.prompt()).await.is_ok()
            }
            _ => false,
        };
        if !is_ready {
            (self.context, self.compactor) = (None, None);
        }
        self.conversation.services.released.notify_one();
    }
}

/// By the turn's first start, so that a restart of the daemon does not give it more.
fn time_left(conversation: &Conversation, job: &Job) -> Option<Duration> {
    let limit = Duration::from_millis(job.spec.terms.timeout_ms?);
    let started = conversation.log.entry(conversation.log.header().last_started?.1).ok()?.time;
    Some(limit.saturating_sub((UNIX_EPOCH + Duration::from_millis(started)).elapsed().unwrap_or_default()))
}
