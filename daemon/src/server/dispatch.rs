//! What each method does.

use std::{env, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Instant};

use agentd_protocol::{PROTOCOL_VERSION, method::*, paths::Paths, rpc::RpcError};
use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};
use tokio_util::sync::CancellationToken;

use super::connection::Client;
use crate::{
    auth::Logins,
    config::Config,
    conversation::{Follower, Registry, Services},
    store::Store,
};

/// A page of entries ends once it is this large.
const PAGE_BYTES: usize = 1 << 20;

pub struct Api {
    pub store: Store,
    /// Cancelled when the last entry is on disk and the daemon is about to exit.
    pub closing: CancellationToken,
    registry: Arc<Registry>,
    logins: Arc<Logins>,
    paths: Paths,
    stop: CancellationToken,
    suspend: CancellationToken,
    started: Instant,
    /// The program's path and inode at the start.
    program: Option<(PathBuf, u64)>,
}

impl Api {
    pub fn new(registry: Arc<Registry>, services: &Services, store: Store) -> Self {
        Self {
            store,
            closing: CancellationToken::new(),
            registry,
            logins: services.logins.clone(),
            paths: services.paths.clone(),
            stop: services.stop.clone(),
            suspend: services.suspend.clone(),
            started: Instant::now(),
            program: env::current_exe().ok().and_then(|path| Some((path.clone(), path.metadata().ok()?.ino()))),
        }
    }

    /// Answers a request, and returns the conversation whose events are to follow the answer.
    pub async fn handle(
        &self,
        client: &Client,
        id: &Value,
        method: &str,
        params: Option<Box<RawValue>>,
    ) -> Option<(String, Follower)> {
        let mut following = None;
        macro_rules! route {
            ($($method:ty => $request:pat => $answer:expr,)*) => {
                match method {
                    $(<$method>::NAME => {
                        let answer = async {
                            let $request: $method = parse_params({ params }.as_deref())?;
                            anyhow::Ok::<<$method as Method>::Result>($answer)
                        };
                        client.respond(id, &answer.await.map_err(|error| to_rpc_error(&error))).await;
                    })*
                    _ => client.respond::<()>(id, &Err(RpcError::new(RpcError::UNKNOWN_METHOD, format!("there is no method `{method}`")))).await,
                }
            };
        }
        route! {
            DaemonStatus => _ => self.info(),
            Stop => request => {
                if request.restart { self.suspend.cancel() } else { self.stop.cancel() }
                self.info()
            },
            Submit => request => {
                let follows = request.follow;
                let (conversation, receipt) = self.registry.submit(request).await?;
                following = follows.then(|| (receipt.conversation.clone(), Follower::new(conversation, receipt.seq, client.is_person)));
                receipt
            },
            Follow => request => {
                let conversation = self.registry.get(&request.conversation)?;
                let receipt = conversation.current_turn()?;
                following = Some((request.conversation, Follower::new(conversation, request.from.unwrap_or(receipt.seq), client.is_person)));
                receipt
            },
            Cancel => request => Cancelled { turns: self.registry.get(&request.conversation)?.cancel(request.turn).await? },
            List => _ => self.registry.list().await?,
            Read => request => self.read(&request).await?,
            Fork => request => self.registry.fork(&request.conversation, request.name.as_deref(), request.at).await?,
            Remove => request => self.registry.remove(&request.conversation).await.map(|()| Done {})?,
            SetKey => request => self.set_key(request).await?,
            LoginStatus => request => self.login_status(&request.env)?,
        }
        following
    }

    pub fn info(&self) -> DaemonInfo {
        DaemonInfo {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            protocol: PROTOCOL_VERSION,
            socket: self.paths.socket(),
            uptime_secs: self.started.elapsed().as_secs(),
            running_turns: self.registry.running_turns(),
            outdated: self
                .program
                .as_ref()
                .is_some_and(|(path, inode)| path.metadata().is_ok_and(|now| now.ino() != *inode)),
        }
    }

    async fn read(&self, request: &Read) -> Result<Page> {
        let log = self.registry.get(&request.conversation)?.log.clone();
        let from = request.from.unwrap_or(1).max(1);
        tokio::task::spawn_blocking(move || {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let last = *log.watch_saved().borrow();
            for seq in from..=last {
                let json = log.json(seq);
                // A damaged entry fails only the page that starts with it.
                if bytes > PAGE_BYTES || (json.is_err() && seq > from) {
                    return Ok(Page { entries, next: Some(seq) });
                }
                let json = json?;
                bytes += json.len();
                entries.push(serde_json::from_slice(&json)?);
            }
            Ok(Page { entries, next: None })
        })
        .await?
    }

    async fn set_key(&self, request: SetKey) -> Result<Done> {
        let (config, logins) = (Config::load(&self.paths)?, self.logins.clone());
        tokio::task::spawn_blocking(move || {
            logins.set_key(config.provider(&request.provider)?, &request.key, &request.env)
        })
        .await??;
        Ok(Done {})
    }

    fn login_status(&self, env: &Env) -> Result<Providers> {
        let config = Config::load(&self.paths)?;
        let providers = config.providers.values().map(|provider| ProviderInfo {
            name: provider.name.clone(),
            base_url: provider.public_url(),
            login: self.logins.access(provider, env).map_or(LoginSource::Missing, |access| access.source),
        });
        Ok(Providers { providers: providers.collect(), config: config.path, model: config.model })
    }
}

pub fn parse_params<T: DeserializeOwned>(params: Option<&RawValue>) -> Result<T, RpcError> {
    serde_json::from_str(params.map_or("{}", RawValue::get))
        .map_err(|error| RpcError::new(RpcError::INVALID_PARAMS, format!("invalid params: {error}")))
}

pub fn to_rpc_error(error: &anyhow::Error) -> RpcError {
    let code =
        error.chain().find_map(|cause| cause.downcast_ref::<RpcError>()).map_or(RpcError::FAILED, |cause| cause.code);
    RpcError::new(code, format!("{error:#}"))
}
