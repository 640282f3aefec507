//! Each server's tools as last seen, so that a turn starts no server and its prompt stays the same.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use agentd_protocol::{paths::Paths, prompt::Tool};
use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::{config::mcp::Server, files};

/// After a server has hung at its start, turns do not wait for it again for this long.
const REST: Duration = Duration::from_secs(10 * 60);

pub struct Cache {
    folder: PathBuf,
    /// By fingerprint.
    silent_since: Mutex<HashMap<String, Instant>>,
}

impl Cache {
    pub fn new(paths: &Paths) -> Self {
        Self { folder: paths.state_dir.join("mcp"), silent_since: Mutex::default() }
    }

    /// `None` where the server has to be asked.
    pub fn get(&self, name: &str, server: &Server) -> Result<Option<Vec<Tool>>> {
        let fingerprint = fingerprint(server);
        let stored: Option<(String, Vec<Tool>)> =
            fs::read(self.file(name)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let tools = stored.filter(|(of, _)| *of == fingerprint).map(|(_, tools)| tools);
        let is_resting = self.silent_since.lock().get(&fingerprint).is_some_and(|since| since.elapsed() < REST);
        ensure!(tools.is_some() || !is_resting, "it hung a moment ago: `agentctl mcp list --refresh` tries it again");
        Ok(tools)
    }

    pub fn put(&self, name: &str, server: &Server, tools: &[Tool]) {
        let (file, json) = (self.file(name), serde_json::to_vec(&(fingerprint(server), tools)).unwrap_or_default());
        if fs::read(&file).ok().as_ref() != Some(&json)
            && let Err(error) = files::replace_durably(&file, &json)
        {
            tracing::warn!("cannot write {}: {error}", file.display());
        }
    }

    pub fn note_silence(&self, server: &Server) {
        self.silent_since.lock().insert(fingerprint(server), Instant::now());
    }

    pub fn forget(&self, name: &str, server: &Server) -> Result<()> {
        self.silent_since.lock().remove(&fingerprint(server));
        Ok(files::remove_durably(&self.file(name))?)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.join(&blake3::hash(name.as_bytes()).to_hex()[..16])
    }
}

/// A hash, since the settings may hold keys.
fn fingerprint(server: &Server) -> String {
    blake3::hash(&serde_json::to_vec(server).unwrap_or_default()).to_string()
}
