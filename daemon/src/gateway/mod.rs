//! The HTTP API on loopback, which lends the daemon's logins to other programs.
//!
//! A request in any dialect becomes a prompt for `provider`, or is passed through. Stored responses are
//! chains of items, so a request with state is a stateless one with a longer input.

mod account;
mod catalog;
mod delivery;
mod dialect;
mod draft;
mod error;
mod exchange;
mod fields;
mod hosted;
mod keys;
mod memo;
mod models;
mod narrator;
mod page;
mod responses;
mod server;

use std::{
    net::TcpListener,
    sync::Arc,
    time::{Duration, SystemTime},
};

use agentd_protocol::{
    method::{AddKey, DescribeEndpoint, Endpoint, GatewayInfo, NewKey},
    rpc::RpcError,
};
use anyhow::{Result, bail};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use self::{
    catalog::{Catalog, Shelf},
    delivery::Json,
    error::ApiError,
    keys::{Key, Keys},
    server::Server,
};
use crate::{
    config::Config,
    conversation::{Registry, Services, guest::Guest},
    provider::{Model, Prompt},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// With nothing running, a sweep only frees what has expired and is hidden already.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(60 * 60);

pub struct Gateway {
    services: Arc<Services>,
    registry: Arc<Registry>,
    keys: Keys,
    catalog: Catalog,
    server: Mutex<Option<Server>>,
    running: responses::Running,
    containers: hosted::Containers,
    /// Notified at each request and each new key.
    used: Notify,
}

/// A request's key, and what it may reach.
#[derive(Clone)]
struct Caller {
    gateway: Arc<Gateway>,
    key: Arc<Key>,
    config: Arc<Config>,
}

impl Gateway {
    /// It listens at once only if some tool has a key. A port that is taken does not stop the daemon.
    pub fn start(services: &Arc<Services>, registry: &Arc<Registry>, inherited: Option<TcpListener>) -> Arc<Self> {
        let folder = services.paths.state_dir.join("gateway");
        let gateway = Arc::new(Self {
            services: services.clone(),
            registry: registry.clone(),
            keys: Keys::new(&folder),
            catalog: Catalog::new(&folder),
            server: Mutex::default(),
            running: Default::default(),
            containers: Default::default(),
            used: Notify::new(),
        });
        if let Err(error) = inherited.map(|listener| gateway.adopt(listener)).transpose().and_then(|_| gateway.status())
        {
            tracing::error!("{error:#}");
        }
        if gateway.keys.port().is_ok_and(|port| port.is_some()) && gateway.server.lock().is_none() {
            let gateway = gateway.clone();
            tokio::spawn(async move { gateway.sweep().await.inspect_err(|error| tracing::warn!("{error:#}")) });
        }
        gateway
    }

    /// Fails if there are keys and the gateway cannot listen.
    pub fn status(self: &Arc<Self>) -> Result<GatewayInfo> {
        let keys = self.keys.live()?;
        let is_on = !keys.is_empty() || self.server.lock().is_some();
        let url = is_on.then(|| self.listen()).transpose()?;
        Ok(GatewayInfo { url, keys: keys.iter().map(|key| key.info.clone()).collect() })
    }

    pub fn add_key(self: &Arc<Self>, request: AddKey) -> Result<NewKey> {
        models::check(&*self.config()?, &request.rights)?;
        self.used.notify_one();
        Ok(NewKey { url: self.listen()?, key: self.keys.add(request)? })
    }

    pub async fn revoke_key(&self, name: &str) -> Result<()> {
        if !self.keys.revoke(|key| key.info.name == name)? {
            bail!(RpcError::invalid(format!("there is no key `{name}`: `agentctl gateway` lists them")));
        }
        self.sweep().await
    }

    pub async fn describe(self: &Arc<Self>, DescribeEndpoint { model, env }: &DescribeEndpoint) -> Result<Endpoint> {
        let config = self.config()?;
        let name = model.as_ref().or(config.model.as_ref()).ok_or_else(models::no_default)?;
        let model = Arc::new(self.services.models.connect(&config, name, env).await?);
        self.services.windows.discover(&model).await;
        let context_window = self.services.windows.get(&model);
        Ok(Endpoint { url: self.listen()?, model: name.clone(), context_window, sees_images: model.sees_images() })
    }

    /// Stops listening, and returns once the last events have gone out.
    pub async fn close(&self) {
        let server = self.server.lock().take();
        if let Some(server) = server {
            server.close().await;
        }
    }

    /// Whether a tool is running whose key depends on variables that only this process has.
    pub fn has_running_tool(&self) -> bool {
        self.keys.live().is_ok_and(|keys| keys.iter().any(|key| key.info.pid.is_some()))
    }

    fn adopt(self: &Arc<Self>, listener: TcpListener) -> Result<()> {
        listener.set_nonblocking(true)?;
        *self.server.lock() = Some(Server::start(listener, self.clone())?);
        tokio::spawn(self.clone().sweep_for_ever());
        Ok(())
    }

    /// Returns the address. It moves only when the config names another port.
    fn listen(self: &Arc<Self>) -> Result<String> {
        let mut server = self.server.lock();
        let remembered = self.keys.port()?;
        let wanted = self.config()?.gateway.port.map(u16::from).or(remembered);
        if let Some(server) = server.as_ref().filter(|server| Some(server.port) == wanted) {
            return Ok(server.url());
        }
        let started = Server::start(server::bind(wanted)?, self.clone())?;
        if Some(started.port) != remembered {
            self.keys.remember_port(started.port)?;
        }
        if server.is_none() {
            tokio::spawn(self.clone().sweep_for_ever());
        }
        Ok(server.insert(started).url())
    }

    fn config(&self) -> Result<Arc<Config>> {
        Ok(self.services.config()?)
    }

    /// Deletes what has expired, and what the keys that have ended leave behind.
    async fn sweep(&self) -> Result<()> {
        self.keys.revoke(|_| false)?;
        self.containers.stop_unused(&self.catalog).await?;
        self.catalog.sweep(|| Ok(self.keys.live()?.iter().map(|key| key.id.clone()).collect()))
    }

    async fn sweep_for_ever(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.services.released.notify_one();
            if let Err(error) = self.sweep().await {
                tracing::warn!("cannot delete the gateway's expired objects: {error:#}");
            }
            if self.services.workers.is_empty() && self.containers.is_empty() && !self.has_running_tool() {
                let _ = timeout(IDLE_SWEEP_INTERVAL, self.used.notified()).await;
            }
        }
    }
}

impl Caller {
    fn shelf(&self, kind: &'static str) -> Shelf<'_> {
        self.gateway.catalog.shelf(&self.key.id, kind)
    }

    /// Returns the API's word that it is gone, which it then is from the disk too.
    async fn delete(&self, kind: &'static str, id: &str, object: &str) -> Result<Json, ApiError> {
        self.shelf(kind).expire(id)?;
        self.gateway.sweep().await?;
        Ok(Json(json!({"id": id, "object": object, "deleted": true})))
    }

    fn guest(&self, model: &Arc<Model>, prompt: Prompt, threshold: Option<u64>) -> Guest {
        let (registry, config) = (self.gateway.registry.clone(), self.config.clone());
        Guest { registry, config, model: model.clone(), prompt, threshold }
    }
}

/// Also good as a secret.
fn new_id(prefix: &str) -> String {
    let mut bytes = [0; 20];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random generator");
    format!("{prefix}_{}", hex::encode(bytes))
}

fn now() -> u64 {
    unix_secs(SystemTime::now())
}

fn unix_secs(time: SystemTime) -> u64 {
    crate::clock::unix_millis(time) / 1000
}
