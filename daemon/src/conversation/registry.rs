//! Finds, creates and removes conversations, so that each is open at most once.

use std::{
    collections::HashMap,
    ffi::OsStr,
    mem,
    path::Path,
    sync::{Arc, Weak},
};

use agentd_protocol::{
    entry::Seq,
    method::{ConversationInfo, Hit, Receipt, Search, Submit, Target},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::{
    Conversation, Services,
    checkpoint::Checkpoint,
    recovery,
    spec::{self, Workspace},
};
use crate::{
    approval::Grants,
    config::Config,
    store::{Header, Id, KeyHash, Log, Searcher, Store, Submitted},
};

const MAX_NAME_CHARS: usize = 100;
const MAX_HITS: usize = 1000;

pub struct Registry {
    store: Store,
    services: Arc<Services>,
    searcher: Arc<Searcher>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By name. A conversation closes when nothing uses it any more.
    open: HashMap<String, Weak<Conversation>>,
    /// The submits that the store does not know of yet.
    unsaved: HashMap<KeyHash, (Arc<Conversation>, Submitted)>,
}

impl Registry {
    pub fn new(store: Store, services: Arc<Services>) -> Result<Self> {
        std::fs::create_dir_all(Checkpoint::folder(&services.paths))?;
        let searcher = Arc::new(Searcher::new(store.clone(), &services.paths.state_dir.join("index")));
        Ok(Self { store, services, searcher, state: Mutex::default() })
    }

    /// Takes up every turn that an earlier daemon left open.
    pub fn recover(&self, may_resume: bool) -> Result<()> {
        for id in self.store.unfinished()? {
            let conversation = self.open_id(&mut self.state.lock(), id);
            if let Err(error) = conversation.and_then(|conversation| recovery::requeue(&conversation, may_resume)) {
                tracing::error!("cannot recover conversation {id}: {error:#}");
            }
        }
        Ok(())
    }

    /// Logs a turn, or finds the one that its key stands for, and returns once that is on disk.
    pub async fn submit(&self, request: Submit) -> Result<(Arc<Conversation>, Receipt)> {
        if request.key.is_empty() {
            bail!(RpcError::invalid("the key is empty: give one that is unique to this request"));
        }
        let key = hash(&[&request.key]);
        let (conversation, receipt) = self.log_submit(request, key)?;
        let synced = conversation.log.sync(receipt.seq).await;
        self.state.lock().unsaved.remove(&key);
        synced.map(|()| (conversation, receipt))
    }

    fn log_submit(&self, mut request: Submit, key: KeyHash) -> Result<(Arc<Conversation>, Receipt)> {
        let name = if let Target::Named(name) = &request.target { name.as_str() } else { "" };
        let fingerprint = hash(&[name, request.text.as_deref().unwrap_or_default()]);
        let config = Config::load(&self.services.paths);
        let workspace = Workspace::of(request.workspace.as_deref(), request.cwd.as_deref(), &self.services.paths);

        let mut state = self.state.lock();
        if let Some((conversation, first)) = self.find_submit(&mut state, &key)? {
            if first.request != fingerprint {
                let (key, name) = (&request.key, conversation.log.name());
                bail!(RpcError::invalid(format!(
                    "the key `{key}` was already used for another request, in `{name}`: choose a new key"
                )));
            }
            conversation.supply_env(first.turn, request.env);
            let receipt = conversation.receipt(first.turn, first.seq);
            return Ok((conversation, receipt));
        }

        let (config, workspace) = (config?, workspace?);
        let conversation = match &request.target {
            Target::Named(name) if request.text.is_none() => {
                self.open_name(&mut state, name)?.ok_or_else(|| unknown(name))?
            }
            Target::Named(name) => match self.open_name(&mut state, name)? {
                Some(conversation) => conversation,
                None => self.insert(&mut state, Log::create(&self.store, check_name(name)?)),
            },
            Target::Latest => self.latest(&mut state, &workspace)?,
            Target::New | Target::Ephemeral => {
                let name = self.fresh_name(&mut state)?;
                let log =
                    if request.target == Target::New { Log::create(&self.store, name) } else { Log::ephemeral(name) };
                self.insert(&mut state, log)
            }
        };
        let (spec, notice) = spec::resolve(&mut request, workspace, &conversation.log, &config)?;
        let receipt = conversation.submit(spec, notice, mem::take(&mut request.env), (key, fingerprint))?;
        let submitted = Submitted {
            conversation: conversation.log.id(),
            turn: receipt.turn,
            seq: receipt.seq,
            request: fingerprint,
        };
        state.unsaved.insert(key, (conversation.clone(), submitted));
        Ok((conversation, receipt))
    }

    pub fn get(&self, name: &str) -> Result<Arc<Conversation>> {
        Ok(self.open_name(&mut self.state.lock(), name)?.ok_or_else(|| unknown(name))?)
    }

    /// The named conversation, or else the latest of this folder.
    pub fn get_or_latest(&self, name: Option<&str>, cwd: Option<&Path>) -> Result<Arc<Conversation>> {
        match name {
            Some(name) => self.get(name),
            None => self.latest(&mut self.state.lock(), &Workspace::of(None, cwd, &self.services.paths)?),
        }
    }

    pub async fn search(&self, request: &Search) -> Result<Vec<Hit>> {
        let limit = request.limit.min(MAX_HITS);
        match &request.conversation {
            Some(name) => self.searcher.search(&self.get(name)?.log, &request.query, limit).await,
            None => self.searcher.search_all(&request.query, limit).await,
        }
    }

    pub fn grants(&self) -> &Grants {
        &self.services.grants
    }

    pub async fn list(&self) -> Result<Vec<ConversationInfo>> {
        let store = self.store.clone();
        let headers = tokio::task::spawn_blocking(move || store.list()).await?.context("cannot read the store")?;
        let damaged = |name, error| ConversationInfo {
            name,
            title: format!("{error:#}"),
            status: "damaged".into(),
            ..ConversationInfo::default()
        };
        let mut list: Vec<_> = headers
            .into_iter()
            .map(|(name, header)| match header {
                Ok(header) => describe(name, header),
                Err(error) => damaged(name, error),
            })
            .collect();
        for waiting in self.open_conversations().iter().filter(|conversation| conversation.approvals.is_waiting()) {
            list.iter_mut()
                .filter(|info| info.name == waiting.log.name())
                .for_each(|info| info.status = "waiting".into());
        }
        list.sort_by_key(|info| std::cmp::Reverse(info.updated));
        Ok(list)
    }

    pub async fn fork(&self, source: &str, name: Option<&str>, at: Option<Seq>) -> Result<ConversationInfo> {
        let fork = {
            let mut state = self.state.lock();
            let source = self
                .open_name(&mut state, source)?
                .filter(|source| !source.queue.lock().is_removed)
                .ok_or_else(|| unknown(source))?;
            let last = source.log.last_seq();
            let at = at.unwrap_or(last);
            if !(1..=last).contains(&at) {
                bail!(RpcError::invalid(format!(
                    "`{}` has the entries 1 to {last}, so there is no entry {at}",
                    source.log.name()
                )));
            }
            let name = match name {
                Some(name) if self.open_name(&mut state, name)?.is_some() => {
                    bail!(RpcError::invalid(format!("`{name}` exists already: choose another name")))
                }
                Some(name) => check_name(name)?,
                None => self.fresh_name(&mut state)?,
            };
            self.insert(&mut state, source.log.fork(name, at)?)
        };
        self.store.flush().await?;
        Ok(describe(fork.log.name().to_owned(), fork.log.header()))
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let conversation = self.get(name)?;
        {
            // Under the registry's lock, so that a fork is written either before this or never.
            let _state = self.state.lock();
            conversation.queue.lock().is_removed = true;
        }
        conversation.closing.cancel();
        conversation.has_worker.subscribe().wait_for(|has_worker| !has_worker).await?;
        self.services.grants.forget(name)?;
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

    pub fn running_turns(&self) -> usize {
        self.open_conversations().iter().filter(|conversation| conversation.queue.lock().running.is_some()).count()
    }

    pub fn is_open(&self, id: &str) -> bool {
        self.open_conversations().iter().any(|conversation| conversation.log.id().to_string() == id)
    }

    fn open_conversations(&self) -> Vec<Arc<Conversation>> {
        self.state.lock().open.values().filter_map(Weak::upgrade).collect()
    }

    fn find_submit(&self, state: &mut State, key: &KeyHash) -> Result<Option<(Arc<Conversation>, Submitted)>> {
        if let Some(unsaved) = state.unsaved.get(key) {
            return Ok(Some(unsaved.clone()));
        }
        let saved = self.store.find_submit(key)?;
        saved.map(|submitted| Ok((self.open_id(state, submitted.conversation)?, submitted))).transpose()
    }

    fn latest(&self, state: &mut State, workspace: &Workspace) -> Result<Arc<Conversation>> {
        let path = workspace.path.as_deref().map_or(OsStr::new(""), |path| path.as_os_str());
        for name in [path].into_iter().chain(workspace.id.as_deref().map(OsStr::new)) {
            if let Some(id) = self.store.latest_in(name)? {
                return self.open_id(state, id);
            }
        }
        bail!(RpcError::invalid(
            "this folder has no conversation to continue: name one, or start one with `agentctl send`"
        ))
    }

    fn open_name(&self, state: &mut State, name: &str) -> Result<Option<Arc<Conversation>>> {
        if let Some(conversation) = state.open.get(name).and_then(Weak::upgrade) {
            return Ok(Some(conversation));
        }
        self.store.find(name)?.map(|id| self.open_id(state, id)).transpose()
    }

    fn open_id(&self, state: &mut State, id: Id) -> Result<Arc<Conversation>> {
        let log = Log::open(&self.store, id)?;
        Ok(state.open.get(log.name()).and_then(Weak::upgrade).unwrap_or_else(|| self.insert(state, log)))
    }

    fn insert(&self, state: &mut State, log: Arc<Log>) -> Arc<Conversation> {
        let conversation = Conversation::new(log, &self.services, &self.searcher);
        state.open.retain(|_, open| open.strong_count() > 0);
        state.open.insert(conversation.log.name().to_owned(), Arc::downgrade(&conversation));
        conversation
    }

    fn fresh_name(&self, state: &mut State) -> Result<String> {
        // Without the characters that look alike.
        const ALPHABET: &[u8] = b"abcdefghjkmnpqrstuvwxyz23456789";
        loop {
            let name: String = (0..8).map(|_| char::from(ALPHABET[fastrand::usize(..ALPHABET.len())])).collect();
            if self.open_name(state, &name)?.is_none() {
                return Ok(name);
            }
        }
    }
}

fn describe(name: String, header: Header) -> ConversationInfo {
    ConversationInfo {
        name,
        title: header.title,
        status: header.last_status.filter(|_| header.open_turns.is_empty()).unwrap_or_else(|| "running".into()),
        model: header.model,
        workspace: header.workspace,
        turns: header.turns,
        entries: header.last_seq,
        created: header.created,
        updated: header.updated,
    }
}

/// Names appear in commands that messages suggest, so they need no quoting.
fn check_name(name: &str) -> Result<String, RpcError> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:@+".contains(c);
    if name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain) && name.chars().count() <= MAX_NAME_CHARS {
        return Ok(name.to_owned());
    }
    Err(RpcError::invalid(format!(
        "a conversation's name starts with a letter or digit, goes on with those or with - _ . / : @ +, and has at most {MAX_NAME_CHARS} characters"
    )))
}

fn unknown(name: &str) -> RpcError {
    RpcError::invalid(format!("there is no conversation `{name}`: `agentctl list` shows them all"))
}

fn hash(parts: &[&str]) -> KeyHash {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    let mut hash = KeyHash::default();
    hasher.finalize_xof().fill(&mut hash);
    hash
}
