//! A copy of the open previews, so that a crash keeps most of what was being written.
//!
//! It is a file rather than a row, since it is rewritten often and worth no sync. Its age also tells
//! the next daemon when this one was last alive.

use std::{
    convert::Infallible,
    fs, io,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use agentd_protocol::{entry::Seq, method::Source, paths::Paths};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Conversation;

const INTERVAL: Duration = Duration::from_millis(500);

/// How often it is written while nothing changes.
const HEARTBEAT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub source: Source,
    pub after: Seq,
    pub text: String,
}

pub struct Checkpoint(PathBuf);

impl Checkpoint {
    pub fn folder(paths: &Paths) -> PathBuf {
        paths.state_dir.join("checkpoints")
    }

    pub fn of(conversation: &Conversation) -> Self {
        Self(Self::folder(&conversation.services.paths).join(conversation.log.id().to_string()))
    }

    pub async fn keep_current(&self, conversation: &Conversation) -> Infallible {
        if conversation.log.is_ephemeral() {
            return std::future::pending().await;
        }
        let mut open = conversation.previews.watch();
        loop {
            let _ = timeout(HEARTBEAT, open.changed()).await;
            sleep(INTERVAL).await;
            let previews = open.borrow_and_update().clone();
            let saved = previews.iter().map(|preview| Saved {
                source: preview.source.clone(),
                after: preview.after,
                text: preview.text(),
            });
            if let Err(error) = self.write(&saved.collect::<Vec<_>>()) {
                tracing::warn!("cannot write {}: {error}", self.0.display());
            }
        }
    }

    fn write(&self, previews: &[Saved]) -> io::Result<()> {
        let draft = self.0.with_extension("draft");
        fs::write(&draft, serde_json::to_vec(previews)?)?;
        fs::rename(draft, &self.0)
    }

    /// Nothing, if a power cut left the file incomplete.
    pub fn read(&self) -> Vec<Saved> {
        fs::read(&self.0).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    pub fn written_at(&self) -> Option<SystemTime> {
        self.0.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    pub fn remove(&self) {
        // A short turn never writes one.
        let _ = fs::remove_file(&self.0);
    }
}
