//! `[providers.NAME]` tables, and the built-in presets that they can start from.

use std::{
    collections::BTreeMap,
    num::{NonZeroU16, NonZeroU64},
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use agentd_protocol::paths::Paths;
use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Auth, AuthKind, Quirks,
    quirks::{self, QuirkTable},
    resolve_path,
};

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_MAX_RETRIES: u32 = 4;
const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(300);

/// One endpoint and account.
#[derive(Clone)]
pub struct Provider {
    pub name: String,
    /// What the picker says about it.
    pub title: Option<String>,
    /// Whether the config has a table for it.
    pub is_configured: bool,
    pub api: Api,
    pub base_url: Url,
    /// Without a table, a stored key is sent and none is asked for.
    pub auth: Option<Arc<Auth>>,
    pub idle_timeout: Duration,
    pub max_retries: u32,
    pub max_concurrent_requests: Option<NonZeroU16>,
    pub compaction: Strategy,
    pub ca_file: Option<PathBuf>,
    pub proxy: Option<String>,
    pub headers: HeaderMap,
    /// The model that `login` suggests.
    pub default_model: Option<String>,
    /// Where the models are listed, if not in the dialect's usual place.
    pub models_path: Option<String>,
    /// Ollama's `options`.
    pub options: Map<String, Value>,
    /// How long the daemon's own Ollama runs on after a request.
    pub keep_alive: Duration,
    /// By the pattern of their names. A later one wins: the preset's, then the user's, each from wide to narrow.
    models: Vec<(String, ModelTable)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    Responses,
    Chat,
    Messages,
    Gigachat,
    Ollama,
}

/// Who compacts a conversation with this provider.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    /// We do, with a readable summary from the model.
    #[default]
    Summary,
    /// The provider does, when we call `/responses/compact`.
    Endpoint,
    /// The provider does, within a step, by `context_management`.
    Inline,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ProviderTable {
    preset: Option<String>,
    title: Option<String>,
    api: Option<Api>,
    base_url: Option<HttpUrl>,
    auth: Option<Auth>,
    context_window: Option<Window>,
    idle_timeout_secs: Option<NonZeroU64>,
    max_retries: Option<u32>,
    max_concurrent_requests: Option<NonZeroU16>,
    compaction: Option<Strategy>,
    ca_file: Option<PathBuf>,
    proxy: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    default_model: Option<String>,
    models_path: Option<String>,
    #[serde(default)]
    options: Map<String, Value>,
    keep_alive_secs: Option<u64>,
    #[serde(default)]
    quirks: QuirkTable,
    #[serde(default)]
    models: BTreeMap<String, ModelTable>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ModelTable {
    context_window: Option<Window>,
    quirks: QuirkTable,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HttpUrl(pub Url);

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u64")]
struct Window(u64);

pub fn presets() -> &'static BTreeMap<String, Provider> {
    static PRESETS: LazyLock<BTreeMap<String, Provider>> = LazyLock::new(|| {
        let tables: BTreeMap<String, ProviderTable> =
            toml::from_str(include_str!("presets.toml")).expect("the presets are valid");
        let nowhere = Paths { config_dir: PathBuf::new(), state_dir: PathBuf::new(), user_home: None };
        let resolve = |(name, table): (String, ProviderTable)| {
            let provider = table.resolve(&name, &BTreeMap::new(), &nowhere).expect("the presets are complete");
            (name, Provider { is_configured: false, ..provider })
        };
        tables.into_iter().map(resolve).collect()
    });
    &PRESETS
}

impl ProviderTable {
    /// Fills in what the table leaves out from its preset: the one that it names, or its namesake.
    pub fn resolve(self, name: &str, presets: &BTreeMap<String, Provider>, paths: &Paths) -> Result<Provider, String> {
        // The name becomes a file name and the first part of a model's.
        let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_plain) {
            return Err("a provider's name holds letters, digits, `-`, `_` and `.`".into());
        }
        let preset = presets.get(self.preset.as_deref().unwrap_or(name));
        if let (Some(unknown), None) = (&self.preset, preset) {
            let known = presets.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(format!("`preset` is `{unknown}`, but the presets are {known}"));
        }
        let mut models = preset.map(|preset| preset.models.clone()).unwrap_or_default();
        let mut own = Vec::from_iter(self.models);
        own.sort_by_key(|(pattern, _)| (!pattern.contains('*'), pattern.len()));
        models.push(("*".into(), ModelTable { context_window: self.context_window, quirks: self.quirks }));
        models.extend(own);
        let mut headers = preset.map(|preset| preset.headers.clone()).unwrap_or_default();
        for (header, value) in self.headers {
            let parsed = HeaderName::try_from(&header).ok().zip(HeaderValue::try_from(value).ok());
            let (header, value) = parsed.ok_or_else(|| format!("`headers.{header}` is not a valid header"))?;
            headers.insert(header, value);
        }
        let preset_auth = preset.and_then(|preset| preset.auth.as_ref());
        let provider = Provider {
            name: name.to_owned(),
            title: self.title.or_else(|| preset?.title.clone()),
            is_configured: true,
            api: self
                .api
                .or(preset.map(|preset| preset.api))
                .ok_or("`api` is missing: add api = \"chat\", \"responses\" or \"messages\"")?,
            base_url: (self.base_url.map(|url| url.0))
                .or(preset.map(|preset| preset.base_url.clone()))
                .ok_or("`base_url` is missing: add the address that ends in /v1")?,
            auth: match self.auth {
                Some(auth) => Some(auth.over(preset_auth.map(AsRef::as_ref))?.into()),
                None => preset_auth.cloned(),
            },
            idle_timeout: (self.idle_timeout_secs.map(|secs| Duration::from_secs(secs.get())))
                .or(preset.map(|preset| preset.idle_timeout))
                .unwrap_or(DEFAULT_IDLE_TIMEOUT),
            max_retries: self.max_retries.unwrap_or(DEFAULT_MAX_RETRIES),
            ca_file: self.ca_file.map(|file| resolve_path(&file, &paths.config_dir, paths.user_home.as_deref())),
            proxy: self.proxy,
            headers,
            default_model: self.default_model.or_else(|| preset?.default_model.clone()),
            models_path: self.models_path.or_else(|| preset?.models_path.clone()),
            options: self.options,
            keep_alive: self.keep_alive_secs.map_or(DEFAULT_KEEP_ALIVE, Duration::from_secs),
            max_concurrent_requests: self.max_concurrent_requests.or_else(|| preset?.max_concurrent_requests),
            compaction: self.compaction.unwrap_or_default(),
            models,
        };
        if provider.compaction != Strategy::Summary && provider.api != Api::Responses {
            return Err("`compaction` by the provider needs api = \"responses\"".into());
        }
        if provider.signs_in_by(AuthKind::Local) && provider.api != Api::Ollama {
            return Err("a local model needs api = \"ollama\"".into());
        }
        Ok(provider)
    }
}

impl Provider {
    pub fn context_window(&self, model: &str) -> Option<u64> {
        self.tables_of(model).rev().find_map(|table| table.context_window).map(|window| window.0)
    }

    pub fn set_context_window(&mut self, model: &str, tokens: u64) {
        self.models
            .push((model.to_owned(), ModelTable { context_window: Some(Window(tokens)), ..ModelTable::default() }));
    }

    pub fn quirks(&self, model: &str) -> Quirks {
        Quirks::from_tables(self.api, self.tables_of(model).map(|table| &table.quirks))
    }

    /// Whether a table sets the quirk, rather than leaving it at its default.
    pub fn names_quirk(&self, model: &str, quirk: &str) -> bool {
        self.tables_of(model).any(|table| table.quirks.0.contains_key(quirk))
    }

    fn tables_of<'a>(&'a self, model: &'a str) -> impl DoubleEndedIterator<Item = &'a ModelTable> {
        self.models.iter().filter(|(pattern, _)| quirks::matches(pattern, model)).map(|(_, table)| table)
    }

    pub fn auth_kind(&self) -> Option<AuthKind> {
        self.auth.as_ref()?.kind
    }

    pub fn signs_in_by(&self, kind: AuthKind) -> bool {
        self.auth_kind() == Some(kind)
    }

    /// Port 0 stands for the Ollama that the daemon starts, on whichever port is free.
    pub fn has_private_server(&self) -> bool {
        self.signs_in_by(AuthKind::Local) && self.base_url.port() == Some(0)
    }

    /// The address of `path` under the base, with the base's query.
    pub fn url(&self, path: &str) -> Url {
        under(&self.base_url, path)
    }

    pub fn public_url(&self) -> String {
        public_url(&self.base_url)
    }
}

/// An address without a password or a query, either of which may hold a key.
pub fn public_url(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

fn under(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

impl HttpUrl {
    pub fn join(&self, path: &str) -> Self {
        Self(under(&self.0, path))
    }
}

impl From<HttpUrl> for String {
    fn from(url: HttpUrl) -> Self {
        url.0.into()
    }
}

impl TryFrom<String> for HttpUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or("expected an address that starts with http:// or https://")
    }
}

impl TryFrom<u64> for Window {
    type Error = &'static str;

    fn try_from(tokens: u64) -> Result<Self, Self::Error> {
        if tokens >= 1024 { Ok(Self(tokens)) } else { Err("expected a number of tokens, at least 1024") }
    }
}
