//! Live conversations: each has a queue of turns, one task that works through it, and any number of
//! followers.

mod asking;
mod changes;
mod checkpoint;
mod coach;
mod equipment;
mod follow;
pub mod guest;
mod inspect;
mod parking;
mod policy;
mod preview;
mod recovery;
mod registry;
mod spec;
mod terms;
mod turn;
mod worker;

use std::{collections::VecDeque, sync::Arc};

use agentd_protocol::{
    entry::{Body, Outcome, Seq, Status, TurnNumber, TurnSpec},
    equipment::Wanted,
    method::{Env, Receipt},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, oneshot, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::preview::Previews;
pub use self::{
    follow::{Follower, Update},
    registry::Registry,
};
use crate::{
    approval::{Approvals, Grants},
    config::{self, Config},
    context::Windows,
    equipment::Stock,
    provider::Models,
    sandbox::Folders,
    store::{KeyHash, Log, Searcher},
};

/// The header lists them all, and has to stay a small row.
const MAX_QUEUED_TURNS: usize = 256;

/// What all conversations share.
pub struct Services {
    pub paths: Paths,
    config: config::Cache,
    pub models: Arc<Models>,
    pub stock: Stock,
    pub windows: Arc<Windows>,
    grants: Arc<Grants>,
    /// Ends every turn as interrupted.
    pub stop: CancellationToken,
    /// Sets every turn aside at its next step, for the next daemon.
    pub suspend: CancellationToken,
    pub workers: TaskTracker,
    /// Notified when a conversation has let go of its memory.
    pub released: Notify,
}

impl Services {
    pub fn new(paths: &Paths, models: Arc<Models>) -> Self {
        Self {
            paths: paths.clone(),
            config: config::Cache::default(),
            models,
            stock: Stock::new(paths),
            windows: Arc::new(Windows::new(paths)),
            grants: Arc::new(Grants::new(paths)),
            stop: CancellationToken::new(),
            suspend: CancellationToken::new(),
            workers: TaskTracker::new(),
            released: Notify::new(),
        }
    }

    pub fn config(&self) -> Result<Arc<Config>, RpcError> {
        self.config.load(&self.paths)
    }
}

pub struct Conversation {
    pub log: Arc<Log>,
    services: Arc<Services>,
    searcher: Arc<Searcher>,
    pub approvals: Arc<Approvals>,
    previews: Previews,
    queue: Mutex<Queue>,
    wake: Notify,
    has_worker: watch::Sender<bool>,
    is_summarising: watch::Sender<bool>,
    /// Cancelled when the daemon stops or the conversation is being removed.
    closing: CancellationToken,
    /// Cancelled once it has been removed.
    gone: CancellationToken,
}

#[derive(Default)]
struct Queue {
    running: Option<Arc<Job>>,
    waiting: VecDeque<Arc<Job>>,
    /// Taken up between turns.
    compactions: VecDeque<CompactionOrder>,
    /// An undo is at work in the workspace, so no turn may start.
    is_undoing: bool,
    /// The running turn will take another step if it is steered.
    takes_steers: bool,
    /// Why the running turn is parked.
    parked: Option<String>,
    is_removed: bool,
}

struct CompactionOrder {
    focus: Option<String>,
    env: Env,
    done: oneshot::Sender<Result<()>>,
}

/// A turn that has not finished.
struct Job {
    turn: TurnNumber,
    first_seq: Seq,
    spec: TurnSpec,
    origin: Origin,
    /// After a restart, a resend brings it again.
    unstored: SetOnce<Unstored>,
    cancel: CancellationToken,
}

/// What a submit holds that may be secret, and so stays in memory.
#[derive(Clone, Default)]
struct Unstored {
    env: Env,
    wanted: Wanted,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Submit,
    /// An earlier daemon left it unfinished, and it goes on.
    Recovery,
    /// An earlier daemon left it unfinished, and it only gets its ending.
    Abandoned,
    Guest {
        has_shell: bool,
    },
}

impl Conversation {
    fn new(log: Arc<Log>, services: &Arc<Services>, searcher: &Arc<Searcher>) -> Arc<Self> {
        Arc::new(Self {
            approvals: Arc::new(Approvals::new(log.clone(), services.grants.clone())),
            searcher: searcher.clone(),
            log,
            services: services.clone(),
            previews: Previews::default(),
            queue: Mutex::default(),
            wake: Notify::new(),
            has_worker: watch::Sender::new(false),
            is_summarising: watch::Sender::new(false),
            closing: services.stop.child_token(),
            gone: CancellationToken::new(),
        })
    }

    /// Logs a turn as started or, behind another, as queued.
    fn submit(
        self: &Arc<Self>,
        spec: TurnSpec,
        notice: Option<String>,
        unstored: Unstored,
        (key, request): (KeyHash, KeyHash),
    ) -> Result<Receipt> {
        let mut queue = self.queue.lock();
        let name = self.log.name();
        self.check_usable(&queue)?;
        if queue.waiting.len() >= MAX_QUEUED_TURNS {
            bail!("`{name}` already has {MAX_QUEUED_TURNS} turns queued: wait for some, or use another conversation");
        }
        let header = self.log.header();
        let turn = header.turns + 1;
        let body =
            if header.open_turns.is_empty() { Body::TurnStarted(spec.clone()) } else { Body::TurnQueued(spec.clone()) };
        let seq = self.log.append_submit(turn, body, key, request)?;
        notice.map(|text| self.log.append(turn, Body::Notice { text })).transpose()?;
        let unstored = SetOnce::new_with(Some(unstored));
        self.enqueue(
            &mut queue,
            Job { turn, first_seq: seq, spec, origin: Origin::Submit, unstored, cancel: self.closing.child_token() },
        );
        Ok(self.receipt(turn, seq))
    }

    fn enqueue(self: &Arc<Self>, queue: &mut Queue, job: Job) {
        queue.waiting.push_back(Arc::new(job));
        self.wake_worker(queue);
    }

    /// Under the queue's lock, which a worker holds when it decides to leave.
    fn wake_worker(self: &Arc<Self>, _: &mut Queue) {
        if self.has_worker.send_replace(true) {
            self.wake.notify_one();
        } else {
            self.services.workers.spawn(worker::run(self.clone()));
        }
    }

    fn check_usable(&self, queue: &Queue) -> Result<()> {
        match (queue.is_removed, queue.is_undoing) {
            (true, _) => bail!("`{}` is being removed: try again in a moment", self.log.name()),
            (_, true) => bail!("a turn of `{}` is being undone: try again in a moment", self.log.name()),
            _ => Ok(()),
        }
    }

    /// Logs something that the user did outside any turn, and returns once it is on disk.
    async fn append(&self, body: Body) -> Result<()> {
        let seq = {
            let queue = self.queue.lock();
            self.check_usable(&queue)?;
            self.log.append(self.log.header().last_started.map_or(0, |(turn, _)| turn), body)?
        };
        self.log.sync(seq).await
    }

    fn resupply(&self, turn: TurnNumber, unstored: Unstored) {
        let queue = self.queue.lock();
        if let Some(job) = queue.running.iter().chain(&queue.waiting).find(|job| job.turn == turn) {
            let _ = job.unstored.set(unstored);
        }
    }

    /// Returns once the text is on disk.
    pub async fn steer(&self, text: String) -> Result<Receipt> {
        if text.trim().is_empty() {
            bail!(RpcError::invalid("the message is empty"));
        }
        let receipt = {
            let (queue, name) = (self.queue.lock(), self.log.name());
            let job = queue.running.as_ref().filter(|_| queue.takes_steers);
            let job = job.or(queue.waiting.front().filter(|_| queue.running.is_none())).ok_or_else(|| {
                RpcError::invalid(format!("`{name}` has no running turn: `agentctl send -c {name}` starts one"))
            })?;
            self.receipt(job.turn, self.log.append(job.turn, Body::SteerQueued { text })?)
        };
        self.log.sync(receipt.seq).await.map(|()| receipt)
    }

    /// What the running turn cannot go on without.
    fn waits_for(&self) -> Option<String> {
        self.queue.lock().parked.clone().or_else(|| self.approvals.is_waiting().then(|| "an approval".into()))
    }

    /// Cancels one turn or all, and returns them once their endings are on disk.
    pub async fn cancel(&self, only: Option<TurnNumber>) -> Result<Vec<TurnNumber>> {
        let mut saved = self.log.watch_saved();
        let mut turns = Vec::new();
        {
            let mut queue = self.queue.lock();
            let is_meant = |job: &Job| only.is_none_or(|turn| turn == job.turn);
            for job in queue.running.iter().chain(&queue.waiting).filter(|job| is_meant(job)) {
                job.cancel.cancel();
                turns.push(job.turn);
            }
            // One that never started need not wait for those ahead of it.
            let started = self.log.header().last_started.map(|(turn, _)| turn);
            let is_withdrawn = |job: &Arc<Job>| is_meant(job) && Some(job.turn) != started;
            for job in queue.waiting.iter().filter(|job| is_withdrawn(job)) {
                self.log.append(job.turn, Body::TurnFinished(Outcome::new(Status::Cancelled, None)))?;
            }
            queue.waiting.retain(|job| !is_withdrawn(job));
        }
        while turns.iter().any(|turn| self.log.header().is_open(*turn)) {
            saved.changed().await?;
        }
        self.log.sync(self.log.last_seq()).await?;
        Ok(turns)
    }

    /// The newest turn that has not ended, or else the last one to run, and where to start watching.
    pub fn current_turn(&self) -> Result<Receipt> {
        let header = self.log.header();
        let (turn, seq) = header.last_started.ok_or_else(|| RpcError::invalid("the conversation has no turn yet"))?;
        Ok(self.receipt(header.open_turns.last().map_or(turn, |(newest, _)| *newest), seq))
    }

    fn receipt(&self, turn: TurnNumber, seq: Seq) -> Receipt {
        Receipt { conversation: self.log.name().to_owned(), turn, seq }
    }

    fn folders(&self) -> Folders {
        Folders::new(&self.services.paths, &self.log.id().to_string(), self.log.is_ephemeral())
    }
}
