//! What a turn changed in its workspace, by whatever means, and taking it back.
//!
//! The workspace is looked at before a turn's first command and after its last. Each workspace has a
//! cache of its files' contents, so that a repeat costs one `stat` for each file. The difference is
//! saved with the conversation, whole, so the cache can be deleted at any time.

mod cache;
mod changes;
mod undo;
mod walk;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use agentd_protocol::entry::TurnNumber;
use anyhow::{Result, anyhow};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::SetOnce, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use self::cache::Snapshot;
pub use self::{
    changes::Recorded,
    walk::{MAX_RULES_BYTES, parse_rules},
};
use crate::{files, sandbox::Policy};

/// Follows one turn.
pub struct Tracker {
    workspace: PathBuf,
    policy: Policy,
    turn: TurnNumber,
    before: SetOnce<Result<Snapshot, String>>,
    /// Set once a command may have run.
    is_armed: OnceLock<()>,
    abandoned: CancellationToken,
}

impl Tracker {
    /// Takes the first snapshot in the background, while the model thinks. A recovered turn gets the
    /// one that it had.
    pub fn start(policy: &Policy, workspace: &Path, turn: TurnNumber) -> Arc<Self> {
        let tracker = Arc::new(Self {
            workspace: workspace.to_owned(),
            policy: policy.clone(),
            turn,
            before: SetOnce::new(),
            is_armed: OnceLock::new(),
            abandoned: CancellationToken::new(),
        });
        let taking = tracker.clone();
        spawn_blocking(move || {
            let saved = Snapshot::load(&taking.saved_before()).inspect(|_| _ = taking.is_armed.set(()));
            let before = saved.or_else(|_| taking.snapshot(None));
            let _ = taking.before.set(before.map_err(|error| format!("{error:#}")));
        });
        tracker
    }

    /// Waits for the first snapshot. The first call returns what the user should know about it.
    pub async fn arm(self: &Arc<Self>) -> Option<String> {
        let before = self.before.wait().await;
        self.is_armed.set(()).ok()?;
        let tracker = self.clone();
        // Only a crash needs it, so a failure stops nothing.
        let _ = spawn_blocking(move || tracker.armed()?.save(&tracker.saved_before()).ok()).await;
        match before {
            Ok(snapshot) => snapshot.is_over_budget.then(|| {
                "the workspace is too large to copy whole, so `agentctl undo` may not restore every file".into()
            }),
            Err(problem) => Some(format!("`agentctl diff` and `undo` will not work for this turn: {problem}")),
        }
    }

    pub async fn changed_so_far(self: Arc<Self>) -> Vec<String> {
        let changed =
            move || Some(changes::file_names(&changes::between(self.armed()?, &self.snapshot(self.armed()).ok()?)));
        spawn_blocking(changed).await.ok().flatten().unwrap_or_default()
    }

    /// Saves the turn's changes, and returns the files' names.
    pub async fn finish(self: Arc<Self>) -> Result<Vec<String>> {
        // A recovered turn may still be loading what it had.
        if self.is_armed.get().is_none() && !self.saved_before().exists() {
            self.abandoned.cancel();
            return Ok(Vec::new());
        }
        self.before.wait().await;
        spawn_blocking(move || {
            let Some(before) = self.armed() else { return Ok(Vec::new()) };
            let after = self.snapshot(Some(before))?;
            let changed = changes::between(before, &after);
            if !changed.is_empty() {
                Recorded::new(&self.workspace, self.turn, &changed, before, &after).save(&self.policy.folders)?;
            }
            files::remove_tree(&self.saved_before())?;
            Ok(changes::file_names(&changed))
        })
        .await?
    }

    fn armed(&self) -> Option<&Snapshot> {
        self.before.get()?.as_ref().ok().filter(|_| self.is_armed.get().is_some())
    }

    fn snapshot(&self, baseline: Option<&Snapshot>) -> Result<Snapshot> {
        Snapshot::take(&self.workspace, &self.policy.paths, baseline, &self.abandoned)
    }

    fn saved_before(&self) -> PathBuf {
        self.policy.folders.changes.join(format!("{}.before", self.turn))
    }
}

/// Bumped when a type that is written with [`encode`] changes. Older files then read as absent.
const FORMAT: u8 = 1;

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(bincode::serde::encode_to_vec((FORMAT, value), bincode::config::standard())?)
}

fn decode<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path)?;
    let body = bytes.strip_prefix(&[FORMAT]).ok_or_else(|| anyhow!("{} has another format", path.display()))?;
    // Without a limit, a damaged length would abort the process.
    Ok(bincode::serde::decode_from_slice(body, bincode::config::standard().with_limit::<{ 1 << 30 }>())?.0)
}
