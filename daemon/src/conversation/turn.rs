//! The turn loop: ask the model, run what it calls for, and go round until it answers.

use std::{collections::HashSet, time::Duration};

use agentd_protocol::{
    approval::{Denial, Subject},
    entry::{Body, Call, Content, Cut, Outcome, Reply, Status, Usage},
    method::Source,
};
use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{Conversation, Job, preview::PreviewWriter, recovery};
use crate::{
    context::{self, Compactor, Context},
    provider::{Failure, Kind, Model, Observer, Prompt, Purpose},
    sandbox::Policy,
    tools::{self, Toolbox, Workbench},
};

/// Each may hold 16 MiB of output.
const MAX_PARALLEL_CALLS: usize = 16;

/// How often one step's request is changed and sent again after the provider has refused it.
const MAX_REPAIRS: usize = 3;

pub struct Turn<'a> {
    pub conversation: &'a Conversation,
    pub job: &'a Job,
    pub context: &'a mut Context,
    pub compactor: &'a mut Compactor,
    pub workbench: &'a mut Workbench,
    pub model: &'a Model,
    pub policy: Policy,
    pub tally: &'a mut Tally,
}

pub enum Ending {
    Finished(Outcome),
    /// By a cancel, or because the daemon stops.
    Stopped,
    /// The next daemon takes it from here.
    Suspended,
}

#[derive(Default)]
pub struct Tally {
    pub steps: u32,
    pub usage: Usage,
    /// Under an earlier daemon.
    pub denied: Vec<Denial>,
}

impl Turn<'_> {
    pub async fn run(mut self) -> Result<Ending> {
        let (conversation, job) = (self.conversation, self.job);
        context::update_instructions(self.context, self.compactor, &self.policy).await?;
        loop {
            self.context.catch_up()?;
            if let Some(ending) = self.ending() {
                return Ok(ending);
            }

            let mut stream = Stream { conversation, job, text: None, reasoning: None };
            let asked = job.cancel.run_until_cancelled(self.ask(&mut stream)).await;
            let streamed = stream.text.take().filter(|_| !matches!(asked, Some(Ok(_)))).map(|text| text.text());
            drop(stream);
            let Some((prompt, mut reply)) = asked.transpose()? else {
                streamed.map(|text| self.context.append(Body::Reply(recovery::interrupted_reply(text)))).transpose()?;
                return Ok(Ending::Stopped);
            };

            self.compactor.take_inline(self.context, &mut reply).await?;
            self.tally.count(&reply);
            self.make_call_ids_unique(&mut reply);
            let is_cut = reply.cut.is_some();
            let seq = self.context.append(Body::Reply(reply))?;
            let calls = self.context.open_calls().to_vec();
            if calls.is_empty() {
                continue;
            }
            if is_cut {
                self.refuse(&calls, "the reply hit the output limit, so the call may be incomplete")?;
                continue;
            }
            // No command starts before its call is on disk, so a crash can never make it run twice.
            let (synced, started) = tokio::join!(conversation.log.sync(seq), self.prepare(&calls));
            synced?;
            if let Err(error) = started {
                self.refuse(&calls, "the sandbox could not start")?;
                return Err(error);
            }
            if self.tally.steps < job.spec.max_steps {
                self.compactor.anticipate(self.context, prompt).await?;
            }
            self.run_calls(&calls).await?;
            self.notify(self.workbench.inspect())?;
            conversation.searcher.notice(&conversation.log);
        }
    }

    fn ending(&self) -> Option<Ending> {
        let (log, steps) = (&self.conversation.log, self.tally.steps);
        let resume = || format!("`agentctl resume {}` goes on", log.name());
        if let Some(answer) = self.context.answer() {
            let outcome = match answer.cut {
                None => Outcome::new(Status::Completed, None),
                Some(_) => Outcome::new(
                    Status::OutputLimit,
                    Some(format!("the answer was cut at the model's output limit: {}", resume())),
                ),
            };
            Some(Ending::Finished(Outcome { text: answer.text(), ..outcome }))
        } else if self.job.cancel.is_cancelled() {
            Some(Ending::Stopped)
        } else if steps >= self.job.spec.max_steps {
            Some(Ending::Finished(Outcome::new(
                Status::StepLimit,
                Some(format!("the turn reached its limit of {steps} steps: {}", resume())),
            )))
        } else {
            (self.conversation.services.suspend.is_cancelled() && !log.is_ephemeral()).then_some(Ending::Suspended)
        }
    }

    /// Gets one reply, and mends the request where the provider says what is wrong with it.
    async fn ask(&mut self, stream: &mut Stream<'_>) -> Result<(Prompt, Reply)> {
        let mut repairs = Vec::new();
        loop {
            let prompt = self.compactor.fit(self.context).await?;
            let failure = match self.model.ask(&prompt, Purpose::Step, stream).await {
                Ok(reply) => return Ok((prompt, reply)),
                Err(failure) => failure,
            };
            match failure.kind {
                Kind::Overflow { window } if repairs.len() < MAX_REPAIRS => {
                    stream.retry(&failure, Duration::ZERO);
                    self.compactor.recover_from_overflow(self.context, window).await?;
                    context::update_instructions(self.context, self.compactor, &self.policy).await?;
                }
                Kind::StaleState if !repairs.contains(&Kind::StaleState) => {
                    stream.retry(&failure, Duration::ZERO);
                    self.context.append(Body::StateDropped)?;
                }
                _ => return Err(failure.into()),
            }
            repairs.push(failure.kind);
        }
    }

    /// Some servers give no ids, or the same one every time.
    fn make_call_ids_unique(&self, reply: &mut Reply) {
        let mut taken = HashSet::new();
        for part in &mut reply.parts {
            if let Content::Call(call) = &mut part.content
                && (call.id.is_empty() || self.context.has_call(&call.id) || !taken.insert(call.id.clone()))
            {
                // Nine letters or digits, as the strictest provider demands.
                call.id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
            }
        }
    }

    /// Has the container running and the workspace's snapshot taken, if the calls need them.
    async fn prepare(&mut self, calls: &[Call]) -> Result<()> {
        if !calls.iter().any(tools::needs_container) {
            return Ok(());
        }
        self.policy.may_write_git |= self.conversation.approvals.granted().contains(&Subject::Git);
        let snapshot = async { self.compactor.tracker.as_ref()?.arm().await };
        let (notices, warning) =
            tokio::join!(self.workbench.prepare(&self.policy), self.job.cancel.run_until_cancelled(snapshot));
        self.notify(notices?.into_iter().chain(warning.flatten()).collect())
    }

    fn notify(&mut self, notices: Vec<String>) -> Result<()> {
        notices.into_iter().try_for_each(|text| self.context.append(Body::Notice { text }).map(drop))
    }

    async fn run_calls(&self, calls: &[Call]) -> Result<()> {
        let (Conversation { log, previews, searcher, .. }, turn) = (self.conversation, self.job.turn);
        let toolbox = Toolbox {
            workbench: self.workbench,
            policy: &self.policy,
            log,
            searcher,
            limits: self.compactor.output_limits(calls.len()),
            cancel: &self.job.cancel,
        };
        let run = async |call: &Call| {
            let preview = previews.open(log, turn, Source::Output { call_id: call.id.clone() });
            let finished = toolbox.run(call, |text| preview.push(text)).await;
            drop(preview);
            log.append_with_output(turn, Body::ToolResult(finished.result), finished.whole_output)
        };
        let running: Vec<_> = calls.iter().map(run).collect();
        let results: Vec<_> = stream::iter(running).buffer_unordered(MAX_PARALLEL_CALLS).collect().await;
        results.into_iter().try_for_each(|appended| appended.map(drop))
    }

    fn refuse(&mut self, calls: &[Call], reason: &str) -> Result<()> {
        calls.iter().try_for_each(|call| self.context.append(Body::ToolResult(tools::not_run(call, reason))).map(drop))
    }
}

impl Tally {
    pub fn count(&mut self, reply: &Reply) {
        self.steps += u32::from(reply.cut != Some(Cut::Interrupted));
        self.usage += reply.usage.unwrap_or_default();
    }
}

/// Shows a request's progress to the conversation's followers.
struct Stream<'a> {
    conversation: &'a Conversation,
    job: &'a Job,
    text: Option<PreviewWriter<'a>>,
    reasoning: Option<PreviewWriter<'a>>,
}

impl Observer for Stream<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        if text.is_empty() {
            return;
        }
        let Conversation { log, previews, .. } = self.conversation;
        let preview = if source == Source::Text { &mut self.text } else { &mut self.reasoning };
        preview.get_or_insert_with(|| previews.open(log, self.job.turn, source)).push(text);
    }

    fn retry(&mut self, failure: &Failure, delay: Duration) {
        (self.text, self.reasoning) = (None, None);
        let retry = Body::Retry { reason: failure.message.clone(), delay_ms: delay.as_millis() as u64 };
        if let Err(error) = self.conversation.log.append(self.job.turn, retry) {
            tracing::error!("cannot log a retry: {error:#}");
        }
    }
}
