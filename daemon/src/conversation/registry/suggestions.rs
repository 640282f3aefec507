//! What a client can offer while a message is being written.

use std::{
    collections::{HashSet, VecDeque},
    fs,
    path::Path,
    rc::Rc,
};

use agentd_protocol::{entry::Body, paths::Paths};
use anyhow::Result;
use ignore::gitignore::Gitignore;
use tokio::task::spawn_blocking;

use super::{Registry, Workspace};
use crate::{
    sandbox::Hidden,
    snapshot::{MAX_RULES_BYTES, parse_rules},
    store::Log,
};

/// How far back recent prompts are looked for, in all of a workspace's conversations together.
const MAX_ENTRIES_READ: usize = 3000;

/// A longer message was piped or pasted rather than typed.
const MAX_PROMPT_BYTES: usize = 4000;

const MAX_FILES: usize = 200_000;

impl Registry {
    /// Read from the logs, so that no second copy of a message outlives its conversation.
    pub async fn recent_prompts(&self, folder: Option<&Path>) -> Result<Vec<String>> {
        let (store, workspace) = (self.store.clone(), Workspace::of(None, folder, &self.services.paths)?);
        let read = move || {
            let ids = store.latest_in(workspace.path.unwrap_or_default().as_os_str());
            let logs = ids.filter_map(|id| Log::open(&store, id.ok()?).ok());
            let entries = logs.flat_map(|log| (1..=log.last_seq()).rev().map_while(move |seq| log.entry(seq).ok()));
            let texts = entries.take(MAX_ENTRIES_READ).filter_map(|entry| match entry.body {
                Body::TurnStarted(spec) => spec.text,
                Body::SteerQueued { text } => Some(text),
                _ => None,
            });
            let mut seen = HashSet::new();
            let newest_first: Vec<_> =
                texts.filter(|text| text.len() <= MAX_PROMPT_BYTES && seen.insert(text.clone())).collect();
            newest_first.into_iter().rev().collect()
        };
        Ok(spawn_blocking(read).await?)
    }

    pub async fn files_in(&self, folder: &Path) -> Result<Vec<String>> {
        let paths = self.services.paths.clone();
        let Some(root) = Workspace::of(None, Some(folder), &paths)?.path else { return Ok(Vec::new()) };
        Ok(spawn_blocking(move || walk(&root, &paths)).await?)
    }
}

/// Breadth first, so that the limit costs only the deepest files.
fn walk(root: &Path, paths: &Paths) -> Vec<String> {
    let (hidden, mut found) = (Hidden::new(paths), Vec::new());
    let mut folders = VecDeque::from([(String::new(), Vec::<Rc<Gitignore>>::new())]);
    while let Some((folder, mut rules)) = folders.pop_front() {
        if let Ok(bytes) = hidden.read_beneath(root, &format!("{folder}.gitignore"), MAX_RULES_BYTES) {
            rules.extend(parse_rules(&root.join(&folder), &bytes).map(Rc::new));
        }
        let start = found.len();
        for child in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten().take(MAX_FILES - start) {
            let is_folder = child.file_type().is_ok_and(|kind| kind.is_dir());
            let mut verdicts = rules.iter().rev().map(|rules| rules.matched(child.path(), is_folder));
            let is_ignored = verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore());
            let Some(name) = child.file_name().into_string().ok().filter(|name| !is_ignored && name != ".git") else {
                continue;
            };
            let path = format!("{folder}{name}{}", if is_folder { "/" } else { "" });
            folders.extend(is_folder.then(|| (path.clone(), rules.clone())));
            found.push(path);
        }
        found[start..].sort_unstable();
    }
    found
}
