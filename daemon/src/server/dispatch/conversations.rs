//! The methods for turns and conversations.

use agentd_protocol::{entry::Seq, method::*, rpc::RpcError};
use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Api, Call, route};
use crate::{conversation::Follower, store::Log};

/// A page of entries ends once it is this large.
const PAGE_BYTES: usize = 1 << 20;

/// [`List`], answered with JSON that is ready.
#[derive(Serialize, Deserialize)]
struct EncodedList(List);

impl Method for EncodedList {
    const NAME: &'static str = List::NAME;
    type Result = Box<RawValue>;
}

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
                following = Some((receipt.conversation.clone(), Follower::new(conversation, request.from.unwrap_or(receipt.seq), client.is_person)));
                receipt
            },
            Latest => request => self.registry.get_or_latest(None, request.workspace.as_deref())?.current_turn()?,
            Steer => request => self.registry.get(&request.conversation)?.steer(request.text).await?,
            Cancel => request => Cancelled { turns: self.registry.get(&request.conversation)?.cancel(request.turn).await? },
            EncodedList => EncodedList(request) => self.registry.list_json(&request).await?,
            Read => request => self.read(&request.conversation, request.from, Log::json).await?,
            Export => request => self.read(&request.conversation, request.from, with_whole_output).await?,
            Import => request => self.registry.import(request).await?,
            Rename => request => self.registry.rename(&request.conversation, &request.name).await?,
            Prune => request => self.registry.prune(&request).await?,
            RecentPrompts => request => self.registry.recent_prompts(request.workspace.as_deref()).await?,
            WorkspaceFiles => request => self.registry.files_in(&request.workspace).await?,
            WindowOf => request => self.window(request.model)?,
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
            ChangedFile => request => self.registry.get(&request.conversation)?.versions(request.turn, request.path).await?,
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

    fn window(&self, model: Option<String>) -> Result<Window> {
        let config = self.services.config()?;
        let model = model.or_else(|| config.model.clone());
        let model = model.ok_or_else(|| RpcError::login_needed("no model is chosen: run `agentctl login`"))?;
        let (provider, name) = config.split_model(&model)?;
        Ok(Window { tokens: self.services.windows.of(provider, name), model })
    }

    async fn read(&self, name: &str, from: Option<Seq>, json_of: fn(&Log, Seq) -> Result<Bytes>) -> Result<Page> {
        let log = self.registry.get(name)?.log.clone();
        let from = from.unwrap_or(1).max(1);
        tokio::task::spawn_blocking(move || {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let last = *log.watch_saved().borrow();
            for seq in from..=last {
                let json = json_of(&log, seq);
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

fn with_whole_output(log: &Log, seq: Seq) -> Result<Bytes> {
    let json = log.json(seq)?;
    let Some(output) = log.output(seq)? else { return Ok(json) };
    let output = serde_json::to_vec(str::from_utf8(&output)?)?;
    Ok([&json[..json.len() - 1], br#","whole_output":"#, &output, b"}"].concat().into())
}
