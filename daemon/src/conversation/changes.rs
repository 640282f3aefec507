//! Showing and taking back what a conversation's turns changed in its workspace.

use agentd_protocol::{
    entry::{Body, TurnNumber},
    method::{Changes, Versions},
    rpc::RpcError,
};
use anyhow::{Result, bail};
use tokio::task::spawn_blocking;

use super::Conversation;
use crate::snapshot::Recorded;

/// An entry names no more files than this.
pub const MAX_PATHS: usize = 100;

impl Conversation {
    pub async fn diff(&self, turn: Option<TurnNumber>) -> Result<Changes> {
        let folders = self.folders();
        let diff = move || anyhow::Ok(Recorded::load(&folders, turn)?.map(|recorded| (recorded.turn, recorded.diff())));
        let (turn, files) = spawn_blocking(diff).await??.unzip();
        Ok(Changes { conversation: self.log.name().to_owned(), turn, files: files.unwrap_or_default() })
    }

    pub async fn versions(&self, turn: TurnNumber, path: String) -> Result<Versions> {
        let folders = self.folders();
        spawn_blocking(move || {
            let versions = Recorded::load(&folders, Some(turn))?.and_then(|recorded| recorded.versions(&path));
            Ok(versions.ok_or_else(|| RpcError::invalid(format!("turn {turn} has no change to {path} on record")))?)
        })
        .await?
    }

    pub async fn undo(&self, turn: Option<TurnNumber>, is_partial: bool) -> Result<Changes> {
        let name = self.log.name();
        {
            let mut queue = self.queue.lock();
            self.check_usable(&queue)?;
            if !self.log.header().open_turns.is_empty() {
                bail!(RpcError::invalid(format!("`{name}` is running: wait for it, or run `agentctl cancel {name}`")));
            }
            queue.is_undoing = true;
        }
        let folders = self.folders();
        let undo = move || {
            Recorded::load(&folders, turn)?
                .map(|recorded| Ok((recorded.turn, recorded.undo(&folders, is_partial)?)))
                .transpose()
        };
        let undone: Result<Result<_>, _> = spawn_blocking(undo).await;
        self.queue.lock().is_undoing = false;

        let Some((turn, files)) = undone?? else {
            bail!(
                "`{name}` has no such changes on record, so there is nothing to undo: `agentctl list` shows the other conversations"
            )
        };
        let restored = files.iter().filter(|file| file.status == "restored").take(MAX_PATHS);
        self.append(Body::Undone { undone_turn: turn, paths: restored.map(|file| file.path.clone()).collect() })
            .await?;
        Ok(Changes { conversation: name.to_owned(), turn: Some(turn), files })
    }
}
