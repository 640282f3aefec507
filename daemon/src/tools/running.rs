//! A command from its start to its last result, which may take several calls.

use std::{collections::BTreeMap, future::pending, mem, time::Duration};

use agentd_protocol::entry::ToolResult;
use anyhow::Result;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Finished, Toolbox, capture::Capture};
use crate::{
    sandbox::{Exit, Process},
    text,
};

/// Each may hold 16 MiB of output that has not been read.
const MAX_BACKGROUND: usize = 16;

/// A command that is waiting for the user's answer is given this much longer, again and again.
const APPROVAL_PATIENCE: Duration = Duration::from_secs(1);

pub struct Running {
    pub process: Process,
    /// The number that the model knows it by, once it has gone to the background.
    id: Option<u64>,
    /// Since the last result.
    capture: Capture,
    timeout: Option<(Instant, u64)>,
    /// Why it is being stopped.
    stopped: Option<String>,
    exit: Option<Result<Exit>>,
}

/// The commands that no call is waiting for. A task keeps reading the output of each.
#[derive(Default)]
pub struct Background(Mutex<Jobs>);

#[derive(Default)]
struct Jobs {
    last_id: u64,
    /// Each with the token that makes its task hand it back.
    tasks: BTreeMap<u64, (CancellationToken, AbortOnDropHandle<Running>)>,
}

impl Running {
    pub fn new(process: Process, timeout_ms: Option<u64>) -> Self {
        let timeout = timeout_ms.and_then(|ms| Some((Instant::now().checked_add(Duration::from_millis(ms))?, ms)));
        Self { process, id: None, capture: Capture::new(), timeout, stopped: None, exit: None }
    }

    /// What it printed while no call was watching.
    pub fn unread(&self) -> &str {
        self.capture.head()
    }

    pub async fn stop(&mut self, reason: &str) {
        if self.exit.is_none() {
            self.stopped.get_or_insert_with(|| reason.to_owned());
            self.process.stop().await;
        }
    }

    /// Reads output until the command ends. It may be cancelled and called again.
    async fn run(&mut self, mut on_output: impl FnMut(&str)) {
        while self.exit.is_none() {
            let timeout = self.timeout.filter(|_| self.stopped.is_none());
            tokio::select! {
                exit = self.process.wait(|bytes| on_output(self.capture.push(bytes))) => self.exit = Some(exit),
                Some(ms) = async { sleep_until(timeout?.0).await; Some(timeout?.1) } => {
                    self.stop(&format!("timed out after {ms} ms, and was stopped")).await;
                }
            }
        }
    }

    /// Waits for the end, or for at most `patience`, and then leaves the command in the background.
    pub async fn report(
        mut self,
        toolbox: &Toolbox<'_>,
        patience: Option<Duration>,
        max_chars: usize,
        mut on_output: impl FnMut(&str),
    ) -> Finished {
        let approvals = &toolbox.workbench.approvals;
        let tick = approvals.tick();
        let has_waited = async {
            let Some(patience) = patience else { return pending().await };
            sleep(patience).await;
            while !patience.is_zero() && approvals.is_waiting() {
                sleep(APPROVAL_PATIENCE).await;
            }
        };
        tokio::select! {
            biased;
            () = toolbox.cancel.cancelled() => self.stop("cancelled, and stopped before it finished").await,
            () = self.run(&mut on_output) => {}
            () = has_waited => {}
        }
        if self.exit.is_none() && self.id.is_none() && toolbox.workbench.background.is_full() {
            self.stop(&format!("stopped, since {MAX_BACKGROUND} commands are in the background already")).await;
        }
        if self.stopped.is_some() {
            self.run(&mut on_output).await;
        }

        let captured = mem::replace(&mut self.capture, Capture::new()).finish(max_chars);
        let (exit_code, notes) = match self.exit.take() {
            Some(exit) => describe(exit, self.stopped),
            None => {
                let id = toolbox.workbench.background.keep(self);
                (
                    None,
                    vec![format!(
                        "still running as process {id}: the process tool waits for it, writes to it or stops it"
                    )],
                )
            }
        };
        let result = ToolResult {
            output: captured.shown,
            omitted_bytes: captured.omitted_bytes,
            exit_code,
            ..ToolResult::default()
        };
        let denials = approvals.denied_since(tick).into_iter().take(5).map(|denial| denial.to_string());
        notes
            .into_iter()
            .chain(denials)
            .fold(Finished { result, whole_output: captured.whole.map(Into::into) }, Finished::with_note)
    }
}

fn describe(exit: Result<Exit>, stopped: Option<String>) -> (Option<i32>, Vec<String>) {
    match exit {
        Err(error) => (None, vec![format!("{error:#}")]),
        Ok(_) if stopped.is_some() => (None, Vec::from_iter(stopped)),
        Ok(Exit { code, left_running, limit }) => {
            let limit = limit.map(|limit| format!("processes were killed at the container's limit of {limit}"));
            let left = (!left_running.is_empty()).then(|| text::one_line(&left_running.join(", "), 200));
            let left =
                left.map(|names| format!("still running in the background, with further output discarded: {names}"));
            (Some(code), limit.into_iter().chain(left).collect())
        }
    }
}

impl Background {
    fn keep(&self, mut running: Running) -> u64 {
        let mut jobs = self.0.lock();
        let id = *running.id.get_or_insert_with(|| {
            jobs.last_id += 1;
            jobs.last_id
        });
        let wanted = CancellationToken::new();
        let task = tokio::spawn({
            let wanted = wanted.clone();
            async move {
                wanted.run_until_cancelled(running.run(|_| {})).await;
                running
            }
        });
        jobs.tasks.insert(id, (wanted, AbortOnDropHandle::new(task)));
        id
    }

    pub(super) async fn take(&self, id: u64) -> Result<Running, String> {
        let taken = self.0.lock().tasks.remove(&id);
        let (wanted, task) = taken.ok_or_else(|| {
            format!("there is no process {id}; those in the background are {:?}", self.0.lock().tasks.keys())
        })?;
        wanted.cancel();
        task.await.map_err(|error| error.to_string())
    }

    /// Makes room by forgetting a command that has ended unread.
    fn is_full(&self) -> bool {
        let tasks = &mut self.0.lock().tasks;
        let ended = tasks.iter().find(|(_, (_, task))| task.is_finished()).map(|(id, _)| *id);
        tasks.len() >= MAX_BACKGROUND && ended.and_then(|id| tasks.remove(&id)).is_none()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().tasks.is_empty()
    }

    pub fn clear(&self) {
        self.0.lock().tasks.clear();
    }
}
