//! The list of conversations.

use std::{cmp::Reverse, collections::HashMap};

use agentd_protocol::method::ConversationInfo;
use anyhow::{Context, Result};
use serde_json::value::{RawValue, to_raw_value};
use tokio::task::spawn_blocking;

use super::Registry;
use crate::store::{Header, Id, Store};

/// A conversation as it was last listed. Reading and encoding thousands of headers is what takes time.
pub struct Listed {
    /// Absent where the header is damaged.
    id: Option<Id>,
    updated: u64,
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
    pub async fn list_json(&self, limit: usize) -> Result<Box<RawValue>> {
        let mut kept = self.listed.lock().await;
        let (store, earlier) = (self.store.clone(), kept.take());
        let rows = spawn_blocking(move || refresh(&store, earlier)).await?.context("cannot read the store")?;

        let mut waiting = HashMap::new();
        for conversation in self.open_conversations() {
            let Some(reason) = conversation.waits_for() else { continue };
            let info = describe(conversation.log.name().to_owned(), conversation.log.header());
            let info = ConversationInfo { status: "waiting".into(), reason: Some(reason), ..info };
            waiting.insert(Some(conversation.log.id()), to_raw_value(&info)?);
        }
        let shown: Vec<_> = rows.iter().take(limit).map(|row| waiting.get(&row.id).unwrap_or(&row.json)).collect();
        let json = to_raw_value(&shown)?;
        *kept = rows.iter().all(|row| row.id.is_some()).then_some(rows);
        Ok(json)
    }
}

fn refresh(store: &Store, earlier: Option<Vec<Listed>>) -> Result<Vec<Listed>> {
    // Before the headers are read, so that a change in between is seen again next time.
    let changed = store.take_changed();
    let (mut rows, headers) = match earlier {
        Some(mut rows) => {
            rows.retain(|row| row.id.is_some_and(|id| !changed.contains(&id)));
            let headers = changed.into_iter().filter_map(|id| store.named_header(id).transpose());
            (rows, headers.map(|named| named.map(|(name, header)| (name, Ok(header)))).collect::<Result<_>>()?)
        }
        None => (Vec::new(), store.list()?),
    };
    for (name, header) in headers {
        let id = header.as_ref().ok().map(|header| header.id);
        let info = describe_any(name, header);
        rows.push(Listed { id, updated: info.updated, json: to_raw_value(&info)? });
    }
    rows.sort_by_key(|row| Reverse(row.updated));
    Ok(rows)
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
