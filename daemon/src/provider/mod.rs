//! Talking to models: one request, whatever the dialect, with its retries.

mod adapt;
mod chat;
mod dialect;
mod discovery;
mod failure;
mod gigachat;
mod guided;
mod ledger;
mod listing;
mod messages;
mod models;
mod observer;
mod ollama;
mod prompt;
mod relay;
mod repair;
pub mod responses;
mod schema;
mod transport;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use agentd_protocol::{
    entry::{Content, Repair, Reply},
    method::{LoginSource, RequestKind},
};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use reqwest::{Client, RequestBuilder, header};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

pub use self::{
    adapt::without_tags,
    failure::{Failure, Kind},
    ledger::Ledger,
    models::Models,
    observer::Observer,
    ollama::Import,
    prompt::{Item, Message, Primer, Prompt, Tools},
    schema::Schema,
};
use self::{
    dialect::{Decoder, Dialect, Flow},
    observer::Bursts,
    repair::Mender,
};
use crate::{
    auth::{self, Access},
    config::{Api, Provider, Quirks, TextCalls, ToolSupport},
};

const MAX_PROOF_TOKENS: u64 = 16;

/// One model of one provider, ready to be asked.
pub struct Model {
    pub provider: Provider,
    pub name: String,
    /// Marks the replies whose opaque state this model can read.
    pub issuer: String,
    pub access: Access,
    /// Changed only by `set_quirks`.
    pub quirks: Quirks,
    /// Stands for the issuer and the quirks: all that an item's encoded form depends on.
    encoding: u64,
    /// The gateway key that asks.
    key: Option<String>,
    ledger: Arc<Ledger>,
    client: Client,
    /// The Ollama that the daemon runs for it, if any.
    server: Option<Arc<ollama::Server>>,
    /// One for each request that the provider takes at a time.
    slots: Arc<Semaphore>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Step,
    Compaction,
}

impl Model {
    /// False for a model that can only chat. It is sent no tools, whatever the prompt offers.
    pub fn has_tools(&self) -> bool {
        self.quirks.tools != ToolSupport::None
    }

    pub fn sees_images(&self) -> bool {
        self.quirks.images
    }

    /// Most servers enforce a schema with a grammar that leaves no room for a tool call.
    pub fn calls_under_a_schema(&self) -> bool {
        self.is_guided() || matches!(self.provider.api, Api::Responses | Api::Messages)
    }

    pub fn is_guided(&self) -> bool {
        self.quirks.tools == ToolSupport::Guided
    }

    /// Whether its turns get the set-up for small models.
    pub fn is_lean(&self) -> bool {
        self.is_guided() && self.quirks.lean
    }

    /// Whether the model is known to need more than a request in its own dialect, passed on as it came.
    pub fn repairs_apply(&self) -> bool {
        let quirks = &self.quirks;
        let rewrites =
            [quirks.tool_namespace, quirks.short_call_ids, quirks.plain_instructions, quirks.alternate_roles];
        let adds = [quirks.echo_reasoning, quirks.thought_signatures, quirks.starts_thinking];
        quirks.tools != ToolSupport::Native
            || quirks.text_calls == TextCalls::Fenced
            || rewrites.contains(&true)
            || adds.contains(&true)
    }

    /// Gets a whole reply, retrying what is worth retrying.
    pub async fn ask(&self, prompt: &Prompt, purpose: Purpose, observer: &mut dyn Observer) -> Result<Reply, Failure> {
        let mut retries = 0;
        loop {
            let asked = self.ask_once(prompt, purpose, &mut Bursts::new(observer)).await;
            match asked {
                Ok(reply) => return Ok(reply),
                Err(failure) => self.wait_to_retry(failure, &mut retries, observer).await?,
            }
        }
    }

    /// One request: fitted to the model's quirks on the way out, and repaired on the way back.
    pub async fn ask_once(
        &self,
        prompt: &Prompt,
        purpose: Purpose,
        observer: &mut dyn Observer,
    ) -> Result<Reply, Failure> {
        let (dialect, (adapted, repairs)) = (self.dialect(), adapt::adapt(&self.quirks, prompt));
        let request = self.post(dialect.path(), dialect.request(self, &adapted).into(), purpose);
        let (mut booking, mut mender) = (self.book(), Mender::new(&self.quirks, prompt, observer));
        let mut decoder = dialect.decoder();
        let mut reader = None;
        let listener: &mut dyn Observer = match adapt::is_guided(&self.quirks, prompt) {
            true => reader.insert(guided::Reader::new(prompt, &mut mender)),
            false => &mut mender,
        };
        let streamed = self.stream(dialect.with_headers(request, prompt), &mut *decoder, listener).await;
        let usage = decoder.usage();
        booking.usage = usage.unwrap_or_default();
        let runaway = reader.as_ref().and_then(guided::Reader::runaway);
        let finish = |()| runaway.map_or_else(|| decoder.finish(), Ok);
        let reply = streamed.and_then(finish).map_err(|failure| self.explain(failure))?;
        let mut reply = Reply { issuer: self.issuer.clone(), repairs, usage, ..reply };
        dialect.amend(self, &adapted, &mut reply);
        if let Some(reader) = reader {
            reader.finish(&mut reply);
        }
        mender.finish(&mut reply);
        make_call_ids_unique(&mut reply, prompt);

        if reply.cut.is_none() && reply.calls().next().is_none() && reply.text().trim().is_empty() {
            return Err(self.explain(Failure::empty_reply()));
        }
        booking.kind = if purpose == Purpose::Step { RequestKind::Step } else { RequestKind::Summary };
        Ok(reply)
    }

    /// Asks for one word, which proves the login and the model's name.
    pub async fn prove(&self) -> Result<(), Failure> {
        let mut prompt = Prompt::new("Answer in one word.", [Message::User("Say OK.".into())], "login");
        if self.is_self_hosted() {
            // Left to itself, a small model can answer at great length.
            Arc::make_mut(&mut prompt.options).max_output_tokens = Some(MAX_PROOF_TOKENS);
        }
        self.ask(&prompt, Purpose::Step, &mut ()).await.map(drop)
    }

    /// Has the provider compact the prompt. The reply holds the opaque items that stand for it.
    pub async fn compact(&self, prompt: &Prompt) -> Result<Reply, Failure> {
        let body = Bytes::from(responses::compact_request(self, &adapt::adapt(&self.quirks, prompt).0));
        let attempt = async || {
            let _slot = self.slots.acquire().await;
            let mut booking = self.book();
            let response = self.json(self.post("responses/compact", body.clone(), Purpose::Compaction)).await?;
            let reply = responses::decode_compacted(&response)?;
            (booking.kind, booking.usage) = (RequestKind::Summary, reply.usage.unwrap_or_default());
            Ok(reply)
        };
        let mut retries = 0;
        loop {
            match attempt().await {
                Ok(reply) => return Ok(Reply { issuer: self.issuer.clone(), ..reply }),
                Err(failure) => self.wait_to_retry(self.explain(failure), &mut retries, &mut ()).await?,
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
        let Some(delay) = failure.retry_delay(*retries).filter(|_| *retries < self.provider.max_retries) else {
            return Err(failure);
        };
        tracing::warn!(model = self.issuer, "retrying in {delay:?}: {failure}");
        observer.retry(&failure, delay);
        *retries += 1;
        sleep(delay).await;
        Ok(())
    }

    /// Hands the decoder the events of the request's stream, until one of the two ends.
    async fn stream(
        &self,
        request: RequestBuilder,
        decoder: &mut dyn Decoder,
        observer: &mut dyn Observer,
    ) -> Result<(), Failure> {
        let slot = self.slots.clone().acquire_owned().await;
        let _server = self.lease_server().await?;
        let mut events = self.events(request).await?;
        let mut idle_since = None;
        loop {
            // Most events are in the buffer already, and need neither a timer nor the clock.
            let next = match events.next().now_or_never() {
                Some(next) => next,
                None => {
                    observer.pause();
                    self.unless_idle_since(*idle_since.get_or_insert_with(Instant::now), events.next()).await?
                }
            };
            let Some(data) = next.transpose()? else { return Ok(()) };
            let flow = decoder.event(&data, observer)?;
            observer.event(&data);
            if observer.has_had_enough() {
                return Ok(());
            }
            match flow {
                Flow::More => idle_since = None,
                Flow::Idle => {}
                Flow::Done => {
                    // Reading to the end lets the connection be used again, and until then the provider counts it.
                    tokio::spawn(async move { (timeout(Duration::from_secs(1), events.count()).await, slot) });
                    return Ok(());
                }
            }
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

    /// Names the provider and the way out.
    fn explain(&self, failure: Failure) -> Failure {
        let name = &self.provider.name;
        let advice = match (&failure.kind, &self.access.source) {
            (Kind::Login, LoginSource::Environment { variable }) => {
                format!("; check ${variable}, or {}", auth::how_to_log_in(name))
            }
            (Kind::Login, _) => format!("; {}", auth::how_to_log_in(name)),
            (Kind::Transient { .. }, _) if self.provider.api == Api::Ollama => self.ollama_advice(),
            _ => String::new(),
        };
        Failure { message: format!("{name}: {}{advice}", self.access.redact(&failure.message)), ..failure }
    }

    /// Yandex names a model by the folder that pays for it.
    fn wire_name(&self) -> String {
        match &self.access.folder {
            Some(folder) if !self.name.contains("://") => format!("gpt://{folder}/{}", self.name),
            _ => self.name.clone(),
        }
    }

    fn dialect(&self) -> &'static dyn Dialect {
        match self.provider.api {
            Api::Responses => &responses::Responses,
            Api::Chat => &chat::Chat,
            Api::Messages => &messages::Messages,
            Api::Gigachat => &gigachat::Gigachat,
            Api::Ollama => &ollama::Ollama,
        }
    }
}

/// Some servers give no ids, or the same one every time.
fn make_call_ids_unique(reply: &mut Reply, prompt: &Prompt) {
    let is_used = |id: &str| {
        prompt.items.iter().any(|item| matches!(&item.message, Message::Result { call_id, .. } if call_id == id))
    };
    let mut taken = HashSet::new();
    for part in &mut reply.parts {
        if let Content::Call(call) = &mut part.content
            && (call.id.is_empty() || is_used(&call.id) || !taken.insert(call.id.clone()))
        {
            reply.repairs.extend((!call.id.is_empty()).then_some(Repair::CallIds));
            // Nine letters or digits, as the strictest provider demands.
            call.id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        }
    }
}
