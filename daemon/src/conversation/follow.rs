//! One client's view of a conversation: its entries in order, with the deltas between them.

use std::{sync::Arc, time::Duration};

use agentd_protocol::{entry::Seq, method::Delta};
use anyhow::{Result, bail};
use bytes::Bytes;
use tokio::{sync::watch, time::sleep};

use super::{Conversation, preview::Preview};

/// Deltas that come faster than this are merged.
const DELTA_INTERVAL: Duration = Duration::from_millis(8);

pub enum Update {
    /// An entry's JSON, as it is stored.
    Entry(Bytes),
    Delta(Delta),
}

pub struct Follower {
    conversation: Arc<Conversation>,
    /// The one that the client knows.
    name: String,
    is_person: bool,
    /// The last entry that was returned.
    seq: Seq,
    saved: watch::Receiver<Seq>,
    open: watch::Receiver<Vec<Arc<Preview>>>,
    /// With the position in each. They are held until read to the end, even once closed.
    previews: Vec<(Arc<Preview>, u64)>,
    sent_delta: bool,
}

impl Follower {
    pub fn new(conversation: Arc<Conversation>, from: Seq, is_person: bool) -> Self {
        conversation.approvals.people.send_modify(|people| *people += usize::from(is_person));
        Self {
            seq: from.saturating_sub(1),
            saved: conversation.log.watch_saved(),
            open: conversation.previews.watch(),
            previews: Vec::new(),
            sent_delta: false,
            name: conversation.log.name().to_owned(),
            is_person,
            conversation,
        }
    }

    /// Whatever is ready, up to and including one entry.
    pub fn ready(&mut self) -> Result<Vec<Update>> {
        // In this order: a preview closes before its entry is saved, so none is read short.
        let saved = *self.saved.borrow_and_update();
        let open = self.open.borrow_and_update().clone();
        let is_in = |preview: &Arc<Preview>, other: &Arc<Preview>| Arc::ptr_eq(preview, other);
        for preview in &open {
            if !self.previews.iter().any(|(held, _)| is_in(held, preview)) {
                self.previews.push((preview.clone(), 0));
            }
        }

        let mut updates = Vec::new();
        self.previews.retain_mut(|(preview, position)| {
            let is_due = preview.after <= self.seq;
            updates.extend(is_due.then(|| preview.read(position)).flatten().map(Update::Delta));
            !is_due || open.iter().any(|open| is_in(open, preview))
        });
        if self.seq < saved {
            updates.push(Update::Entry(self.conversation.log.json(self.seq + 1)?));
            self.seq += 1;
        }
        self.sent_delta = matches!(updates.last(), Some(Update::Delta(_)));
        Ok(updates)
    }

    /// Waits until there may be more.
    pub async fn changed(&mut self) -> Result<()> {
        if self.name != self.conversation.log.name() {
            bail!("`{}` was renamed to `{}`", self.name, self.conversation.log.name());
        }
        if self.seq < *self.saved.borrow() {
            return Ok(());
        }
        let delta = async {
            if self.sent_delta {
                sleep(DELTA_INTERVAL).await;
            }
            self.open.changed().await
        };
        tokio::select! {
            biased;
            changed = self.saved.changed() => Ok(changed?),
            changed = delta => Ok(changed?),
            () = self.conversation.gone.cancelled() => bail!("`{}` was removed", self.conversation.log.name()),
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.conversation.approvals.people.send_modify(|people| *people -= usize::from(self.is_person));
    }
}
