//! A request's way to the provider and back: the login, time limits and framing.

use std::{future::Future, io, time::Instant};

use futures_util::{StreamExt, TryStreamExt, future, stream::BoxStream};
use reqwest::{
    Request, RequestBuilder, Response, StatusCode, Url,
    header::{self, HeaderValue},
};
use serde_json::Value;
use sse_stream::SseByteStream;
use tokio::time::timeout;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{Failure, Kind, Model, dialect, ollama::Lease};
use crate::{auth::Token, config::Api, http};

/// Far above any real reply with its framing. It bounds what an endless stream can cost.
const MAX_STREAM_BYTES: usize = 256 << 20;
const MAX_JSON_BYTES: usize = 32 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;

type Events = BoxStream<'static, Result<String, Failure>>;

impl Model {
    pub(super) async fn get_json(&self, url: Url) -> Result<Value, Failure> {
        self.json(self.client.get(url)).await
    }

    pub(super) async fn json(&self, request: RequestBuilder) -> Result<Value, Failure> {
        let response = self.send(request).await?;
        let body = self.read_body(response, MAX_JSON_BYTES).await?;
        dialect::parse_value(&body).map_err(|_| Failure::unexpected("JSON", &self.access.redact(&body)))
    }

    /// The data of a stream's events. Comments and empty events are left out, as they are not progress.
    pub(super) async fn events(&self, request: RequestBuilder) -> Result<Events, Failure> {
        let is_lines = self.provider.api == Api::Ollama;
        let accepted = if is_lines { "application/x-ndjson" } else { "text/event-stream" };
        let response = self.send(request.header(header::ACCEPT, accepted)).await?;
        let content_type = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if content_type.is_some_and(|kind| kind.starts_with("application/json") || kind.starts_with("text/html")) {
            return Err(Failure::unexpected("an event stream", &self.read_error(response).await));
        }

        let mut received = 0;
        let bytes = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            received += chunk.len();
            if received > MAX_STREAM_BYTES { Err(io::Error::other("it is longer than 256 MiB")) } else { Ok(chunk) }
        });
        let events = match is_lines {
            true => FramedRead::new(StreamReader::new(bytes), LinesCodec::new()).map_err(broke_off).left_stream(),
            false => SseByteStream::new(bytes)
                .map_ok(|event| event.data.unwrap_or_default())
                .map_err(broke_off)
                .right_stream(),
        };
        Ok(events.try_filter(|data| future::ready(!data.is_empty())).boxed())
    }

    /// Sends a request with the login, and returns the response if its status is good. A token that
    /// is refused is renewed once.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let request =
            request.build().map_err(|error| Failure::new(Kind::Rejected, http::root_cause(&error.without_url())))?;
        // A gateway may answer 401 for any page outside its API, which says nothing about the token.
        let is_in_api = request.url().path().starts_with(self.provider.base_url.path());
        let spare = (is_in_api && self.access.renews()).then(|| request.try_clone()).flatten();
        let token = self.access.token(None).await?;
        let mut response = self.send_with(request, token.as_ref()).await?;
        if let Some(request) = spare.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
            response = self.send_with(request, self.access.token(token.as_ref()).await?.as_ref()).await?;
        }
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, headers) = (response.status(), response.headers().clone());
        Err(Failure::from_response(status, &headers, &self.read_error(response).await))
    }

    async fn send_with(&self, mut request: Request, token: Option<&Token>) -> Result<Response, Failure> {
        let server = self.lease_server().await?;
        if let Some(server) = &server {
            let _ = request.url_mut().set_port(Some(server.port()));
        }
        let has_version =
            [request.headers(), &self.provider.headers].iter().any(|it| it.contains_key("anthropic-version"));
        let mut request =
            RequestBuilder::from_parts(self.client.clone(), request).headers(self.provider.headers.clone());
        let is_messages = self.provider.api == Api::Messages;
        if is_messages && !has_version {
            request = request.header("anthropic-version", "2023-06-01");
        }
        request = match token {
            Some(token) if is_messages && self.access.is_api_key() => request.header("x-api-key", &token.value),
            Some(token) => request.bearer_auth(&token.value),
            None => request,
        };
        if let Some(folder) = self.access.folder.as_ref().and_then(|folder| HeaderValue::try_from(folder).ok()) {
            request = request.header("openai-project", folder.clone()).header("x-folder-id", folder);
        }
        let sent = self.unless_idle(request.send()).await?;
        Ok(sent.map_err(|error| self.access.route.unreachable(&self.provider.base_url, error))?)
    }

    /// Starts the daemon's own Ollama if this model needs it, and keeps it running.
    pub(super) async fn lease_server(&self) -> Result<Option<Lease>, Failure> {
        let Some(server) = &self.server else { return Ok(None) };
        let program = self.access.local_model().and_then(|model| model.program);
        server.lease(program, self.provider.keep_alive, &self.client).await.map(Some)
    }

    async fn read_error(&self, response: Response) -> String {
        // Before the message is shortened, which could leave half of the key in it.
        self.access.redact(&self.read_body(response, MAX_ERROR_BYTES).await.unwrap_or_default())
    }

    /// Up to about `limit`.
    async fn read_body(&self, mut response: Response, limit: usize) -> Result<String, Failure> {
        let mut body = Vec::new();
        while body.len() < limit
            && let Some(chunk) = self.unless_idle(response.chunk()).await?.map_err(broke_off)?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    async fn unless_idle<T>(&self, progress: impl Future<Output = T>) -> Result<T, Failure> {
        self.unless_idle_since(Instant::now(), progress).await
    }

    pub(super) async fn unless_idle_since<T>(
        &self,
        since: Instant,
        progress: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let limit = self.provider.idle_timeout;
        timeout(limit.saturating_sub(since.elapsed()), progress).await.map_err(|_| {
            Failure::transient(format!(
                "nothing came for {} s (a slow model needs a higher idle_timeout_secs)",
                limit.as_secs()
            ))
        })
    }
}

fn broke_off(error: impl std::error::Error + 'static) -> Failure {
    Failure::transient(format!("the reply broke off: {}", http::root_cause(&error)))
}
