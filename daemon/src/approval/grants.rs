//! The answers that outlast their turn, in one file that no command can see.

use std::{
    fs,
    path::{Path, PathBuf},
};

use agentd_protocol::{
    approval::{Grant, Scope, Subject},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use crate::files;

pub struct Grants {
    file: PathBuf,
    grants: Mutex<Vec<Grant>>,
}

impl Grants {
    pub fn new(paths: &Paths) -> Self {
        let file = paths.state_dir.join("grants.json");
        // Losing them is safe: the user is asked again.
        let parse = |json: Vec<u8>| {
            serde_json::from_slice(&json)
                .inspect_err(|error| tracing::warn!("{} is damaged: {error}", file.display()))
                .ok()
        };
        Self { grants: Mutex::new(fs::read(&file).ok().and_then(parse).unwrap_or_default()), file }
    }

    pub fn list(&self) -> Vec<Grant> {
        self.grants.lock().clone()
    }

    pub(super) fn subjects(&self, conversation: &str, workspace: Option<&Path>) -> Vec<Subject> {
        let applies = |grant: &&Grant| match &grant.scope {
            Scope::Conversation(name) => name == conversation,
            Scope::Workspace(path) => Some(path.as_path()) == workspace,
        };
        self.grants.lock().iter().filter(applies).map(|grant| grant.subject.clone()).collect()
    }

    pub(super) fn add(&self, subject: Subject, scope: Scope) -> Result<()> {
        self.change(|grants| grants.push(Grant { id: grants.last().map_or(1, |last| last.id + 1), subject, scope }))
    }

    pub fn revoke(&self, ids: &[u64]) -> Result<()> {
        if let Some(unknown) = ids.iter().find(|id| !self.grants.lock().iter().any(|grant| grant.id == **id)) {
            bail!(RpcError::invalid(format!("there is no grant {unknown}: `agentctl grants` lists them")));
        }
        self.change(|grants| grants.retain(|grant| !ids.contains(&grant.id)))
    }

    /// So that a new conversation of the same name starts with none.
    pub fn forget(&self, conversation: &str) -> Result<()> {
        self.change(|grants| {
            grants.retain(|grant| !matches!(&grant.scope, Scope::Conversation(name) if name == conversation))
        })
    }

    /// Moves a conversation's grants to its new name.
    pub fn rename(&self, old: &str, new: &str) -> Result<()> {
        let [old, new] = [old, new].map(|name| Scope::Conversation(name.to_owned()));
        self.change(|grants| {
            grants.retain(|grant| grant.scope != new);
            grants.iter_mut().filter(|grant| grant.scope == old).for_each(|grant| grant.scope = new.clone());
        })
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Grant>)) -> Result<()> {
        let mut grants = self.grants.lock();
        let mut changed = grants.clone();
        change(&mut changed);
        if changed != *grants {
            files::replace_durably(&self.file, &serde_json::to_vec(&changed)?)
                .with_context(|| format!("cannot write {}", self.file.display()))?;
            *grants = changed;
        }
        Ok(())
    }
}
