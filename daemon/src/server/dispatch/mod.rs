//! What each method does.

mod conversations;
mod doctor;
mod equipment;
mod gateway;
mod logins;
mod models;

use std::{env, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::Instant};

use agentd_protocol::{PROTOCOL_VERSION, method::*, rpc::RpcError};
use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::connection::Client;
use crate::{
    conversation::{Follower, Registry, Services},
    gateway::Gateway,
    store::Store,
};

/// A request on its way through the handlers. The one that answers it takes `method` and `params`.
pub struct Call<'a> {
    pub client: &'a Client,
    pub id: &'a Value,
    pub method: Option<&'a str>,
    pub params: Option<Box<RawValue>>,
}

/// Answers a [`Call`] if it is for one of these methods. An answer may use `?` and `.await`.
macro_rules! route {
    ($call:ident: $($method:ty => $request:pat => $answer:expr,)*) => {$(
        if $call.method.take_if(|method| *method == <$method as Method>::NAME).is_some() {
            let params = $crate::server::dispatch::parse_params::<$method>($call.params.take().as_deref());
            let answer = async {
                let $request = params?;
                anyhow::Ok::<<$method as Method>::Result>($answer)
            };
            let answer = answer.await.map_err(|error| $crate::server::dispatch::to_rpc_error(&error));
            $call.client.respond($call.id, &answer).await;
        }
    )*};
}
use route;

pub struct Api {
    pub store: Store,
    /// Cancelled when the last entry is on disk and the daemon is about to exit.
    pub closing: CancellationToken,
    /// Counts those that are being answered.
    pub requests: TaskTracker,
    gateway: Arc<Gateway>,
    registry: Arc<Registry>,
    services: Arc<Services>,
    started: Instant,
    /// The program's path and inode at the start.
    program: Option<(PathBuf, u64)>,
}

impl Api {
    pub fn new(registry: Arc<Registry>, services: &Arc<Services>, store: Store, gateway: Arc<Gateway>) -> Self {
        Self {
            store,
            closing: CancellationToken::new(),
            requests: TaskTracker::new(),
            gateway,
            registry,
            services: services.clone(),
            started: Instant::now(),
            program: env::current_exe().ok().and_then(|path| Some((path.clone(), path.metadata().ok()?.ino()))),
        }
    }

    /// Answers a request, and returns the conversation whose events are to follow the answer.
    pub async fn handle(&self, mut call: Call<'_>) -> Option<(String, Follower)> {
        route! { call:
            DaemonStatus => _ => self.info(),
            Stop => request => {
                if request.restart { self.services.suspend.cancel() } else { self.services.stop.cancel() }
                self.info()
            },
            Doctor => request => Box::pin(self.examine(&request)).await,
        }
        self.handle_logins(&mut call).await;
        self.handle_models(&mut call).await;
        self.handle_equipment(&mut call).await;
        self.handle_gateway(&mut call).await;
        let following = self.handle_conversations(&mut call).await;
        if let Some(method) = call.method {
            let unknown = RpcError::new(RpcError::UNKNOWN_METHOD, format!("there is no method `{method}`"));
            call.client.respond::<()>(call.id, &Err(unknown)).await;
        }
        following
    }

    /// Makes way for the program that has replaced this one on disk, unless that would interrupt anything.
    pub fn hands_over(&self, info: &DaemonInfo) -> bool {
        let is_idle =
            || self.requests.is_empty() && self.services.workers.is_empty() && !self.gateway.has_running_tool();
        let hands_over = info.outdated && is_idle();
        if hands_over {
            tracing::info!("handing over to the new program");
            self.services.suspend.cancel();
        }
        hands_over
    }

    pub fn info(&self) -> DaemonInfo {
        DaemonInfo {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            protocol: PROTOCOL_VERSION,
            socket: self.services.paths.socket(),
            uptime_secs: self.started.elapsed().as_secs(),
            running_turns: self.registry.running_turns(),
            outdated: self
                .program
                .as_ref()
                .is_some_and(|(path, inode)| path.metadata().is_ok_and(|now| now.ino() != *inode)),
        }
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
