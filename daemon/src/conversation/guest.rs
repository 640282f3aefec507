//! Turns that the gateway and the probe run: the same loop, with nothing stored and nothing of the user's.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Body, Call, Outcome, Reply, Status, TurnSpec, Usage},
    method::Env,
    prompt::Tool,
};
use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::{sync::Mutex, task::JoinHandle};
use tokio_util::sync::DropGuard;

use super::{
    Conversation, Follower, Job, Origin, Registry, Services,
    turn::{Ending, Tally, Turn},
};
use crate::{
    approval::Approvals,
    config::Config,
    context::{Compactor, Context, Settings},
    provider::{Message, Model, Prompt, Tools},
    sandbox::Policy,
    store::Log,
    tools::{self, SHELL, Workbench},
};

/// No grant can be for it, since no conversation can have this name.
const NAME: &str = "(guest)";

/// A guest has no `process` tool, so a command cannot be left to run on.
const DEFAULT_TIMEOUT_MS: u64 = 600_000;
const SHELL_PARAMETERS: [&str; 3] = ["command", "timeout_ms", "max_output_length"];

#[derive(Clone)]
pub struct Guest {
    pub registry: Arc<Registry>,
    pub config: Arc<Config>,
    pub model: Arc<Model>,
    /// Its tools are the caller's own: a call to one ends the turn.
    pub prompt: Prompt,
    /// Compacts past this many tokens, rather than where the config says.
    pub threshold: Option<u64>,
}

/// A container that can outlast a turn. Nobody is ever asked to widen its policy.
pub struct Computer {
    pub policy: Policy,
    approvals: Arc<Approvals>,
    /// One turn has it at a time.
    workbench: Mutex<Workbench>,
}

/// A running turn, which is cancelled when this is dropped.
pub struct Visit {
    /// From the first entry after the prompt. The last is always `turn_finished`.
    pub follower: Follower,
    pub ended: JoinHandle<Ended>,
    pub cancel: DropGuard,
}

pub struct Ended {
    /// The error is a `Failure` where the provider caused it.
    pub outcome: Result<Outcome>,
    pub usage: Usage,
    /// Those of this turn.
    pub replies: Vec<Reply>,
    /// The whole context at the end.
    pub messages: Vec<Message>,
}

impl Guest {
    /// With a computer, the model also gets `shell`.
    pub fn start(self, computer: Option<Arc<Computer>>, max_steps: u32) -> Result<Visit> {
        let conversation =
            Conversation::new(Log::ephemeral(NAME.into()), &self.registry.services, &self.registry.searcher);
        let mut context = self.context(&conversation.log)?;
        if computer.is_some() {
            context.tools = Tools::new([shell_tool()].into_iter().chain(self.prompt.tools.to_vec()).collect());
        }
        let first_seq = conversation.log.last_seq() + 1;
        let follower = Follower::new(conversation.clone(), first_seq, false);
        let cancel = conversation.closing.clone();
        let job = Job {
            turn: 1,
            first_seq,
            spec: TurnSpec { max_steps, ..TurnSpec::default() },
            origin: Origin::Guest { has_shell: computer.is_some() },
            unstored: Default::default(),
            cancel: cancel.clone(),
        };
        let computer = computer.unwrap_or_else(|| {
            Computer::new(&self.registry.services, Policy::bare(&self.registry.services.paths, None))
        });
        let ended = self.registry.services.workers.clone().spawn(async move {
            let mut tally = Tally::default();
            let outcome = self.run(&conversation, &job, &mut context, &computer, &mut tally).await;
            let logged = match &outcome {
                Ok(outcome) => Outcome { usage: tally.usage, ..outcome.clone() },
                Err(error) => Outcome::new(super::parking::status_of(error), Some(format!("{error:#}"))),
            };
            let outcome = conversation.log.append(1, Body::TurnFinished(logged)).and(outcome);
            self.registry.services.released.notify_one();
            let entries = (first_seq..conversation.log.last_seq()).filter_map(|seq| conversation.log.entry(seq).ok());
            let replies =
                entries.filter_map(|entry| if let Body::Reply(reply) = entry.body { Some(reply) } else { None });
            Ended { outcome, usage: tally.usage, replies: replies.collect(), messages: messages_of(&context) }
        });
        Ok(Visit { follower, ended, cancel: cancel.drop_guard() })
    }

    /// What stands for the prompt's items after a compaction, and what that cost.
    pub async fn compact(&self) -> Result<(Vec<Message>, Usage)> {
        let (mut context, mut compactor) = (self.context(&Log::ephemeral(NAME.into()))?, self.compactor().await);
        if self.prompt.items.iter().any(|item| matches!(item.message, Message::Reply(_))) {
            compactor.compact_now(&mut context, None).await?;
        }
        self.registry.services.released.notify_one();
        Ok((messages_of(&context), compactor.usage))
    }

    async fn run(
        &self,
        conversation: &Conversation,
        job: &Job,
        context: &mut Context,
        computer: &Computer,
        tally: &mut Tally,
    ) -> Result<Outcome> {
        let Some(mut workbench) = job.cancel.run_until_cancelled(computer.workbench.lock()).await else {
            return Ok(Outcome::new(Status::Cancelled, None));
        };
        let (mut compactor, policy) = (self.compactor().await, computer.policy.clone());
        computer.approvals.begin_turn(1, None, std::time::Duration::ZERO, job.cancel.clone());
        let turn = Turn {
            conversation,
            job,
            context,
            compactor: &mut compactor,
            workbench: &mut workbench,
            model: &self.model,
            policy,
            coach: None,
            tally,
        };
        let ending = turn.run().await;
        computer.approvals.end_turn();
        tally.usage += compactor.usage;
        match job.cancel.is_cancelled() {
            true => workbench.stop().await,
            false => workbench.stop_if_idle().await,
        }
        match ending? {
            Ending::Finished(outcome) => Ok(outcome),
            _ if self.registry.services.stop.is_cancelled() => bail!("the daemon stopped"),
            _ => Ok(Outcome::new(Status::Cancelled, None)),
        }
    }

    fn context(&self, log: &Arc<Log>) -> Result<Context> {
        Context::of_prompt(log.clone(), &self.prompt)
    }

    async fn compactor(&self) -> Compactor {
        let Services { models, windows, .. } = &*self.registry.services;
        let mut compaction = self.config.compaction.clone();
        compaction.model = None;
        compaction.threshold = self.threshold.map(Into::into).or(compaction.threshold);
        let settings = Settings {
            config: self.config.clone(),
            compaction,
            models: models.clone(),
            windows: windows.clone(),
            env: Arc::new(Env::new()),
            is_busy: Default::default(),
        };
        Compactor::new(None, &self.model, settings).await
    }
}

impl Computer {
    /// The container starts at the first command.
    pub fn new(services: &Services, policy: Policy) -> Arc<Self> {
        let approvals = Arc::new(Approvals::new(Log::ephemeral(NAME.into()), services.grants.clone()));
        Arc::new(Self { workbench: Mutex::new(Workbench::new(approvals.clone())), approvals, policy })
    }

    /// Waits for the turn that has it, and ends all that still runs in it. Its folders stay.
    pub async fn stop(&self) {
        self.workbench.lock().await.stop().await;
    }
}

/// The call as it is run, unless it is the caller's to answer.
pub(super) fn own_call(call: &Call, has_shell: bool) -> Option<Call> {
    let mut call = Some(call).filter(|call| has_shell && call.name == SHELL)?.clone();
    if let Ok(Value::Object(mut arguments)) = serde_json::from_str(&call.arguments) {
        arguments.retain(|name, value| SHELL_PARAMETERS.contains(&name.as_str()) && !value.is_null() && *value != 0);
        arguments.entry("timeout_ms").or_insert(DEFAULT_TIMEOUT_MS.into());
        call.arguments = Value::Object(arguments).to_string();
    }
    Some(call)
}

fn shell_tool() -> Tool {
    let usual = tools::DEFINITIONS.iter().filter(|tool| tool.name == SHELL);
    let properties: Value = usual
        .flat_map(|tool| SHELL_PARAMETERS.map(|name| (name, tool.parameters["properties"][name].clone())))
        .collect();
    Tool {
        name: SHELL.into(),
        description: "Run a bash command in a new shell, in a container whose files last between commands.".into(),
        parameters: json!({"type": "object", "properties": properties, "required": ["command"]}),
    }
}

fn messages_of(context: &Context) -> Vec<Message> {
    context.prompt().items.iter().map(|item| item.message.clone()).collect()
}
