//! The list of conversations.

use std::{cmp::Reverse, collections::HashMap, mem, path::PathBuf};

use agentd_protocol::method::{ConversationInfo, List};
use anyhow::{Context, Result};
use serde_json::value::{RawValue, to_raw_value};
use tokio::task::spawn_blocking;

use super::Registry;
use crate::store::{Changes, Header, Id, Store};

/// What is kept from the first listing on.
pub struct Listing {
    changes: Changes,
    rows: Vec<Listed>,
}

/// A conversation as it was last listed. Reading and encoding thousands of headers is what takes time.
struct Listed {
    /// Absent where the header is damaged.
    id: Option<Id>,
    updated: u64,
    workspace: Option<PathBuf>,
    json: Box<RawValue>,
}

impl Registry {
    /// As the store has them, in no order.
    pub async fn list(&self) -> Result<Vec<ConversationInfo>> {
        let store = self.store.clone();
        let headers = spawn_blocking(move || store.list()).await?.context("cannot read the store")?;
        Ok(headers.into_iter().map(|(name, header)| describe_any(name, header)).collect())
    }

    /// An array of [`ConversationInfo`], newest first, which also says what each is waiting for.
    pub async fn list_json(&self, List { name, workspace, limit }: &List) -> Result<Box<RawValue>> {
        let mut kept = self.listing.lock().await;
        let (store, changes) = (self.store.clone(), kept.changes.clone());
        let named;
        let rows = match name {
            Some(name) => {
                let header = store.find(name)?.map(|id| store.named_header(id)).transpose()?.flatten();
                named = header.map(|(name, header)| listed(name, Ok(header))).transpose()?;
                named.as_slice()
            }
            None => {
                let earlier = mem::take(&mut kept.rows);
                kept.rows = spawn_blocking(move || refresh(&store, &changes, earlier))
                    .await?
                    .context("cannot read the store")?;
                &kept.rows
            }
        };

        let mut waiting = HashMap::new();
        for conversation in self.open_conversations() {
            let Some(reason) = conversation.waits_for() else { continue };
            let info = describe(conversation.log.name().to_owned(), conversation.log.header());
            let info = ConversationInfo { status: "waiting".into(), reason: Some(reason), ..info };
            waiting.insert(Some(conversation.log.id()), to_raw_value(&info)?);
        }
        let rows = rows.iter().filter(|row| workspace.is_none() || row.workspace == *workspace);
        let shown = rows.take(limit.unwrap_or(usize::MAX)).map(|row| waiting.get(&row.id).unwrap_or(&row.json));
        Ok(to_raw_value(&Vec::from_iter(shown))?)
    }
}

impl Listing {
    pub fn new(store: &Store) -> Self {
        Self { changes: store.watch_changes(), rows: Vec::new() }
    }
}

/// Everything is read anew unless `rows` has all that was there last time, undamaged.
fn refresh(store: &Store, changes: &Changes, mut rows: Vec<Listed>) -> Result<Vec<Listed>> {
    let headers = match changes.take().filter(|_| !rows.is_empty() && rows.iter().all(|row| row.id.is_some())) {
        Some(changed) => {
            rows.retain(|row| row.id.is_some_and(|id| !changed.contains(&id)));
            let headers = changed.into_iter().filter_map(|id| store.named_header(id).transpose());
            headers.map(|named| named.map(|(name, header)| (name, Ok(header)))).collect::<Result<_>>()?
        }
        None => {
            rows.clear();
            store.list()?
        }
    };
    for (name, header) in headers {
        rows.push(listed(name, header)?);
    }
    rows.sort_by_key(|row| Reverse(row.updated));
    Ok(rows)
}

fn listed(name: String, header: Result<Header>) -> Result<Listed> {
    let id = header.as_ref().ok().map(|header| header.id);
    let info = describe_any(name, header);
    Ok(Listed { id, updated: info.updated, json: to_raw_value(&info)?, workspace: info.workspace })
}

fn describe_any(name: String, header: Result<Header>) -> ConversationInfo {
    match header {
        Ok(header) => describe(name, header),
        Err(error) => {
            ConversationInfo { name, title: format!("{error:#}"), status: "damaged".into(), ..Default::default() }
        }
    }
}

pub fn describe(name: String, header: Header) -> ConversationInfo {
    ConversationInfo {
        name,
        title: header.title,
        status: header.last_status.filter(|_| header.open_turns.is_empty()).unwrap_or_else(|| "running".into()),
        reason: None,
        model: header.model,
        workspace: header.workspace,
        turns: header.turns,
        entries: header.last_seq,
        created: header.created,
        updated: header.updated,
    }
}
