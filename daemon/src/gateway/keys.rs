//! Who may use the gateway, and the port that they were told. Only the keys' hashes are kept.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use agentd_protocol::{
    method::{AddKey, Env, KeyInfo},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{new_id, now};
use crate::{config::matches, files};

const MAX_NAME_CHARS: usize = 64;

pub struct Keys {
    file: PathBuf,
    /// Read at first use.
    saved: Mutex<Option<Saved>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Saved {
    port: Option<u16>,
    keys: Vec<Arc<Key>>,
}

#[derive(Serialize, Deserialize)]
pub struct Key {
    /// Owns what the key stores, so that a later key of the same name sees none of it.
    pub id: String,
    hash: String,
    #[serde(flatten)]
    pub info: KeyInfo,
    /// Tells the key's process from a later one with its pid.
    process_start: Option<u64>,
    #[serde(skip)]
    pub env: Env,
    #[serde(skip)]
    pub revoked: CancellationToken,
}

impl Keys {
    pub fn new(folder: &Path) -> Self {
        Self { file: folder.join("keys.json"), saved: Mutex::default() }
    }

    pub fn find(&self, secret: &str) -> Result<Option<Arc<Key>>> {
        let hash = blake3::hash(secret.as_bytes()).to_hex();
        let key = self.with(|saved| Ok(saved.keys.iter().find(|key| key.hash == *hash).cloned()))?;
        Ok(key.filter(|key| key.is_live()))
    }

    pub fn live(&self) -> Result<Vec<Arc<Key>>> {
        self.with(|saved| Ok(saved.keys.iter().filter(|key| key.is_live()).cloned().collect()))
    }

    /// Returns the key itself.
    pub fn add(&self, AddKey { name, rights, pid, env }: AddKey) -> Result<String> {
        let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if pid.is_none() && !((1..=MAX_NAME_CHARS).contains(&name.chars().count()) && name.chars().all(is_plain)) {
            bail!(RpcError::invalid(format!(
                "a key's name holds 1 to {MAX_NAME_CHARS} letters, digits, `-`, `_` and `.`"
            )));
        }
        let secret = new_id("agentd");
        let key = Key {
            id: new_id("key"),
            hash: blake3::hash(secret.as_bytes()).to_string(),
            info: KeyInfo { name, rights, created_at: now(), pid },
            process_start: pid.and_then(start_of),
            env: if pid.is_some() { env } else { Env::new() },
            revoked: CancellationToken::new(),
        };
        if !key.is_live() {
            bail!(RpcError::invalid("the daemon cannot see that process: use `agentctl gateway add NAME` instead"));
        }
        self.change(|saved| {
            let name = &key.info.name;
            if pid.is_none() && saved.keys.iter().any(|other| other.info.name == *name) {
                bail!(RpcError::invalid(format!(
                    "there is a key `{name}` already: choose another name, or run `agentctl gateway revoke {name}`"
                )));
            }
            saved.keys.push(key.into());
            Ok(secret)
        })
    }

    /// Ends the keys that are meant, and those whose process has gone. Says whether any was meant.
    pub fn revoke(&self, is_meant: impl Fn(&Key) -> bool) -> Result<bool> {
        let ends = |key: &&Arc<Key>| is_meant(key) || !key.is_live();
        let ended: Vec<_> = self.with(|saved| Ok(saved.keys.iter().filter(ends).cloned().collect()))?;
        if !ended.is_empty() {
            self.change(|saved| {
                saved.keys.retain(|key| ended.iter().all(|ended| ended.id != key.id));
                Ok(())
            })?;
        }
        ended.iter().for_each(|key| key.revoked.cancel());
        Ok(ended.iter().any(|key| is_meant(key)))
    }

    pub fn port(&self) -> Result<Option<u16>> {
        self.with(|saved| Ok(saved.port))
    }

    pub fn remember_port(&self, port: u16) -> Result<()> {
        self.change(|saved| {
            saved.port = Some(port);
            Ok(())
        })
    }

    /// The change holds only once it is on disk.
    fn change<T>(&self, change: impl FnOnce(&mut Saved) -> Result<T>) -> Result<T> {
        self.with(|saved| {
            let mut changed = saved.clone();
            let result = change(&mut changed)?;
            files::replace_durably(&self.file, &serde_json::to_vec(&changed)?)
                .with_context(|| format!("cannot write {}", self.file.display()))?;
            *saved = changed;
            Ok(result)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Saved) -> Result<T>) -> Result<T> {
        let mut saved = self.saved.lock();
        if let Some(saved) = &mut *saved {
            return work(saved);
        }
        let read = || -> Result<Saved> {
            let json = files::if_present(fs::read(&self.file))?;
            Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default())
        };
        let advice = || format!("cannot read {}: restore it, or delete it and make new keys", self.file.display());
        work(saved.insert(read().with_context(advice)?))
    }
}

impl Key {
    pub fn allows(&self, model: &str) -> bool {
        let only = &self.info.rights.only;
        only.is_empty() || only.iter().any(|pattern| matches(pattern, model))
    }

    fn is_live(&self) -> bool {
        let exists =
            |pid: u32| pid.try_into().ok().and_then(Pid::from_raw).is_some_and(|pid| test_kill_process(pid).is_ok());
        self.info.pid.is_none_or(|pid| exists(pid) && start_of(pid) == self.process_start)
    }
}

/// In ticks since boot. There is none for a process that has exited, or without `/proc`.
fn start_of(pid: u32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    fields.nth(18)?.parse().ok()
}
