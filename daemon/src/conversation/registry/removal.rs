//! Deleting conversations, and taking their space back.

use std::sync::Arc;

use agentd_protocol::{
    method::{Import, Prune, Pruned},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};

use super::{Conversation, Registry};
use crate::{clock::now, files};

/// Removals at a time, so that their waits for the disk overlap.
const PARALLEL_REMOVALS: usize = 16;

impl Registry {
    pub async fn remove(&self, name: &str) -> Result<()> {
        let conversation = {
            let mut state = self.state.lock();
            let conversation = self.find(&mut state, name)?;
            let whole = conversation.log.name();
            if whole != name {
                bail!(RpcError::invalid(format!("deleting takes a whole name: did you mean `agentctl rm {whole}`?")));
            }
            // Under the registry's lock, so that a fork is written either before this or never.
            conversation.queue.lock().is_removed = true;
            conversation
        };
        self.delete(conversation).await
    }

    pub async fn prune(&self, request: &Prune) -> Result<Pruned> {
        let _no_import = self.importing.write().await;
        let before = request.idle_secs.map_or(0, |secs| now().saturating_sub(secs.saturating_mul(1000)));
        let mut listed = self.list().await?;
        listed.retain(|info| info.updated < before && !["running", "damaged"].contains(&&*info.status));
        listed.sort_by_key(|info| info.updated);
        let idle = listed.into_iter().map(|info| info.name);
        if request.dry_run {
            return Ok(Pruned { removed: idle.collect(), freed_bytes: 0 });
        }

        let bytes = self.store.bytes_on_disk()?;
        let removals = stream::iter(idle).map(|name| self.remove_if_idle(name, before)).buffered(PARALLEL_REMOVALS);
        // All of them run to their end, whichever fails.
        let removals: Vec<_> = removals.collect().await;
        let removed = removals.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        files::remove_tree(&self.services.paths.state_dir.join(Import::SPOOL_FOLDER))?;
        self.store.rewrite().await?;
        self.searcher.shrink().await?;
        self.services.released.notify_one();
        Ok(Pruned { removed, freed_bytes: bytes.saturating_sub(self.store.bytes_on_disk()?) })
    }

    /// It may have been sent a turn since it was listed.
    async fn remove_if_idle(&self, name: String, before: u64) -> Result<Option<String>> {
        let conversation = {
            let mut state = self.state.lock();
            let found = self.open_name(&mut state, &name)?;
            let Some(conversation) = found.filter(|found| found.log.header().updated < before) else { return Ok(None) };
            conversation.queue.lock().is_removed = true;
            conversation
        };
        self.delete(conversation).await.map(|()| Some(name))
    }

    async fn delete(&self, conversation: Arc<Conversation>) -> Result<()> {
        conversation.closing.cancel();
        conversation.has_worker.subscribe().wait_for(|has_worker| !has_worker).await?;
        self.services.grants.forget(conversation.log.name())?;
        self.store.remove(conversation.log.id()).await?;
        self.state.lock().open.retain(|_, open| open.as_ptr() != Arc::as_ptr(&conversation));
        conversation.gone.cancel();
        let folders = conversation.folders();
        let removed = tokio::task::spawn_blocking(move || folders.remove()).await?;
        self.searcher
            .purge(&conversation.log)
            .await
            .and(removed.map_err(Into::into))
            .context("the conversation is removed, but not all of its files")
    }
}
