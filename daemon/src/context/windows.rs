//! How large each model's window is: by the config, else by the provider, else by our table, unless
//! an overflow has shown it to be smaller.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use agentd_protocol::paths::Paths;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{config::Provider, files, provider::Model};

/// Assumed where nothing says otherwise. A smaller model corrects it with its first overflow.
const DEFAULT_WINDOW: u64 = 128_000;
const MIN_WINDOW: u64 = 1024;

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// A server on plain HTTP is the user's own, and may be restarted with another window.
const LOCAL_RECHECK: Duration = Duration::from_secs(60);

pub struct Windows {
    file: PathBuf,
    /// By the provider's address and the model's name.
    known: Mutex<BTreeMap<String, Known>>,
    /// How often and when this daemon has asked.
    asked: Mutex<HashMap<String, (u32, Instant)>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Known {
    /// What the provider said.
    told: Option<u64>,
    /// What an overflow named, and what was assumed then: it holds only while that does.
    learned: Option<(u64, u64)>,
}

impl Windows {
    pub fn new(paths: &Paths) -> Self {
        let file = paths.state_dir.join("windows.json");
        // It can all be learned again.
        let known = fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        Self { file, known: Mutex::new(known), asked: Mutex::default() }
    }

    pub fn get(&self, model: &Model) -> u64 {
        self.of(&model.provider, &model.name)
    }

    pub fn of(&self, provider: &Provider, model: &str) -> u64 {
        let known = self.known.lock().get(&key(provider, model)).copied().unwrap_or_default();
        let assumed = assume(provider, model, known);
        known.learned.filter(|(_, then)| *then == assumed).map_or(assumed, |(real, _)| real)
    }

    pub fn learn(&self, model: &Model, window: u64) {
        self.update(model, |known| {
            known.learned = Some((window.max(MIN_WINDOW), assume(&model.provider, &model.name, *known)))
        });
    }

    /// Asks the provider if that is due. It waits for the answer only the first time ever.
    pub async fn discover(self: &Arc<Self>, model: &Arc<Model>) {
        if model.provider.context_window(&model.name).is_some() {
            return;
        }
        let key = key(&model.provider, &model.name);
        let known = self.known.lock().get(&key).copied();
        let is_due = {
            let mut asked = self.asked.lock();
            let (count, last) = asked.entry(key).or_insert((0, Instant::now()));
            let is_local = model.provider.base_url.scheme() == "http";
            // Ollama tells only once a request has loaded the model, hence the second try.
            let tries = if is_local && known.is_none_or(|known| known.told.is_none()) { 2 } else { 1 };
            let is_due = *count < tries || (is_local && last.elapsed() > LOCAL_RECHECK);
            if is_due {
                (*count, *last) = (*count + 1, Instant::now());
            }
            is_due
        };
        if !is_due {
            return;
        }
        let (windows, model) = (self.clone(), model.clone());
        let asking = tokio::spawn(async move {
            let told = timeout(DISCOVERY_TIMEOUT, model.discover_window()).await.ok().flatten();
            windows.update(&model, |known| known.told = told.filter(|told| *told >= MIN_WINDOW).or(known.told));
        });
        if known.is_none() {
            let _ = asking.await;
        }
    }

    fn update(&self, model: &Model, change: impl FnOnce(&mut Known)) {
        let mut all = self.known.lock();
        let key = key(&model.provider, &model.name);
        let mut known = all.get(&key).copied().unwrap_or_default();
        change(&mut known);
        if all.insert(key, known) != Some(known)
            && let Err(error) =
                serde_json::to_vec(&*all).map_err(Into::into).and_then(|json| files::replace_durably(&self.file, &json))
        {
            tracing::warn!("cannot write {}: {error}", self.file.display());
        }
    }
}

fn key(provider: &Provider, model: &str) -> String {
    format!("{} {model}", provider.public_url())
}

fn assume(provider: &Provider, model: &str, known: Known) -> u64 {
    provider.context_window(model).or(known.told).or_else(|| in_table(model)).unwrap_or(DEFAULT_WINDOW)
}

fn in_table(model: &str) -> Option<u64> {
    static TABLE: LazyLock<BTreeMap<String, u64>> =
        LazyLock::new(|| toml::from_str(include_str!("windows.toml")).expect("the table is valid"));
    let model = model.to_lowercase();
    // Of the keys that start one name, the longest sorts last.
    TABLE.iter().rfind(|(start, _)| model.split('/').any(|part| part.starts_with(*start))).map(|(_, window)| *window)
}
