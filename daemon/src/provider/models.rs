//! From a model's name to a model that can be asked.

use std::{collections::HashMap, sync::Arc};

use agentd_protocol::{
    method::{Env, LoginSource},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::Model;
use crate::{
    auth::{self, Logins},
    config::Config,
    http::Clients,
};

/// What all requests to a provider share: its login, its connections and its queue.
pub struct Models {
    pub logins: Logins,
    clients: Clients,
    /// By provider and size, so that a changed setting gets a new queue.
    slots: Mutex<HashMap<(String, usize), Arc<Semaphore>>>,
}

impl Models {
    pub fn new(paths: &Paths) -> Self {
        Self { logins: Logins::new(paths), clients: Clients::default(), slots: Mutex::default() }
    }

    /// `model` is `PROVIDER/MODEL`, and `env` holds the variables of the client that wants it.
    pub async fn connect(&self, config: &Config, model: &str, env: &Env) -> Result<Model> {
        let (provider, name) = config.split_model(model)?;
        let access = self.logins.access(provider, env)?;
        if access.source == LoginSource::Missing {
            bail!(RpcError::login_needed(format!(
                "there is no login for `{}`: {}, or export {}",
                provider.name,
                auth::how_to_log_in(provider),
                auth::key_variable(provider)
            )));
        }
        let endpoint = blake3::hash(format!("{:?} {}", provider.api, provider.public_url()).as_bytes());
        let size = provider.max_concurrent_requests.map_or(Semaphore::MAX_PERMITS, |limit| limit.get().into());
        let slots = self
            .slots
            .lock()
            .entry((provider.name.clone(), size))
            .or_insert_with(|| Semaphore::new(size).into())
            .clone();
        Ok(Model {
            issuer: format!("{model}#{}", &endpoint.to_hex()[..8]),
            client: self.clients.get(provider, access.proxy.as_ref())?,
            provider: provider.clone(),
            name: name.to_owned(),
            access,
            slots,
        })
    }
}
