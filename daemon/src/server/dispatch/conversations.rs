//! The methods for turns and conversations.

use agentd_protocol::method::*;
use anyhow::Result;

use super::{Api, Call, route};
use crate::conversation::Follower;

/// A page of entries ends once it is this large.
const PAGE_BYTES: usize = 1 << 20;

impl Api {
    pub(super) async fn handle_conversations(&self, call: &mut Call<'_>) -> Option<(String, Follower)> {
        let (client, mut following) = (call.client, None);
        route! { call:
            Submit => request => {
                let follows = request.follow;
                let (conversation, receipt) = self.registry.submit(request).await?;
                following = follows.then(|| (receipt.conversation.clone(), Follower::new(conversation, receipt.seq, client.is_person)));
                receipt
            },
            Follow => request => {
                let conversation = self.registry.get(&request.conversation)?;
                let receipt = conversation.current_turn()?;
                following = Some((request.conversation, Follower::new(conversation, request.from.unwrap_or(receipt.seq), client.is_person)));
                receipt
            },
            Cancel => request => Cancelled { turns: self.registry.get(&request.conversation)?.cancel(request.turn).await? },
            List => _ => self.registry.list().await?,
            Read => request => self.read(&request).await?,
            Fork => request => self.registry.fork(&request.conversation, request.name.as_deref(), request.at).await?,
            Search => request => self.registry.search(&request).await?,
            Report => request => self.registry.get(&request.conversation)?.report().await?,
            Messages => request => self.registry.get(&request.conversation)?.messages().await?,
            Pins => request => self.registry.get(&request.conversation)?.pins(request.add, request.remove).await?,
            Compact => request => {
                let conversation = self.registry.get(&request.conversation)?;
                conversation.compact(request.focus, request.env).await?;
                conversation.report().await?
            },
            Diff => request => self.registry.get_or_latest(request.conversation.as_deref(), request.cwd.as_deref())?.diff(request.turn).await?,
            Undo => request => {
                let Diff { conversation, cwd, turn } = request.changes;
                self.registry.get_or_latest(conversation.as_deref(), cwd.as_deref())?.undo(turn, request.partial).await?
            },
            Approve => request => {
                self.registry.get(&request.conversation)?.approvals.answer(request.request, request.answer).map(|()| Done {})?
            },
            Grants => request => self.registry.grants().revoke(&request.revoke).map(|()| self.registry.grants().list())?,
            Remove => request => self.registry.remove(&request.conversation).await.map(|()| Done {})?,
        }
        following
    }

    async fn read(&self, request: &Read) -> Result<Page> {
        let log = self.registry.get(&request.conversation)?.log.clone();
        let from = request.from.unwrap_or(1).max(1);
        tokio::task::spawn_blocking(move || {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let last = *log.watch_saved().borrow();
            for seq in from..=last {
                let json = log.json(seq);
                // A damaged entry fails only the page that starts with it.
                if bytes > PAGE_BYTES || (json.is_err() && seq > from) {
                    return Ok(Page { entries, next: Some(seq) });
                }
                let json = json?;
                bytes += json.len();
                entries.push(serde_json::from_slice(&json)?);
            }
            Ok(Page { entries, next: None })
        })
        .await?
    }
}
