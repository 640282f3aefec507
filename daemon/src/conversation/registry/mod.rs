//! Finds, creates and removes conversations, so that each is open at most once.

mod import;
mod listing;
mod names;
mod removal;
mod suggestions;

use std::{
    collections::HashMap,
    ffi::OsStr,
    path::Path,
    sync::{Arc, Weak},
};

use agentd_protocol::{
    entry::{Seq, TurnSpec},
    equipment::Equipment,
    method::{ConversationInfo, Hit, Receipt, Search, Submit, Target},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use self::{
    listing::{Listing, describe},
    names::{check_name, unknown},
};
use super::{
    Conversation, Services, Unstored,
    checkpoint::Checkpoint,
    equipment, recovery,
    spec::{self, Workspace},
};
use crate::{
    approval::Grants,
    store::{Id, KeyHash, Log, Searcher, Store, Submitted},
};

const MAX_HITS: usize = 1000;

pub struct Registry {
    store: Store,
    pub(super) services: Arc<Services>,
    pub(super) searcher: Arc<Searcher>,
    state: Mutex<State>,
    listing: tokio::sync::Mutex<Listing>,
    /// Shared by imports, whose unnamed logs a prune would take for leftovers.
    importing: RwLock<()>,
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
        Ok(Self {
            listing: Listing::new(&store).into(),
            store,
            services,
            searcher,
            state: Mutex::default(),
            importing: RwLock::default(),
        })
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
    pub async fn submit(&self, mut request: Submit) -> Result<(Arc<Conversation>, Receipt)> {
        if request.key.is_empty() {
            bail!(RpcError::invalid("the key is empty: give one that is unique to this request"));
        }
        let key = hash(&[&request.key]);
        let equipment = equipment::accept(&self.services, &mut request).await;
        let delivery = equipment.as_ref().ok().and_then(|equipment| equipment.delivery.clone());
        let logged = self.log_submit(request, equipment, key);
        equipment::discard_unused(&self.services, delivery, logged.as_ref().ok());
        let (conversation, receipt) = logged?;
        let synced = conversation.log.sync(receipt.seq).await;
        self.state.lock().unsaved.remove(&key);
        synced.map(|()| (conversation, receipt))
    }

    fn log_submit(
        &self,
        mut request: Submit,
        equipment: Result<Equipment>,
        key: KeyHash,
    ) -> Result<(Arc<Conversation>, Receipt)> {
        let name = if let Target::Named(name) = &request.target { name.as_str() } else { "" };
        let fingerprint = hash(&[name, request.text.as_deref().unwrap_or_default()]);
        let config = self.services.config();
        let workspace = Workspace::of(request.workspace.as_deref(), request.cwd.as_deref(), &self.services.paths);

        let mut state = self.state.lock();
        if let Some((conversation, first)) = self.find_submit(&mut state, &key)? {
            if first.request != fingerprint {
                let (key, name) = (&request.key, conversation.log.name());
                bail!(RpcError::invalid(format!(
                    "the key `{key}` was already used for another request, in `{name}`: choose a new key"
                )));
            }
            conversation.resupply(first.turn, Unstored { env: request.env, wanted: request.equipment });
            let receipt = conversation.receipt(first.turn, first.seq);
            return Ok((conversation, receipt));
        }

        let (config, workspace, equipment) = (config?, workspace?, equipment?);
        let mut surprise = None;
        let conversation = match &request.target {
            Target::Named(name) if request.text.is_none() => self.find(&mut state, name)?,
            Target::Named(name) => match self.open_name(&mut state, name)? {
                Some(conversation) => conversation,
                None => {
                    let meant = self.ids_from(name)?.pop();
                    surprise = meant
                        .map(|id| format!("`{name}` is a new conversation: to send to `{id}`, give its whole name"));
                    self.insert(&mut state, Log::create(&self.store, check_name(name)?))
                }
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
        let unstored = Unstored { env: request.env, wanted: request.equipment };
        let receipt =
            conversation.submit(TurnSpec { equipment, ..spec }, surprise.or(notice), unstored, (key, fingerprint))?;
        let submitted = Submitted {
            conversation: conversation.log.id(),
            turn: receipt.turn,
            seq: receipt.seq,
            request: fingerprint,
        };
        state.unsaved.insert(key, (conversation.clone(), submitted));
        Ok((conversation, receipt))
    }

    /// By its name, or by the start of a generated one.
    pub fn get(&self, name: &str) -> Result<Arc<Conversation>> {
        self.find(&mut self.state.lock(), name)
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

    pub async fn fork(&self, source: &str, name: Option<&str>, at: Option<Seq>) -> Result<ConversationInfo> {
        let (fork, source) = {
            let mut state = self.state.lock();
            let source = self.find(&mut state, source)?;
            if source.queue.lock().is_removed {
                bail!(unknown(source.log.name()));
            }
            let last = source.log.last_seq();
            let at = at.unwrap_or(last);
            if !(1..=last).contains(&at) {
                bail!(RpcError::invalid(format!(
                    "`{}` has the entries 1 to {last}, so there is no entry {at}",
                    source.log.name()
                )));
            }
            let name = self.free_name(&mut state, name)?;
            (self.insert(&mut state, source.log.fork(name, at)?), source)
        };
        self.store.flush().await?;
        source.copy_files_to(&fork).await.context("the fork exists, but without all of its files")?;
        Ok(describe(fork.log.name().to_owned(), fork.log.header()))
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
            if let Some(id) = self.store.latest_in(name).next().transpose()? {
                return self.open_id(state, id);
            }
        }
        bail!(RpcError::invalid("this folder has no conversation yet: name one, or start one with `agentctl send`"))
    }

    fn open_name(&self, state: &mut State, name: &str) -> Result<Option<Arc<Conversation>>> {
        if let Some(conversation) = state.open.get(name).and_then(Weak::upgrade) {
            if conversation.log.name() != name {
                bail!("`{name}` is being renamed: try again in a moment");
            }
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
