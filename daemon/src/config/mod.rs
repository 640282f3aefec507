//! `config.toml`, which is read anew for every turn.

mod auth;
mod compaction;
mod draft;
pub mod gateway;
pub mod mcp;
mod provider;
mod quirks;
pub mod sandbox;

use std::{
    collections::BTreeMap,
    fs,
    num::NonZeroU32,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use agentd_protocol::{paths::Paths, rpc::RpcError};
use parking_lot::Mutex;
use serde::Deserialize;
use toml::Spanned;

pub use self::{
    auth::{Auth, AuthKind, Flow},
    compaction::Compaction,
    draft::Draft,
    provider::{Api, HttpUrl, Provider, Strategy, presets, public_url},
    quirks::{Quirks, TextCalls, ToolSupport, matches},
};
use self::{
    provider::ProviderTable,
    sandbox::{Project, Sandbox},
};
use crate::{files, text};

const DEFAULT_MAX_STEPS: u32 = 250;

pub struct Config {
    pub path: PathBuf,
    pub model: Option<String>,
    pub max_steps: u32,
    pub providers: BTreeMap<String, Provider>,
    pub compaction: Compaction,
    pub gateway: gateway::Gateway,
    pub mcp: mcp::Mcp,
    sandbox: Sandbox,
    projects: BTreeMap<PathBuf, Project>,
    user_home: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    model: Option<Spanned<String>>,
    max_steps: Option<NonZeroU32>,
    #[serde(default)]
    providers: BTreeMap<String, Spanned<ProviderTable>>,
    #[serde(default)]
    compaction: Compaction,
    #[serde(default)]
    gateway: gateway::Gateway,
    #[serde(default)]
    mcp: mcp::Mcp,
    #[serde(default)]
    sandbox: Sandbox,
    #[serde(default)]
    projects: BTreeMap<PathBuf, Project>,
}

/// The config as it was last read, since parsing it takes longer than the rest of a request.
#[derive(Default)]
pub struct Cache(Mutex<Option<(String, Arc<Config>)>>);

/// A mistake in the file: where, under which key, and what.
struct Mistake(Option<Range<usize>>, String, String);

impl Cache {
    pub fn load(&self, paths: &Paths) -> Result<Arc<Config>, RpcError> {
        let text = read(paths)?;
        match &mut *self.0.lock() {
            Some((known, config)) if *known == text => Ok(config.clone()),
            stale => {
                let config = Config::from_text(&text, paths)?.into();
                Ok(stale.insert((text, config)).1.clone())
            }
        }
    }
}

impl Config {
    pub fn load(paths: &Paths) -> Result<Self, RpcError> {
        Self::from_text(&read(paths)?, paths)
    }

    fn from_text(text: &str, paths: &Paths) -> Result<Self, RpcError> {
        let path = paths.config_file();
        // toml's own report quotes the line, which may hold a key that was put there by mistake.
        Self::parse(text, paths).map_err(|Mistake(span, key, problem)| {
            let start = text.floor_char_boundary(span.map_or(0, |span| span.start));
            let line = text[..start].matches('\n').count();
            let key = match key.as_str() {
                "" | "." => {
                    text.lines().nth(line).and_then(|line| line.split_once('=')).map_or("", |(key, _)| key.trim())
                }
                key => key,
            };
            let key = if key.is_empty() { String::new() } else { format!("`{key}`: ") };
            RpcError::invalid(format!("{}:{}: {key}{problem}", path.display(), line + 1))
        })
    }

    fn parse(text: &str, paths: &Paths) -> Result<Self, Mistake> {
        let mistake = |error: &toml::de::Error, key: String| Mistake(error.span(), key, error.message().to_owned());
        let document = toml::Deserializer::parse(text).map_err(|error| mistake(&error, String::new()))?;
        let file: ConfigFile = serde_path_to_error::deserialize(document).map_err(|error| {
            let key = error.path().to_string().replace(".$__serde_spanned_private_value", "");
            mistake(error.inner(), key)
        })?;

        let mut providers = provider::presets().clone();
        for (name, table) in file.providers {
            let span = table.span();
            let provider = table
                .into_inner()
                .resolve(&name, provider::presets(), paths)
                .map_err(|problem| Mistake(Some(span), format!("providers.{name}"), problem))?;
            providers.insert(name, provider);
        }
        let config = Self {
            path: paths.config_file(),
            model: file.model.as_ref().map(ToString::to_string),
            max_steps: file.max_steps.map_or(DEFAULT_MAX_STEPS, NonZeroU32::get),
            providers,
            compaction: file.compaction,
            gateway: file.gateway,
            mcp: file.mcp,
            sandbox: file.sandbox,
            projects: file.projects,
            user_home: paths.user_home.clone(),
        };
        if let Some(model) = file.model {
            config
                .split_model(model.get_ref())
                .map_err(|error| Mistake(Some(model.span()), "model".into(), error.message))?;
        }
        Ok(config)
    }

    /// The provider and the model's own name in `PROVIDER/MODEL`.
    pub fn split_model<'a>(&self, model: &'a str) -> Result<(&Provider, &'a str), RpcError> {
        match model.split_once('/') {
            Some((provider, name)) if !name.is_empty() => Ok((self.provider(provider)?, name)),
            _ => Err(RpcError::invalid(format!(
                "write the model `{model}` as PROVIDER/MODEL; the providers are {}",
                self.provider_names()
            ))),
        }
    }

    pub fn provider(&self, name: &str) -> Result<&Provider, RpcError> {
        self.providers.get(name).ok_or_else(|| {
            RpcError::invalid(format!(
                "there is no provider `{name}`: use one of {}, or add a [providers.{name}] table to {}",
                self.provider_names(),
                self.path.display()
            ))
        })
    }

    /// Whether the default model is one of this provider's.
    pub fn is_default(&self, provider: &Provider) -> bool {
        self.default_model_of(provider).is_some()
    }

    pub fn default_model_of(&self, provider: &Provider) -> Option<&str> {
        self.model.as_deref()?.strip_prefix(&provider.name)?.strip_prefix('/')
    }

    fn provider_names(&self) -> String {
        self.providers.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }
}

fn read(paths: &Paths) -> Result<String, RpcError> {
    let path = paths.config_file();
    let bytes = files::if_present(fs::read(&path))
        .map_err(|error| RpcError::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(text::decode_file(&bytes.unwrap_or_default()))
}

fn resolve_path(path: &Path, base: &Path, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}
