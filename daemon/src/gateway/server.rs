//! The listener, the routes, and the checks that every request has to pass.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Range,
    sync::{Arc, OnceLock},
};

use agentd_protocol::rpc::RpcError;
use anyhow::Result;
use axum::{
    Router,
    extract::{FromRequestParts, Request, State},
    http::{HeaderMap, StatusCode, Uri, header, request::Parts},
    middleware::{self, Next},
    response::Response,
    routing::{get, post},
    serve::ListenerExt,
};
use tokio::{
    net::TcpSocket,
    runtime::{self, Runtime},
    task::JoinHandle,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Caller, Gateway,
    dialect::{Chat, Messages},
    error::ApiError,
    exchange, hosted, models, responses,
};

/// Below those that the system gives to outgoing connections, so the port is still free after a reboot.
const PORTS: Range<u16> = 20_000..32_000;
const PORT_ATTEMPTS: usize = 20;
const BACKLOG: u32 = 4096;

/// It stops listening when dropped.
pub struct Server {
    pub port: u16,
    stop: DropGuard,
    task: JoinHandle<std::io::Result<()>>,
}

impl Server {
    /// `listener` is non-blocking.
    pub fn start(listener: TcpListener, gateway: Arc<Gateway>) -> Result<Self> {
        let (port, stop) = (listener.local_addr()?.port(), CancellationToken::new());
        let _entered = runtime()?.enter();
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
        let serving = axum::serve(listener, routes(gateway).into_make_service());
        let task = tokio::spawn(serving.with_graceful_shutdown(stop.clone().cancelled_owned()).into_future());
        tracing::info!("the gateway listens on port {port}");
        Ok(Self { port, stop: stop.drop_guard(), task })
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub async fn close(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

/// A request passes through several tasks, and waking another core for each would take longer than its work.
/// So the gateway has one thread of its own, which hands over while it waits for the disk.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    Ok(RUNTIME.get_or_init(|| runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()).as_ref()?)
}

/// On any free port, if none is wanted.
pub fn bind(wanted: Option<u16>) -> Result<TcpListener> {
    let mut attempts = if wanted.is_some() { 1 } else { PORT_ATTEMPTS };
    loop {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, wanted.unwrap_or_else(|| fastrand::u16(PORTS))));
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        attempts -= 1;
        match socket.bind(address).and_then(|()| socket.listen(BACKLOG)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && attempts > 0 => {}
            bound => {
                let fix = "end the program that has the port, or set another `port` under [gateway]";
                let explain =
                    |error| RpcError::invalid(format!("the gateway cannot listen on {address} ({error}): {fix}"));
                return Ok(bound.map_err(explain)?.into_std()?);
            }
        }
    }
}

fn routes(gateway: Arc<Gateway>) -> Router {
    let api = Router::new()
        .route("/chat/completions", post(exchange::serve::<Chat>))
        .route("/messages", post(exchange::serve::<Messages>))
        .route("/messages/count_tokens", post(responses::count_message_tokens))
        .route("/models", get(models::list))
        .route("/models/{*name}", get(models::get))
        .merge(responses::routes())
        .merge(hosted::routes());
    let unknown =
        async |uri: Uri| ApiError::not_found(format!("there is nothing at {}: the API is under /v1", uri.path()));
    let wrong_method =
        async || ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "invalid_request", "the path takes another method");
    Router::new()
        .nest("/v1", api)
        .fallback(unknown)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(gateway, guard))
}

async fn guard(State(gateway): State<Arc<Gateway>>, mut request: Request, next: Next) -> Response {
    let is_anthropic =
        request.headers().contains_key("anthropic-version") || request.uri().path().starts_with("/v1/messages");
    match admit(gateway, request.headers()) {
        Ok(caller) => request.extensions_mut().insert(caller),
        Err(error) => return error.render(is_anthropic),
    };
    let response = next.run(request).await;
    let error = response.extensions().get::<ApiError>().map(|error| error.render(is_anthropic));
    error.unwrap_or(response)
}

fn admit(gateway: Arc<Gateway>, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    // A web page can reach loopback too, under its own name or from its own origin.
    let is_local = |address: &str| {
        let uri = address.parse::<Uri>().unwrap_or_default();
        ["127.0.0.1", "localhost", "[::1]"]
            .iter()
            .any(|name| uri.host().is_some_and(|host| host.eq_ignore_ascii_case(name)))
    };
    if !header(header::HOST.as_str()).is_some_and(is_local) || !header(header::ORIGIN.as_str()).is_none_or(is_local) {
        return Err(ApiError::forbidden("`Host` and `Origin` have to name 127.0.0.1 or localhost"));
    }
    let bearer = header("authorization").and_then(|value| value.split_once(' ')).map(|(_, key)| key);
    for secret in bearer.into_iter().chain(header("x-api-key")) {
        if let Some(key) = gateway.keys.find(secret.trim())? {
            return Ok(Caller { config: gateway.config()?, gateway, key });
        }
    }
    let advice = "the key is missing, wrong or has ended: use `agentctl exec -- CMD` or `agentctl gateway add NAME`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", advice))
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        parts
            .extensions
            .remove::<Self>()
            .inspect(|caller| caller.gateway.used.notify_one())
            .ok_or(StatusCode::UNAUTHORIZED)
    }
}
