//! From a model's name to a model that can be asked.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use agentd_protocol::{
    method::{Env, LoginSource},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Failure, Ledger, Model, ollama};
use crate::{
    auth::{self, Access, Logins},
    config::{Api, AuthKind, Config, Provider, Quirks, ToolSupport},
};

/// What all requests to a provider share: its login, its connections and its queue.
pub struct Models {
    pub logins: Logins,
    pub ledger: Arc<Ledger>,
    server: Arc<ollama::Server>,
    /// By provider and size, so that a changed setting gets a new queue.
    slots: Mutex<HashMap<(String, usize), Arc<Semaphore>>>,
}

impl Models {
    pub fn new(paths: &Paths) -> Self {
        Self {
            logins: Logins::new(paths),
            ledger: Ledger::new(paths).into(),
            server: ollama::Server::new(paths).into(),
            slots: Mutex::default(),
        }
    }

    /// `model` is `PROVIDER/MODEL`, and `env` holds the variables of the client that wants it.
    pub async fn connect(&self, config: &Config, model: &str, env: &Env) -> Result<Model> {
        let (provider, name) = config.split_model(model)?;
        let mut model = self.reach(provider, env)?;
        model.select(name).await.map_err(RpcError::from)?;
        Ok(model)
    }

    /// A built-in provider that the user has never touched is not contacted.
    pub fn providers_in_use<'a>(&self, config: &'a Config, env: &Env) -> Vec<&'a Provider> {
        let is_in_use = |provider: &&Provider| match self.logins.info(provider, env).login {
            LoginSource::Missing => config.is_default(provider),
            LoginSource::NotNeeded => config.is_default(provider) || provider.is_configured,
            _ => true,
        };
        config.providers.values().filter(is_in_use).collect()
    }

    /// A provider by its login, with no model selected yet.
    pub fn reach(&self, provider: &Provider, env: &Env) -> Result<Model> {
        self.reach_by(provider, self.logins.access(provider, env)?.require(provider)?)
    }

    pub fn reach_by(&self, provider: &Provider, access: Access) -> Result<Model> {
        if provider.signs_in_by(AuthKind::Yandex) && access.folder.is_none() {
            let (name, way_in) = (&provider.name, auth::how_to_log_in(&provider.name));
            bail!(RpcError::login_needed(format!(
                "`{name}` needs the folder that pays: export YC_FOLDER_ID, or {way_in}"
            )));
        }
        let size = provider.max_concurrent_requests.map_or(Semaphore::MAX_PERMITS, |limit| limit.get().into());
        let slots = self
            .slots
            .lock()
            .entry((provider.name.clone(), size))
            .or_insert_with(|| Semaphore::new(size).into())
            .clone();
        Ok(Model {
            client: access.route.client(&provider.base_url)?,
            server: provider.has_private_server().then(|| self.server.clone()),
            provider: provider.clone(),
            name: String::new(),
            issuer: String::new(),
            encoding: 0,
            quirks: Quirks::default(),
            key: None,
            ledger: self.ledger.clone(),
            access,
            slots,
        })
    }
}

impl Model {
    pub async fn select(&mut self, name: &str) -> Result<(), Failure> {
        let provider = &self.provider;
        let endpoint = blake3::hash(format!("{:?} {}", provider.api, provider.public_url()).as_bytes());
        self.issuer = format!("{}/{name}#{}", provider.name, &endpoint.to_hex()[..8]);
        self.name = name.to_owned();
        let mut quirks = provider.quirks(name);
        let mut has_tools = true;
        if provider.api == Api::Ollama {
            let abilities = self.abilities(name).await.map_err(|failure| self.explain(failure))?;
            self.provider.set_context_window(name, abilities.window);
            has_tools = abilities.has_tools;
            quirks.images &= abilities.sees_images;
            quirks.reasoning_effort &= abilities.thinks;
        } else if quirks.tools == ToolSupport::Detect {
            has_tools = self.discover_tool_support().await?;
        }
        if let ToolSupport::Native | ToolSupport::Detect = quirks.tools {
            quirks.tools = if has_tools { ToolSupport::Native } else { ToolSupport::Prompt };
        }
        self.set_quirks(quirks);
        Ok(())
    }

    /// For a program behind a gateway key. Its usage counts apart, and a tool named `shell` is its own.
    pub fn for_key(mut self, key: &str) -> Self {
        self.key = Some(key.to_owned());
        self.set_quirks(Quirks { native_shell: false, ..self.quirks.clone() });
        self
    }

    pub fn set_quirks(&mut self, quirks: Quirks) {
        self.encoding = BuildHasherDefault::<DefaultHasher>::new().hash_one((&self.issuer, &quirks));
        self.quirks = quirks;
    }
}
