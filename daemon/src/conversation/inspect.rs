//! What the user can do with a conversation's context: look at it, compact it, and pin rules to it.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Body, Seq},
    method::{ContextMessage, ContextReport, Env, Pin},
    rpc::RpcError,
};
use anyhow::{Context as _, Result, bail};
use tokio::sync::oneshot;

use super::{CompactionOrder, Conversation};
use crate::context::{Context, Inspector};

/// It goes into a request that has to fit beside the conversation.
const MAX_FOCUS_BYTES: usize = 1000;

impl Conversation {
    pub async fn report(&self) -> Result<ContextReport> {
        let report = self.inspector().await?.report().await;
        self.services.released.notify_one();
        report
    }

    pub async fn messages(&self) -> Result<Vec<ContextMessage>> {
        Context::open(self.log.clone()).await?.messages()
    }

    /// Returns once the running turn, if any, has ended and the compaction is on disk.
    pub async fn compact(self: &Arc<Self>, focus: Option<String>, env: Env) -> Result<()> {
        if focus.as_ref().is_some_and(|focus| focus.len() > MAX_FOCUS_BYTES) {
            bail!(RpcError::invalid(format!(
                "the focus may have {MAX_FOCUS_BYTES} bytes: `agentctl pin` keeps longer text"
            )));
        }
        let (done, compacted) = oneshot::channel();
        {
            let mut queue = self.queue.lock();
            self.check_usable(&queue)?;
            queue.compactions.push_back(CompactionOrder { focus, env, done });
            self.wake_worker(&mut queue);
        }
        compacted.await.context("the daemon is stopping")?
    }

    pub async fn pins(&self, add: Option<String>, remove: Option<Seq>) -> Result<Vec<Pin>> {
        let mut inspector = self.inspector().await?;
        if let Some(pin) = remove {
            if !inspector.context.pins().iter().any(|known| known.seq == pin) {
                bail!(RpcError::invalid(format!(
                    "there is no pin {pin}: `agentctl pin {}` lists them",
                    self.log.name()
                )));
            }
            self.append(Body::Unpinned { pin }).await?;
            inspector.context.catch_up()?;
        }
        if let Some(text) = add.map(|text| text.trim().to_owned()) {
            if text.is_empty() {
                bail!(RpcError::invalid("the pin is empty"));
            }
            if !inspector.context.pins().iter().any(|known| known.text == text) {
                inspector.check_pin(&text).await?;
                self.append(Body::Pinned { text }).await?;
                inspector.context.catch_up()?;
            }
        }
        Ok(inspector.context.pins().to_vec())
    }

    async fn inspector(&self) -> Result<Inspector> {
        Inspector::new(self.log.clone(), &*self.services.config()?, &self.services.windows).await
    }
}
