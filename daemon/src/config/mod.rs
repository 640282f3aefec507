//! `config.toml`, which is read anew for every turn.

mod provider;

use std::{
    collections::BTreeMap,
    fs,
    num::NonZeroU32,
    ops::Range,
    path::{Path, PathBuf},
};

use agentd_protocol::{entry::SandboxMode, paths::Paths, rpc::RpcError};
use serde::Deserialize;
use toml::Spanned;

use self::provider::ProviderTable;
pub use self::provider::{Api, AuthKind, Provider};
use crate::{files, text};

const DEFAULT_MAX_STEPS: u32 = 250;

pub struct Config {
    pub path: PathBuf,
    pub model: Option<String>,
    pub max_steps: u32,
    pub providers: BTreeMap<String, Provider>,
    pub compaction: Compaction,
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
    sandbox: Sandbox,
    #[serde(default)]
    projects: BTreeMap<PathBuf, Project>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Compaction {
    /// Past this size, a summary is requested in the background.
    pub threshold: Option<Size>,
    /// No request is larger than this.
    pub limit: Size,
}

/// A fraction of the usable window, or a number of tokens.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Size(f64);

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub mode: Option<SandboxMode>,
    /// The client's variables that commands get beyond the built-in list.
    pub env: Vec<String>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// The `bwrap` program, where it is not in a system folder.
    pub bubblewrap: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Project {
    sandbox: Sandbox,
}

/// A mistake in the file: where, under which key, and what.
struct Mistake(Option<Range<usize>>, String, String);

impl Config {
    pub fn load(paths: &Paths) -> Result<Self, RpcError> {
        let path = paths.config_file();
        let bytes = files::if_present(fs::read(&path))
            .map_err(|error| RpcError::invalid(format!("cannot read {}: {error}", path.display())))?;
        let text = text::decode_file(&bytes.unwrap_or_default());
        // toml's own report quotes the line, which may hold a key that was put there by mistake.
        Self::parse(&text, paths).map_err(|Mistake(span, key, problem)| {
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

    fn provider_names(&self) -> String {
        self.providers.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }

    /// `[sandbox]` with the tables of the projects that hold this workspace laid over it, and with
    /// absolute paths.
    pub fn sandbox(&self, workspace: Option<&Path>) -> Sandbox {
        let home = self.user_home.as_deref();
        let config_dir = self.path.parent().unwrap_or(&self.path);
        let mut tables = vec![(config_dir.to_owned(), &self.sandbox)];
        for (root, project) in &self.projects {
            if let Ok(root) = resolve_path(root, config_dir, home).canonicalize()
                && workspace.is_some_and(|workspace| workspace.starts_with(&root))
            {
                tables.push((root, &project.sandbox));
            }
        }
        tables[1..].sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut merged = Sandbox::default();
        for (base, table) in tables {
            let resolve = |path: &PathBuf| resolve_path(path, &base, home);
            merged.mode = table.mode.or(merged.mode);
            merged.bubblewrap = table.bubblewrap.as_ref().map(resolve).or(merged.bubblewrap);
            merged.env.extend_from_slice(&table.env);
            merged.read.extend(table.read.iter().map(resolve));
            merged.write.extend(table.write.iter().map(resolve));
        }
        merged
    }
}

impl Default for Compaction {
    fn default() -> Self {
        Self { threshold: None, limit: Size(0.9) }
    }
}

impl Size {
    pub fn tokens(self, usable: u64) -> u64 {
        let tokens = if self.0 <= 1.0 { self.0 * usable as f64 } else { self.0 };
        usable.min(tokens as u64)
    }
}

impl TryFrom<f64> for Size {
    type Error = &'static str;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        // A number up to 100 is most likely meant as a percentage.
        if (value > 0.0 && value <= 1.0) || value > 100.0 {
            Ok(Self(value))
        } else {
            Err("expected a fraction such as 0.6, or a number of tokens above 100")
        }
    }
}

fn resolve_path(path: &Path, base: &Path, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}
