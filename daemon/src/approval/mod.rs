//! Asking the user: one mechanism for hosts, git writes, and commands and tools outside the sandbox.
//!
//! Questions and answers are entries, so every client sees them and any may answer.

mod grants;

use std::{
    mem,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use agentd_protocol::{
    approval::{Answer, Denial, Scope, Subject},
    entry::{Body, Seq, TurnNumber},
    rpc::RpcError,
};
use anyhow::Result;
use parking_lot::Mutex;
use tokio::{
    sync::{SetOnce, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub use self::grants::Grants;
use crate::store::Log;

/// Of each, in one turn. They bound what a command in a loop can add to the log.
const MAX_DENIALS: usize = 100;
const MAX_CONNECTIONS_LOGGED: usize = 10_000;

/// One conversation's.
pub struct Approvals {
    log: Arc<Log>,
    grants: Arc<Grants>,
    /// How many of the followers are people.
    pub people: watch::Sender<usize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The running turn, or else the last one.
    turn: TurnNumber,
    workspace: Option<PathBuf>,
    /// Present while the turn runs. Between turns, nobody is asked.
    asking: Option<Asking>,
    pending: Vec<Question>,
    allowed: Vec<Subject>,
    /// Each with the tick at which it last happened.
    denied: Vec<(Denial, u64)>,
    ticks: u64,
    connections: usize,
}

#[derive(Clone)]
struct Asking {
    /// How long a question waits with nobody attached.
    wait: Duration,
    cancel: CancellationToken,
}

#[derive(Clone)]
struct Question {
    request: Seq,
    subject: Subject,
    is_allowed: Arc<SetOnce<bool>>,
}

impl Approvals {
    pub fn new(log: Arc<Log>, grants: Arc<Grants>) -> Self {
        Self { log, grants, people: watch::Sender::new(0), state: Mutex::default() }
    }

    pub fn begin_turn(&self, turn: TurnNumber, workspace: Option<PathBuf>, wait: Duration, cancel: CancellationToken) {
        *self.state.lock() = State { turn, workspace, asking: Some(Asking { wait, cancel }), ..State::default() };
    }

    /// Refuses what is still open, and returns all that was refused.
    pub fn end_turn(&self) -> Vec<Denial> {
        let mut state = self.state.lock();
        if state.asking.take().is_none() {
            return Vec::new();
        }
        state.allowed.clear();
        for question in mem::take(&mut state.pending) {
            self.settle(&mut state, question, Answer::No);
        }
        state.denied.iter().map(|(denial, _)| denial.clone()).collect()
    }

    pub fn is_in_turn(&self) -> bool {
        self.state.lock().asking.is_some()
    }

    pub fn is_waiting(&self) -> bool {
        !self.state.lock().pending.is_empty()
    }

    /// What needs no asking now.
    pub fn granted(&self) -> Vec<Subject> {
        self.granted_in(&self.state.lock())
    }

    /// What earlier turns have left granted.
    pub fn granted_in_workspace(&self, workspace: Option<&Path>) -> Vec<Subject> {
        self.grants.subjects(self.log.name(), workspace)
    }

    fn granted_in(&self, state: &State) -> Vec<Subject> {
        [self.granted_in_workspace(state.workspace.as_deref()), state.allowed.clone()].concat()
    }

    /// Waits for an answer if there is anybody to give one. A refusal holds for the rest of the turn.
    pub async fn ask(&self, subject: Subject) -> Result<(), Denial> {
        let (question, asking) = {
            let mut state = self.state.lock();
            if self.granted_in(&state).contains(&subject) {
                return Ok(());
            }
            let is_settled = state.denied.len() + state.pending.len() >= MAX_DENIALS
                || state.denied.iter().any(|(denial, _)| denial.subject == subject);
            let asking = state
                .asking
                .clone()
                .filter(|asking| !is_settled && (*self.people.borrow() > 0 || !asking.wait.is_zero()));
            match asking.and_then(|asking| Some((self.question(&mut state, &subject)?, asking))) {
                Some(asked) => asked,
                None => return Err(self.deny(&mut state, denial(subject))),
            }
        };
        tokio::select! {
            biased;
            _ = question.is_allowed.wait() => {}
            // Unless an answer has come in the same moment.
            _ = asking.cancel.run_until_cancelled(self.left_alone_for(asking.wait)) => drop(self.answer(question.request, Answer::No)),
        }
        if *question.is_allowed.wait().await { Ok(()) } else { Err(denial(subject)) }
    }

    /// Connections to one host that start together share one question.
    fn question(&self, state: &mut State, subject: &Subject) -> Option<Question> {
        let is_shared = matches!(subject, Subject::Host { .. } | Subject::Git);
        if let Some(open) = state.pending.iter().find(|open| is_shared && open.subject == *subject) {
            return Some(open.clone());
        }
        let request = self.append(state, Body::ApprovalRequested { subject: subject.clone() })?;
        state.pending.push(Question { request, subject: subject.clone(), is_allowed: Arc::default() });
        state.pending.last().cloned()
    }

    async fn left_alone_for(&self, wait: Duration) {
        let mut people = self.people.subscribe();
        while people.wait_for(|people| *people == 0).await.is_ok()
            && timeout(wait, people.wait_for(|people| *people > 0)).await.is_ok()
        {}
    }

    pub fn answer(&self, request: Seq, answer: Answer) -> Result<()> {
        let mut state = self.state.lock();
        let position = state.pending.iter().position(|open| open.request == request);
        let position =
            position.ok_or_else(|| RpcError::invalid(format!("request {request} has been answered already")))?;
        let scope = match (answer, state.workspace.clone()) {
            (Answer::No | Answer::Once, _) => None,
            (Answer::Always, Some(workspace)) => Some(Scope::Workspace(workspace)),
            (Answer::Always | Answer::Conversation, _) => Some(Scope::Conversation(self.log.name().to_owned())),
        };
        scope.map(|scope| self.grants.add(state.pending[position].subject.clone(), scope)).transpose()?;
        let question = state.pending.remove(position);
        self.settle(&mut state, question, answer);
        Ok(())
    }

    fn settle(&self, state: &mut State, Question { request, subject, is_allowed }: Question, answer: Answer) {
        self.append(state, Body::ApprovalAnswered { request, answer });
        match (answer, subject) {
            (Answer::No, subject) => drop(self.deny(state, denial(subject))),
            (Answer::Once, subject @ (Subject::Host { .. } | Subject::Git)) => state.allowed.push(subject),
            _ => {}
        }
        let _ = is_allowed.set(answer != Answer::No);
    }

    /// Refuses without asking, where no answer could allow it.
    pub fn refuse(&self, subject: Subject, allow_with: &str) -> Denial {
        self.deny(&mut self.state.lock(), Denial { subject, allow_with: allow_with.to_owned() })
    }

    fn deny(&self, state: &mut State, denial: Denial) -> Denial {
        state.ticks += 1;
        if let Some((_, tick)) = state.denied.iter_mut().find(|(known, _)| known.subject == denial.subject) {
            *tick = state.ticks;
        } else if state.denied.len() < MAX_DENIALS {
            state.denied.push((denial.clone(), state.ticks));
            self.append(state, Body::Denied(denial.clone()));
        }
        denial
    }

    /// A moment from which [`Self::denied_since`] counts.
    pub fn tick(&self) -> u64 {
        self.state.lock().ticks
    }

    pub fn denied_since(&self, tick: u64) -> Vec<Denial> {
        self.state.lock().denied.iter().filter(|(_, last)| *last > tick).map(|(denial, _)| denial.clone()).collect()
    }

    pub fn log_connection(&self, host: String, allowed: bool) {
        let mut state = self.state.lock();
        state.connections += 1;
        if state.connections <= MAX_CONNECTIONS_LOGGED {
            self.append(&state, Body::Network { host, allowed });
        }
    }

    fn append(&self, state: &State, body: Body) -> Option<Seq> {
        self.log.append(state.turn, body).inspect_err(|error| tracing::error!("cannot log an approval: {error:#}")).ok()
    }
}

fn denial(subject: Subject) -> Denial {
    let allow_with = match &subject {
        Subject::Host { host } => format!("--allow-host {host}"),
        Subject::Git => "--git write".into(),
        Subject::OutsideSandbox { .. } => "--sandbox off".into(),
        Subject::Tool { server, .. } => format!("trust = true under [mcp.{server}]"),
    };
    Denial { subject, allow_with }
}
