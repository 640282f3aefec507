//! From what a client submits to the settings of a turn.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use agentd_protocol::{
    entry::{Body, Status, TurnSpec},
    method::{Submit, Target},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, bail};

use super::{policy, terms};
use crate::{config::Config, sandbox, store::Log};

const DEFAULT_UMASK: u32 = 0o022;

/// The workspace that a request asks for, whatever its conversation had before.
pub struct Workspace {
    pub path: Option<PathBuf>,
    pub id: Option<String>,
    notice: Option<String>,
}

impl Workspace {
    pub fn of(named: Option<&Path>, cwd: Option<&Path>, paths: &Paths) -> Result<Self> {
        let Some(asked) = named.or(cwd) else { return Ok(Self::at(None)) };
        let problem = |problem: &dyn std::fmt::Display| {
            RpcError::invalid(format!("cannot work in {}: {problem}", asked.display()))
        };
        let path = asked.canonicalize().map_err(|error| problem(&error))?;
        if !asked.is_absolute() || !path.is_dir() {
            bail!(problem(&"it must be a folder, by its absolute path"));
        }
        let home = paths.user_home.as_ref().and_then(|home| home.canonicalize().ok()).unwrap_or_else(|| "/".into());
        if named.is_none() && home.starts_with(&path) {
            let notice = format!(
                "commands work in the conversation's own folder: {} is a workspace only when named with -C",
                path.display()
            );
            return Ok(Self { notice: Some(notice), ..Self::at(None) });
        }
        Ok(Self::at(Some(path)))
    }

    fn at(path: Option<PathBuf>) -> Self {
        Self { id: path.as_deref().and_then(identity), path, notice: None }
    }
}

/// An inode's number is used again, but not with the same time of birth.
fn identity(folder: &Path) -> Option<String> {
    let metadata = folder.metadata().ok()?;
    Some(format!("{:x}-{:x}", metadata.ino(), metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos()))
}

/// The turn's settings and, if its workspace may surprise the user, a notice.
pub fn resolve(
    request: &mut Submit,
    asked: Workspace,
    log: &Log,
    config: &Config,
) -> Result<(TurnSpec, Option<String>)> {
    let header = log.header();
    let workspace = match header.workspace {
        _ if header.turns == 0 || request.workspace.is_some() || request.target == Target::Latest => asked,
        // A link in its place counts as gone: a command in the folder above may have put it there.
        Some(old) if old.canonicalize().ok().as_ref() != Some(&old) => {
            let moved = asked
                .path
                .as_ref()
                .map(|new| format!("{} is gone, so the workspace is now {}", old.display(), new.display()));
            Workspace { notice: moved.or(asked.notice), ..asked }
        }
        kept => Workspace::at(kept),
    };

    let model = [request.model.take(), Some(header.model), config.model.clone()]
        .into_iter()
        .flatten()
        .find(|model| !model.is_empty());
    let model = model.ok_or_else(|| {
        RpcError::login_needed(format!(
            "no model is chosen: run `agentctl login`, pass -m PROVIDER/MODEL, or put model = \"PROVIDER/MODEL\" in {}",
            config.path.display()
        ))
    })?;
    config.split_model(&model)?;
    config.compaction.model.as_deref().map(|model| config.split_model(model)).transpose()?;
    policy::turn_hosts(&request.permits)?;
    terms::check(&request.terms)?;

    let mut sandbox = config.sandbox(workspace.path.as_deref()).mode.unwrap_or_default();
    match &request.text {
        Some(text) if text.trim().is_empty() => bail!(RpcError::invalid("the message is empty")),
        Some(_) => {}
        // A flag that widened the sandbox has lasted its one turn, but one that narrowed it still holds.
        None => {
            let unfinished = unfinished_turn(log)?;
            sandbox = sandbox.min(unfinished.sandbox);
            request.terms.no_tools |= unfinished.terms.no_tools;
            request.terms.schema = request.terms.schema.take().or(unfinished.terms.schema);
        }
    }
    let spec = TurnSpec {
        text: request.text.take(),
        model,
        workspace: workspace.path,
        workspace_id: workspace.id,
        sandbox: request.sandbox.unwrap_or(sandbox),
        permits: request.permits.clone(),
        terms: request.terms.clone(),
        equipment: Default::default(),
        max_steps: request.max_steps.unwrap_or(config.max_steps),
        env: sandbox::allowed_variables(&request.env),
        umask: request.umask.unwrap_or(DEFAULT_UMASK),
    };
    Ok((spec, workspace.notice))
}

fn unfinished_turn(log: &Log) -> Result<TurnSpec> {
    let (header, name) = (log.header(), log.name());
    if !header.open_turns.is_empty() {
        bail!(RpcError::invalid(format!("`{name}` is running: `agentctl attach {name}` follows it")));
    }
    let unfinished = header.last_started.filter(|_| header.last_status != Some(Status::Completed.to_string()));
    match unfinished.map(|(_, seq)| log.entry(seq)).transpose()?.map(|entry| entry.body) {
        Some(Body::TurnStarted(spec)) => Ok(spec),
        _ => bail!(RpcError::invalid(format!(
            "`{name}` has no unfinished turn: `agentctl send -c {name}` starts a new one"
        ))),
    }
}
