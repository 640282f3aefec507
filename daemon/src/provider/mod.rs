//! Talking to models: one request, whatever the dialect, with its retries.

mod chat;
mod dialect;
mod discovery;
mod failure;
mod gigachat;
mod listing;
mod models;
mod ollama;
mod prompt;
mod responses;
mod transport;

use std::{sync::Arc, time::Duration};

use agentd_protocol::{
    entry::{Content, Reply},
    method::{LoginSource, Source},
};
use bytes::Bytes;
use futures_util::StreamExt;
use reqwest::{Client, RequestBuilder, header};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use self::{
    dialect::{Dialect, Flow},
    transport::MAX_JSON_BYTES,
};
pub use self::{
    failure::{Failure, Kind},
    models::Models,
    ollama::Import,
    prompt::{Item, Message, Prompt, Tool},
};
use crate::{
    auth::{self, Access},
    config::{Api, Provider},
};

/// One model of one provider, ready to be asked.
pub struct Model {
    pub provider: Provider,
    pub name: String,
    /// Marks the replies whose opaque state this model can read.
    pub issuer: String,
    pub access: Access,
    has_tools: bool,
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

/// Hears how a request is going. `()` does not listen.
pub trait Observer: Send {
    fn delta(&mut self, _source: Source, _text: &str) {}

    /// The deltas so far are void, and the request is sent again after `delay`.
    fn retry(&mut self, _failure: &Failure, _delay: Duration) {}
}

impl Observer for () {}

impl Model {
    /// False for a model that can only chat. It is sent no tools, whatever the prompt offers.
    pub fn has_tools(&self) -> bool {
        self.has_tools
    }

    /// Gets a whole reply, retrying what is worth retrying.
    pub async fn ask(&self, prompt: &Prompt, purpose: Purpose, observer: &mut dyn Observer) -> Result<Reply, Failure> {
        let dialect = self.dialect();
        let body = Bytes::from(match self.has_tools {
            true => dialect.request(self, prompt),
            false => dialect.request(self, &Prompt { tools: &[], ..prompt.clone() }),
        });
        let mut retries = 0;
        loop {
            let request = dialect.with_headers(self.post(dialect.path(), body.clone(), purpose), prompt);
            match self.stream(request, observer).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => self.wait_to_retry(failure, &mut retries, observer).await?,
            }
        }
    }

    /// Asks for one word, which proves the login and the model's name.
    pub async fn prove(&self) -> Result<(), Failure> {
        let prompt = Prompt {
            instructions: Item::new(0, Message::Instructions("Answer in one word.".into())),
            tools: &[],
            items: vec![Item::new(0, Message::User("Say OK.".into()))],
            cache_key: "login".into(),
            compact_at: None,
        };
        self.ask(&prompt, Purpose::Step, &mut ()).await.map(drop)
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

    async fn stream(&self, request: RequestBuilder, observer: &mut dyn Observer) -> Result<Reply, Failure> {
        let _slot = self.slots.acquire().await;
        let _server = self.lease_server().await?;
        let mut events = self.events(request).await?;
        let mut decoder = self.dialect().decoder();
        while let Some(data) = self.unless_idle(events.next()).await?.transpose()? {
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
            Api::Gigachat => &gigachat::Gigachat,
            Api::Ollama => &ollama::Ollama,
        }
    }
}
