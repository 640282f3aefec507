//! Talking to models: one request, whatever the dialect, with its retries.

mod chat;
mod dialect;
mod discovery;
mod failure;
mod models;
mod prompt;
mod responses;

use std::{future::Future, io, sync::Arc, time::Duration};

use agentd_protocol::{
    entry::{Content, Reply},
    method::{LoginSource, Source},
};
use bytes::Bytes;
use futures_util::StreamExt;
use reqwest::{Client, RequestBuilder, Response, header};
use secrecy::ExposeSecret;
use sse_stream::SseByteStream;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use self::dialect::{Dialect, Flow};
pub use self::{
    failure::{Failure, Kind},
    models::Models,
    prompt::{Item, Message, Prompt, Tool},
};
use crate::{
    auth::{self, Access},
    config::{Api, Provider},
    http,
};

/// Far above any real reply with its framing. It bounds what an endless stream can cost.
const MAX_STREAM_BYTES: usize = 256 << 20;
const MAX_JSON_BYTES: usize = 32 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;

/// One model of one provider, ready to be asked.
pub struct Model {
    pub provider: Provider,
    pub name: String,
    /// Marks the replies whose opaque state this model can read.
    pub issuer: String,
    access: Access,
    client: Client,
    /// One for each request that the provider takes at a time.
    slots: Arc<Semaphore>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Step,
    Compaction,
}

/// Hears how a request is going. `()` does not listen.
pub trait Observer: Send {
    fn delta(&mut self, _source: Source, _text: &str) {}

    /// The deltas so far are void, and the request is sent again after `delay`.
    fn retry(&mut self, _failure: &Failure, _delay: Duration) {}
}

impl Observer for () {}

impl Model {
    /// Gets a whole reply, retrying what is worth retrying.
    pub async fn ask(&self, prompt: &Prompt, purpose: Purpose, observer: &mut dyn Observer) -> Result<Reply, Failure> {
        let body = Bytes::from(self.dialect().request(self, prompt));
        let mut retries = 0;
        loop {
            match self.stream(body.clone(), purpose, observer).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => self.wait_to_retry(failure, &mut retries, observer).await?,
            }
        }
    }

    /// Has the provider compact the prompt. The reply holds the opaque items that stand for it.
    pub async fn compact(&self, prompt: &Prompt) -> Result<Reply, Failure> {
        let body = Bytes::from(responses::compact_request(self, prompt));
        let attempt = async || {
            let _slot = self.slots.acquire().await;
            let response = self.send(self.post("responses/compact", body.clone(), Purpose::Compaction)).await?;
            responses::decode_compacted(&self.read_body(response, MAX_JSON_BYTES).await)
        };
        let mut retries = 0;
        loop {
            match attempt().await {
                Ok(reply) => return Ok(Reply { issuer: self.issuer.clone(), ..reply }),
                Err(failure) => self.wait_to_retry(failure, &mut retries, &mut ()).await?,
            }
        }
    }

    /// Returns the failure if it is final.
    async fn wait_to_retry(
        &self,
        failure: Failure,
        retries: &mut u32,
        observer: &mut dyn Observer,
    ) -> Result<(), Failure> {
        let failure = self.explain(failure);
        let Some(delay) = failure.retry_delay(*retries).filter(|_| *retries < self.provider.max_retries) else {
            return Err(failure);
        };
        tracing::warn!(model = self.issuer, "retrying in {delay:?}: {failure}");
        observer.retry(&failure, delay);
        *retries += 1;
        sleep(delay).await;
        Ok(())
    }

    async fn get_json(&self, url: reqwest::Url) -> Result<serde_json::Value, Failure> {
        let response = self.send(self.client.get(url)).await?;
        dialect::parse_event(&self.read_body(response, MAX_JSON_BYTES).await)
    }

    async fn stream(&self, body: Bytes, purpose: Purpose, observer: &mut dyn Observer) -> Result<Reply, Failure> {
        let _slot = self.slots.acquire().await;
        let dialect = self.dialect();
        let request = self.post(dialect.path(), body, purpose).header(header::ACCEPT, "text/event-stream");
        let response = self.send(request).await?;
        let content_type = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if content_type.is_some_and(|kind| kind.starts_with("application/json") || kind.starts_with("text/html")) {
            return Err(Failure::not_a_stream(&self.read_error(response).await));
        }

        let mut received = 0;
        let mut events = SseByteStream::new(response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            received += chunk.len();
            if received > MAX_STREAM_BYTES { Err(io::Error::other("it is longer than 256 MiB")) } else { Ok(chunk) }
        }));
        let mut decoder = dialect.decoder();
        loop {
            // Comments and empty events keep a connection alive, but they are not progress.
            let next_data = async {
                while let Some(event) = events.next().await {
                    match event.map(|event| event.data.filter(|data| !data.is_empty())) {
                        Ok(None) => {}
                        other => return other,
                    }
                }
                Ok(None)
            };
            let data = self.unless_idle(next_data).await?;
            let data =
                data.map_err(|error| Failure::transient(format!("the reply broke off: {}", http::root_cause(&error))))?;
            let Some(data) = data else { break };
            if decoder.event(&data, observer)? == Flow::Done {
                // Reading to the end lets the connection be used again.
                tokio::spawn(timeout(Duration::from_secs(1), events.count()));
                break;
            }
        }

        let reply = Reply { issuer: self.issuer.clone(), ..decoder.finish()? };
        let says_something = reply.parts.iter().any(|part| match &part.content {
            Content::Text { text } => !text.trim().is_empty(),
            content => matches!(content, Content::Call(_)),
        });
        if says_something || reply.cut.is_some() {
            Ok(reply)
        } else {
            Err(Failure::transient("the model's reply was empty"))
        }
    }

    fn post(&self, path: &str, body: Bytes, purpose: Purpose) -> RequestBuilder {
        let request =
            self.client.post(self.provider.url(path)).header(header::CONTENT_TYPE, "application/json").body(body);
        match purpose {
            Purpose::Step => request,
            Purpose::Compaction => request.header("x-agentd-purpose", "compaction"),
        }
    }

    /// Sends a request with the login, and returns the response if its status is good.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response, Failure> {
        if let Some(key) = &self.access.key {
            request = request.bearer_auth(key.expose_secret());
        }
        let response = self.unless_idle(request.send()).await?.map_err(|error| {
            let route = self.access.proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.public_name()));
            let address = format!("{}{}", self.provider.public_url(), route.unwrap_or_default());
            Failure::unreachable(&address, &http::root_cause(&error.without_url()))
        })?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, headers) = (response.status(), response.headers().clone());
        Err(Failure::from_response(status, &headers, &self.read_error(response).await))
    }

    async fn read_error(&self, response: Response) -> String {
        // Before the message is shortened, which could leave half of the key in it.
        self.redact(&self.read_body(response, MAX_ERROR_BYTES).await)
    }

    /// As much as comes, up to about `limit`.
    async fn read_body(&self, mut response: Response, limit: usize) -> String {
        let mut body = Vec::new();
        while body.len() < limit
            && let Ok(Ok(Some(chunk))) = self.unless_idle(response.chunk()).await
        {
            body.extend_from_slice(&chunk);
        }
        String::from_utf8_lossy(&body).into_owned()
    }

    async fn unless_idle<T>(&self, progress: impl Future<Output = T>) -> Result<T, Failure> {
        let limit = self.provider.idle_timeout;
        timeout(limit, progress).await.map_err(|_| {
            Failure::transient(format!(
                "nothing came for {} s (a slow model needs a higher idle_timeout_secs)",
                limit.as_secs()
            ))
        })
    }

    /// Names the provider and the way out.
    fn explain(&self, failure: Failure) -> Failure {
        let advice = match (&failure.kind, &self.access.source) {
            (Kind::Login, LoginSource::Environment { variable }) => {
                format!("; check ${variable}, or {}", auth::how_to_log_in(&self.provider))
            }
            (Kind::Login, _) => format!("; {}", auth::how_to_log_in(&self.provider)),
            _ => String::new(),
        };
        Failure { message: format!("{}: {}{advice}", self.provider.name, self.redact(&failure.message)), ..failure }
    }

    /// Some providers quote the key in their errors.
    fn redact(&self, text: &str) -> String {
        // Local servers are given placeholders such as `x`, which are no secret.
        match self.access.key.as_ref().map(ExposeSecret::expose_secret).filter(|key| key.len() >= 8) {
            Some(key) => text.replace(key, "[key]"),
            None => text.to_owned(),
        }
    }

    fn dialect(&self) -> &'static dyn Dialect {
        match self.provider.api {
            Api::Responses => &responses::Responses,
            Api::Chat => &chat::Chat,
        }
    }
}
