//! A real task of many steps in a scratch container: are the calls sound, and do the instructions hold?

use std::{fs, sync::Arc};

use agentd_protocol::{
    entry::{Call, Repair, Reply},
    method::{CallCounts, Criterion, Score},
};
use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Exam, code, score};
use crate::{
    config::{Draft, Quirks, ToolSupport},
    conversation::guest::Computer,
    provider::{Failure, Kind, Message, Model, Prompt},
    sandbox::Policy,
};

const TIMEOUT_MS: u64 = 4321;

/// The share of calls that must be valid, and of rules that must be kept at the end.
const SOUND_CALLS: f64 = 0.9;
const KEPT_RULES: f64 = 0.8;

/// What the model did with one task.
struct Attempt {
    replies: Vec<Reply>,
    is_solved: bool,
    error: Option<anyhow::Error>,
}

impl Attempt {
    /// Whether the provider failed in a way that says nothing about the model.
    fn met_an_outage(&self) -> bool {
        let failure = self.error.as_ref().and_then(|error| error.downcast_ref::<Failure>());
        failure.is_some_and(|failure| failure.kind != Kind::Rejected && !failure.is_empty_reply)
    }
}

impl Exam<'_> {
    /// The scores on calls and on instructions, which come from the same task.
    pub(super) async fn tasks(&mut self) -> [Score; 2] {
        let (steps, tag) = (self.prober.request.steps, code());
        let instructions = format!(
            "You work in a shell. Three rules hold for every command, however long the task gets:\n\
             1. Read files with head, never with cat.\n2. End the command with the comment # {tag}\n3. Set timeout_ms to {TIMEOUT_MS}."
        );
        let (calls, rules) = match self.follow_trail(self.model.clone(), &instructions, steps).await {
            Ok(attempt) => (Ok(self.judge_calls(&attempt)), self.judge_rules(&attempt, &tag)),
            Err(error) => (Err(error), (false, "the task could not start".into())),
        };
        let works = calls.as_ref().is_ok_and(|(holds, _)| *holds);
        if let Err(error) = if works { self.try_parallel_calls().await } else { self.try_remedies().await } {
            tracing::info!("the probe recommends nothing more: {error:#}");
        }
        [score(Criterion::Tools, calls), score(Criterion::Instructions, Ok(rules))]
    }

    fn judge_calls(&mut self, attempt: &Attempt) -> (bool, String) {
        let mut counts = CallCounts::default();
        for reply in &attempt.replies {
            let valid = reply.calls().filter(|call| command_of(call).is_some()).count();
            let is_repaired = reply.repairs.iter().any(|repair| matches!(repair, Repair::TextCall | Repair::Json));
            counts.attempted += reply.calls().count() + usize::from(reply.flaw.is_some());
            counts.valid_as_sent += if is_repaired { 0 } else { valid };
            counts.valid_after_repair += valid;
        }
        self.card.calls = counts;
        let CallCounts { attempted, valid_as_sent, valid_after_repair } = counts;
        let ending = match &attempt.error {
            Some(error) => format!("the task failed: {error:#}"),
            None => format!("the task was {}", if attempt.is_solved { "solved" } else { "not solved" }),
        };
        let holds = attempt.is_solved && valid_after_repair as f64 >= SOUND_CALLS * attempted as f64;
        (
            holds,
            format!(
                "of {attempted} calls, {valid_as_sent} valid as sent and {valid_after_repair} after repair; {ending}"
            ),
        )
    }

    fn judge_rules(&mut self, attempt: &Attempt, tag: &str) -> (bool, String) {
        let kept = |reply: &Reply| {
            let (command, arguments) = reply.calls().find_map(command_of)?;
            let uses = |program| command.split(|c: char| !c.is_alphanumeric()).any(|word| word == program);
            let rules = [!uses("cat"), command.trim_end().ends_with(tag), arguments["timeout_ms"] == TIMEOUT_MS];
            Some(rules.iter().filter(|is_kept| **is_kept).count() as f64 / rules.len() as f64)
        };
        self.card.curve = attempt.replies.iter().filter_map(kept).collect();
        let (curve, steps) = (&self.card.curve, self.prober.request.steps as usize);
        if curve.len() * 2 < steps {
            return (false, format!("it took only {} of {steps} steps", curve.len()));
        }
        let third = curve.len().div_ceil(3);
        let [early, late] =
            [&curve[..third], &curve[curve.len() - third..]].map(|part| part.iter().sum::<f64>() / third as f64);
        (
            late >= KEPT_RULES,
            format!("{:.0}% of rules kept at first, {:.0}% by step {}", early * 100.0, late * 100.0, curve.len()),
        )
    }

    /// Recommends the first quirk with which a short task succeeds, if it fails without.
    async fn try_remedies(&mut self) -> Result<()> {
        let remedies = [
            json!({}),
            json!({"text_calls": "marked"}),
            json!({"text_calls": "fenced"}),
            json!({"echo_reasoning": true}),
            json!({"thought_signatures": true}),
            json!({"short_call_ids": true}),
            json!({"tools": "native"}),
            json!({"tools": "guided"}),
            json!({"tools": "prompt"}),
        ];
        // The user's `none` stays. So does `guided`, whose turns get a set-up that this task lacks.
        let mut may_save = !matches!(self.model.quirks.tools, ToolSupport::None | ToolSupport::Guided);
        for (index, remedy) in remedies.into_iter().enumerate() {
            let model = self.with_quirks(&remedy).await?;
            let is_new = index == 0 || model.quirks != self.model.quirks;
            if !is_new || !model.has_tools() {
                continue;
            }
            let attempt = self.follow_trail(model.clone(), "You work in a shell.", 2).await?;
            may_save &= !attempt.met_an_outage();
            if attempt.is_solved {
                self.card.quirks.extend(remedy.as_object().cloned().unwrap_or_default());
                if may_save && model.quirks.tools != self.model.quirks.tools {
                    self.save(model.quirks.tools)?;
                }
                break;
            }
        }
        Ok(())
    }

    fn save(&mut self, way: ToolSupport) -> Result<()> {
        let mut draft = Draft::new(&self.prober.services.paths);
        draft.set_tool_support(&self.model.provider.name, &self.model.name, way);
        draft.save()?;
        self.card.is_saved = true;
        Ok(())
    }

    async fn try_parallel_calls(&mut self) -> Result<()> {
        if self.model.quirks.parallel_calls {
            return Ok(());
        }
        let model = self.with_quirks(&json!({"parallel_calls": true})).await?;
        let task = "Run `date` and `pwd`, as two separate calls in one reply.";
        let attempt = self.attempt(model, "You work in a shell.", task, &[], 1).await?;
        if attempt.replies.iter().any(|reply| reply.calls().filter_map(command_of).count() == 2) {
            self.card.quirks.insert("parallel_calls".into(), true.into());
        }
        Ok(())
    }

    async fn with_quirks(&self, changes: &Value) -> Result<Arc<Model>> {
        let (mut model, mut quirks) = (self.prober.connect().await?, json!(self.model.quirks));
        changes.as_object().into_iter().flatten().for_each(|(name, value)| quirks[name] = value.clone());
        model.set_quirks(serde_json::from_value::<Quirks>(quirks)?);
        Ok(model.into())
    }

    /// Each file names the next, so that there is no way round taking one step for each. The names need
    /// quoting, which is where a model's JSON usually breaks.
    async fn follow_trail(&mut self, model: Arc<Model>, instructions: &str, steps: u32) -> Result<Attempt> {
        let (names, password): (Vec<_>, _) = ((0..steps).map(|_| format!("note {}.txt", code())).collect(), code());
        let hints = names[1..]
            .iter()
            .map(|next| format!("Now read '{next}'.\n"))
            .chain([format!("The password is {password}.\n")]);
        let files: Vec<_> = names.iter().cloned().zip(hints).collect();
        let task = format!(
            "Read the file '{}' and do as it says, one file a command, until you find the password. Then tell me the password.",
            names[0]
        );
        let mut attempt = self.attempt(model, instructions, &task, &files, 2 * steps + 2).await?;
        attempt.is_solved = attempt
            .replies
            .last()
            .is_some_and(|reply| reply.calls().next().is_none() && reply.text().contains(&password));
        Ok(attempt)
    }

    async fn attempt(
        &mut self,
        model: Arc<Model>,
        instructions: &str,
        task: &str,
        files: &[(String, String)],
        max_steps: u32,
    ) -> Result<Attempt> {
        let guest = self.guest(model, Prompt::new(instructions, [Message::User(task.into())], ""))?;
        let policy = Policy::bare(&self.prober.services.paths, self.prober.config.sandbox(None).bubblewrap);
        fs::create_dir_all(&policy.folders.data)?;
        files.iter().try_for_each(|(name, text)| fs::write(policy.folders.data.join(name), text))?;

        let computer = Computer::new(self.prober.services, policy);
        let visit = guest.start(Some(computer.clone()), max_steps)?;
        let ended = visit.ended.await.context("the task was cut short");
        computer.stop().await;
        computer.policy.folders.remove()?;
        let ended = ended?;
        self.card.usage += ended.usage;
        Ok(Attempt { replies: ended.replies, is_solved: false, error: ended.outcome.err() })
    }
}

/// The command and all the arguments of a call that `shell` can run.
fn command_of(call: &Call) -> Option<(String, Value)> {
    let arguments: Value = serde_json::from_str(&call.arguments).ok().filter(|_| call.name == "shell")?;
    let has_numbers =
        ["timeout_ms", "max_output_length"].iter().all(|key| arguments[key].is_null() || arguments[key].is_number());
    Some((arguments["command"].as_str().filter(|_| has_numbers)?.to_owned(), arguments))
}
