//! The turn loop: ask the model, run what it calls for, and go round until it answers.

use std::sync::Arc;

use agentd_protocol::{
    approval::{Denial, Subject},
    entry::{Body, Call, Cut, Outcome, Reply, SandboxMode, Status, ToolResult, Usage},
    method::Source,
    prompt::{Options, ToolChoice},
};
use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{Conversation, Job, Origin, asking::Stream, coach::Coach, guest, recovery, terms};
use crate::{
    context::{Compactor, Context},
    provider::Model,
    sandbox::Policy,
    tools::{self, Toolbox, Workbench},
};

/// Each may hold 16 MiB of output.
const MAX_PARALLEL_CALLS: usize = 16;

/// How often in a row the model is told what is wrong with its answer.
const MAX_CORRECTIONS: u32 = 2;

pub struct Turn<'a> {
    pub conversation: &'a Conversation,
    pub job: &'a Job,
    pub context: &'a mut Context,
    pub compactor: &'a mut Compactor,
    pub workbench: &'a mut Workbench,
    pub model: &'a Model,
    pub policy: Policy,
    /// Present where the model gets the set-up for small ones.
    pub coach: Option<Coach>,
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
        self.context.log_tools()?;
        self.instruct(self.context.shape()).await?;
        let mut corrections = 0;
        loop {
            if corrections < MAX_CORRECTIONS && self.tally.steps < job.spec.max_steps && self.correct()? {
                corrections += 1;
            }
            self.take_steers()?;
            if let Some(ending) = self.ending() {
                return Ok(ending);
            }

            if let Some(coach) = &self.coach {
                coach.direct(Arc::make_mut(&mut self.context.options));
            }
            let mut stream = Stream::new(conversation, job);
            let asked = job.cancel.run_until_cancelled(self.ask(&mut stream)).await;
            let streamed = asked.is_none().then(|| stream.text()).flatten();
            drop(stream);
            let Some((prompt, mut reply)) = asked.transpose()? else {
                streamed.map(|text| self.context.append(Body::Reply(recovery::interrupted_reply(text)))).transpose()?;
                return Ok(Ending::Stopped);
            };

            self.compactor.take_inline(self.context, &mut reply).await?;
            self.tally.count(&reply);
            let is_cut = reply.cut.is_some();
            let seq = self.context.append(Body::Reply(reply))?;
            let calls = self.context.open_calls().to_vec();
            if calls.is_empty() {
                continue;
            }
            corrections = 0;
            if self.context.options.tool_choice != ToolChoice::None {
                // A call that is demanded at every step would never let the turn end.
                Arc::make_mut(&mut self.context.options).tool_choice = ToolChoice::Auto;
            }
            if is_cut {
                self.refuse(&calls, "the reply hit the output limit, so the call may be incomplete")?;
                if let Some(coach) = &mut self.coach {
                    self.context.append(Body::Hint { text: coach.review_cut().into() })?;
                }
                continue;
            }
            let count = calls.len();
            let calls = match job.origin {
                Origin::Guest { has_shell } => {
                    calls.iter().filter_map(|call| guest::own_call(call, has_shell)).collect()
                }
                _ => calls,
            };
            // No command starts before its call is on disk, so a crash can never make it run twice.
            let (synced, started) = tokio::join!(conversation.log.sync(seq), self.prepare(&calls));
            synced?;
            if let Err(error) = started {
                self.refuse(&calls, "the sandbox could not start")?;
                return Err(error);
            }
            if self.tally.steps < job.spec.max_steps && calls.len() == count {
                self.compactor.anticipate(self.context, prompt).await?;
            }
            let tick = conversation.approvals.tick();
            let results = self.run_calls(&calls).await?;
            let was_denied = !conversation.approvals.denied_since(tick).is_empty();
            self.review(&calls, &results, was_denied || self.policy.mode == SandboxMode::ReadOnly)?;
            self.notify(self.workbench.inspect())?;
            conversation.searcher.notice(&conversation.log);
            if calls.len() < count {
                // The rest are the caller's to answer.
                self.context.catch_up()?;
                return Ok(Ending::Finished(Outcome::new(Status::Completed, None)));
            }
        }
    }

    /// Sends an answer back if it is a botched call or breaks the schema. Returns whether it did.
    fn correct(&mut self) -> Result<bool> {
        let Some(answer) = self.context.answer().filter(|answer| answer.cut.is_none()) else { return Ok(false) };
        let terms = &self.job.spec.terms;
        let misfit = terms.schema.as_ref().and_then(|schema| terms::json_answer(schema, &answer.text()).err());
        let text = match (&answer.flaw, misfit) {
            (Some(flaw), _) => {
                format!("Your tool call was not made, since {flaw}. Make it again, or answer without it.")
            }
            (None, Some(misfit)) => {
                // The work is done, so any server can now be left to enforce the schema.
                let options = terms::options(terms, self.model, false);
                self.context.options = Options { tool_choice: ToolChoice::None, ..options }.into();
                if let Some(coach) = &mut self.coach {
                    coach.demand_answer();
                }
                format!("Your answer does not fit the schema: {misfit}. Answer again, with the JSON alone.")
            }
            (None, None) => return Ok(false),
        };
        self.context.append(Body::Correction { text }).map(|_| true)
    }

    /// Under the queue's lock once there is an answer, so that no steer is accepted too late to be heard.
    fn take_steers(&mut self) -> Result<()> {
        self.context.catch_up()?;
        if self.context.answer().is_some() {
            let mut queue = self.conversation.queue.lock();
            self.context.catch_up()?;
            queue.takes_steers = self.context.has_steers();
        }
        if let Some(coach) = &mut self.coach
            && self.context.has_steers()
        {
            coach.start_over();
        }
        self.context.deliver_steers()
    }

    /// A guided reply has only one call.
    fn review(&mut self, calls: &[Call], results: &[ToolResult], was_denied: bool) -> Result<()> {
        if let (Some(coach), [call], [result]) = (&mut self.coach, calls, results)
            && let Some(hint) = coach.review(call, result, was_denied)
        {
            self.context.append(Body::Hint { text: hint.into() })?;
        }
        Ok(())
    }

    fn ending(&self) -> Option<Ending> {
        let (log, steps) = (&self.conversation.log, self.tally.steps);
        let resume = || format!("`agentctl resume {}` goes on", log.name());
        if let Some(answer) = self.context.answer() {
            let text = answer.text();
            let json = self.job.spec.terms.schema.as_ref().map(|schema| terms::json_answer(schema, &text));
            let failed = |status, error| Outcome { text: text.clone(), ..Outcome::new(status, Some(error)) };
            Some(Ending::Finished(match (answer.cut, json) {
                (Some(_), _) => {
                    failed(Status::OutputLimit, format!("the answer was cut at the model's output limit: {}", resume()))
                }
                (None, Some(Err(misfit))) => {
                    failed(Status::SchemaMismatch, format!("the answer does not fit the schema: {misfit}"))
                }
                (None, Some(Ok(json))) => Outcome { text: json.to_owned(), ..Outcome::new(Status::Completed, None) },
                (None, None) => Outcome { text, ..Outcome::new(Status::Completed, None) },
            }))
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

    /// Returns the results only if there is a coach to review them.
    async fn run_calls(&self, calls: &[Call]) -> Result<Vec<ToolResult>> {
        let (Conversation { log, previews, searcher, .. }, turn) = (self.conversation, self.job.turn);
        let toolbox = Toolbox {
            workbench: self.workbench,
            policy: &self.policy,
            log,
            searcher,
            limits: self.compactor.output_limits(calls.len()),
            cancel: &self.job.cancel,
            is_lean: self.coach.is_some(),
        };
        let run = async |call: &Call| {
            let preview = previews.open(log, turn, Source::Output { call_id: call.id.clone() });
            let finished = toolbox.run(call, |text| preview.push(text)).await;
            drop(preview);
            let for_coach = self.coach.is_some().then(|| finished.result.clone());
            log.append_with_output(turn, Body::ToolResult(finished.result), finished.whole_output)?;
            Ok(for_coach)
        };
        let running: Vec<_> = calls.iter().map(run).collect();
        let results: Vec<_> = stream::iter(running).buffer_unordered(MAX_PARALLEL_CALLS).collect().await;
        results.into_iter().filter_map(Result::transpose).collect()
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
