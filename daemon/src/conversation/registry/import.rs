//! Making a conversation of an exported log, which anybody may have written.
//!
//! Its history is kept. Whatever a later turn could inherit from it is replaced by the user's own.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
    sync::Arc,
};

use agentd_protocol::{
    entry::{Body, Entry, Outcome, SandboxMode, Status, Terms, TurnNumber, TurnSpec},
    method::{ConversationInfo, Import},
    rpc::RpcError,
};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio::{runtime::Handle, task::spawn_blocking};

use super::{Registry, Workspace, describe};
use crate::{config::Config, conversation::MAX_QUEUED_TURNS, store::Log};

/// More than the longest message or output needs, with their escapes.
const MAX_LINE_BYTES: usize = 256 << 20;

/// How far reading may get ahead of the disk.
const MAX_UNSAVED_BYTES: usize = 4 << 20;

/// Far more than any window, and far from overflowing.
const MAX_TOKENS: u64 = 1 << 32;

#[derive(Deserialize)]
struct Line {
    #[serde(flatten)]
    entry: Entry,
    whole_output: Option<String>,
}

/// What the imported turns are given in place of their own settings.
struct Settings {
    workspace: Workspace,
    config: Arc<Config>,
}

impl Registry {
    pub async fn import(&self, request: Import) -> Result<ConversationInfo> {
        let _no_prune = self.importing.read().await;
        let paths = &self.services.paths;
        let workspace = Workspace::of(request.workspace.as_deref(), request.cwd.as_deref(), paths)?;
        let settings = Settings { workspace, config: self.services.config()? };
        self.free_name(&mut self.state.lock(), request.name.as_deref())?;

        let log = Log::unnamed(&self.store);
        let filled = log.clone();
        let copied = spawn_blocking(move || copy(&request.file, &filled, &settings)).await?;
        let named = copied.and_then(|()| {
            let mut state = self.state.lock();
            log.rename(self.free_name(&mut state, request.name.as_deref())?)?;
            Ok(self.insert(&mut state, log.clone()))
        });
        match &named {
            Ok(_) => self.store.flush().await?,
            Err(_) => self.store.remove(log.id()).await?,
        }
        named.map(|_| describe(log.name().to_owned(), log.header()))
    }
}

fn copy(file: &Path, log: &Arc<Log>, settings: &Settings) -> Result<()> {
    ensure!(file.is_absolute() && file.is_file(), RpcError::invalid(format!("{} is not a file", file.display())));
    let mut reader = BufReader::new(File::open(file).with_context(|| format!("cannot read {}", file.display()))?);
    let (mut line, mut unsaved) = (Vec::new(), 0);
    for number in 1.. {
        line.clear();
        if reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        copy_line(&line, log, settings).map_err(|error| {
            RpcError::invalid(format!(
                "line {number}: {error:#}; nothing was imported. It takes what `agentctl export` prints"
            ))
        })?;
        unsaved += line.len();
        if unsaved > MAX_UNSAVED_BYTES {
            Handle::current().block_on(log.sync(log.last_seq()))?;
            unsaved = 0;
        }
    }
    let header = log.header();
    ensure!(header.last_started.is_some(), RpcError::invalid("there is no turn to import"));
    for (turn, _) in header.open_turns {
        let error = "the conversation was exported in the middle of this turn".to_owned();
        log.append(turn, Body::TurnFinished(Outcome::new(Status::Interrupted, Some(error))))?;
    }
    Ok(())
}

fn copy_line(line: &[u8], log: &Arc<Log>, settings: &Settings) -> Result<()> {
    ensure!(line.len() < MAX_LINE_BYTES, "it is longer than {} MiB", MAX_LINE_BYTES >> 20);
    let json = str::from_utf8(line).context("it is not UTF-8")?.trim_start_matches('\u{feff}').trim();
    if json.is_empty() {
        return Ok(());
    }
    let Line { mut entry, whole_output } = serde_json::from_str(json).context("it is not an entry")?;
    let (seq, header) = (entry.seq, log.header());
    ensure!(seq == header.last_seq + 1, "entry {} is missing, or out of order", header.last_seq + 1);
    ensure!(entry.turn < TurnNumber::MAX / 2, "its turn's number is too high");
    ensure!(header.open_turns.len() <= MAX_QUEUED_TURNS + 1, "too many turns are unfinished");
    match &mut entry.body {
        Body::TurnQueued(spec) | Body::TurnStarted(spec) => *spec = settings.replace(spec),
        Body::TurnFinished(outcome) => outcome.files.clear(),
        // A provider would fetch any other address.
        Body::Attached { images, .. } => images.retain(|image| image.url.starts_with("data:")),
        Body::Reply(reply) => {
            // A provider's own state is sent as it stands, so a forged one could put anything into a request.
            reply.issuer.clear();
            let usage = reply.usage.unwrap_or_default();
            ensure!(usage.input_tokens.max(usage.output_tokens) < MAX_TOKENS, "its token counts are too high");
        }
        Body::Compaction(compaction) => {
            compaction.native.iter_mut().for_each(|native| native.issuer.clear());
            let mut named = compaction.kept.iter().map(|kept| kept.seq).chain(compaction.previous);
            ensure!(
                (1..=seq).contains(&compaction.before) && named.all(|named| (1..seq).contains(&named)),
                "the compaction names entries that do not come before it"
            );
        }
        Body::Unknown => bail!("this agentd does not know its type, and may need an upgrade"),
        _ => {}
    }
    log.append_copy(entry, whole_output.map(Into::into)).map(drop)
}

impl Settings {
    /// In every turn, since a fork takes its settings from the one that it starts at.
    fn replace(&self, spec: &mut TurnSpec) -> TurnSpec {
        TurnSpec {
            text: spec.text.take(),
            model: self.config.model.clone().unwrap_or_default(),
            workspace: self.workspace.path.clone(),
            workspace_id: self.workspace.id.clone(),
            sandbox: spec.sandbox.min(SandboxMode::Workspace),
            permits: Default::default(),
            terms: Terms { no_tools: spec.terms.no_tools, ..Terms::default() },
            equipment: Default::default(),
            max_steps: self.config.max_steps,
            env: Default::default(),
            umask: 0o077,
        }
    }
}
