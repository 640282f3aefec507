//! Names: those that users choose, and the generated ids that they may abbreviate.

use std::sync::Arc;

use agentd_protocol::{method::ConversationInfo, rpc::RpcError};
use anyhow::{Result, bail};

use super::{Conversation, Registry, State, describe};

const MAX_NAME_CHARS: usize = 100;

/// Without the characters that look alike.
const LETTERS: &[u8] = b"abcdefghjkmnpqrstuvwxyz";
const DIGITS: &[u8] = b"23456789";
const BOTH: &[u8] = b"abcdefghjkmnpqrstuvwxyz23456789";

/// What each character of an id is drawn from. The digit keeps any word from being the start of one.
const ID_PATTERN: [&[u8]; 8] = [LETTERS, DIGITS, BOTH, BOTH, BOTH, BOTH, BOTH, BOTH];

const MIN_PREFIX_CHARS: usize = 3;

/// Enough to tell that a prefix is ambiguous, and how.
const MAX_CANDIDATES: usize = 5;

impl Registry {
    pub async fn rename(&self, old: &str, new: &str) -> Result<ConversationInfo> {
        let (conversation, old) = {
            let mut state = self.state.lock();
            let conversation = self.find(&mut state, old)?;
            let (old, new) = (conversation.log.name().to_owned(), self.free_name(&mut state, Some(new))?);
            conversation.check_usable(&conversation.queue.lock())?;
            // The turn's client would send it again under the old name after a restart.
            if !conversation.log.header().open_turns.is_empty() {
                bail!(RpcError::invalid(format!("`{old}` is running: wait for it, or run `agentctl cancel {old}`")));
            }
            self.services.grants.rename(&old, &new)?;
            conversation.log.rename(new.clone())?;
            state.open.insert(new, Arc::downgrade(&conversation));
            (conversation, old)
        };
        // Until the store has let go of the old name, it must neither open this log again nor be given out.
        self.store.flush().await?;
        self.state.lock().open.remove(&old);
        Ok(describe(conversation.log.name().to_owned(), conversation.log.header()))
    }

    /// Only ids can be abbreviated: a script that asks for `job-1` must never get `job-10`.
    pub(super) fn find(&self, state: &mut State, name: &str) -> Result<Arc<Conversation>> {
        if let Some(conversation) = self.open_name(state, name)? {
            return Ok(conversation);
        }
        match &self.ids_from(name)?[..] {
            [] => bail!(unknown(name)),
            [id] => Ok(self.open_name(state, id)?.ok_or_else(|| unknown(name))?),
            ids => bail!(RpcError::invalid(format!("`{name}` starts several names, such as {}", ids.join(", ")))),
        }
    }

    /// The first few ids that `prefix` abbreviates.
    pub(super) fn ids_from(&self, prefix: &str) -> Result<Vec<String>> {
        let starts_id = |text: &str| text.bytes().zip(ID_PATTERN).all(|(byte, allowed)| allowed.contains(&byte));
        if prefix.len() < MIN_PREFIX_CHARS || !starts_id(prefix) {
            return Ok(Vec::new());
        }
        let is_id = |name: &String| name.len() == ID_PATTERN.len() && starts_id(name);
        self.store.names_from(prefix).filter(|name| name.as_ref().map_or(true, is_id)).take(MAX_CANDIDATES).collect()
    }

    /// The name that is wanted, if it can be had, or else a generated one.
    pub(super) fn free_name(&self, state: &mut State, wanted: Option<&str>) -> Result<String> {
        match wanted {
            Some(name) if self.open_name(state, name)?.is_some() => {
                bail!(RpcError::invalid(format!("`{name}` exists already: choose another name")))
            }
            Some(name) => Ok(check_name(name)?),
            None => self.fresh_name(state),
        }
    }

    pub(super) fn fresh_name(&self, state: &mut State) -> Result<String> {
        loop {
            let name =
                String::from_iter(ID_PATTERN.map(|allowed| char::from(allowed[fastrand::usize(..allowed.len())])));
            if self.open_name(state, &name)?.is_none() {
                return Ok(name);
            }
        }
    }
}

/// Names appear in commands that messages suggest, so they need no quoting.
pub fn check_name(name: &str) -> Result<String, RpcError> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:@+".contains(c);
    if name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain) && name.chars().count() <= MAX_NAME_CHARS {
        return Ok(name.to_owned());
    }
    Err(RpcError::invalid(format!(
        "a conversation's name starts with a letter or digit, goes on with those or with - _ . / : @ +, and has at most {MAX_NAME_CHARS} characters"
    )))
}

pub fn unknown(name: &str) -> RpcError {
    RpcError::invalid(format!("there is no conversation `{name}`: `agentctl list` shows them all"))
}
