//! One request to one model: passed through where nothing stands in the way, and translated otherwise.

use std::{collections::BTreeSet, sync::Arc};

use agentd_protocol::entry::{Content, Reply, Usage};
use axum::{
    http::{HeaderMap, HeaderValue, StatusCode},
    response::Response,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Caller, account,
    delivery::Outbox,
    dialect::{Dialect, Stop, Writer},
    draft::Draft,
    error::ApiError,
    fields::{Fields, elements},
    memo,
    narrator::Narrator,
};
use crate::{
    config::{Api, TextCalls},
    provider::{Failure, Item, Kind, Message, Model, Observer, Prompt, Purpose},
    text,
};

const OMITTED_HEADER: &str = "x-agentd-omitted";
const RELAYED_HEADERS: [&str; 3] = ["anthropic-beta", "anthropic-version", "openai-beta"];
const MAX_OMITTED_NAMES: usize = 40;

pub enum Plan {
    Relay {
        request: Fields,
        headers: HeaderMap,
        /// Goes in its place if the provider cannot read the state in it.
        spare: Option<Fields>,
    },
    Translate(Prompt),
}

/// Serves Chat Completions and Messages, which have no state.
pub async fn serve<D: Dialect>(caller: Caller, headers: HeaderMap, mut request: Fields) -> Result<Response, ApiError> {
    let outbox = Outbox::new(request.or_default("stream")?);
    let model = caller.connect(request.take("model")?).await?;
    let mut writer = D::writer(&request, outbox.clone(), &model);
    let mut omitted = BTreeSet::new();
    let plan = if can_relay(&model, D::API, &request) && D::prepare_relay(&mut request, &model) {
        Plan::relay(request, &headers, &model, &mut omitted)?
    } else {
        Plan::translate(D::read(request, model.provider.api == D::API)?, &caller, &model, &mut omitted)?
    };

    let (omitted, events) = (name_omitted(&caller, &omitted), outbox.clone());
    let work = async move {
        let answered = caller.unless_ended(plan.run(&caller, &model, &mut writer, &events)).await;
        match answered {
            Ok(()) => Ok(writer.finish()),
            Err(error) => {
                if events.has_started() {
                    writer.fail(&error);
                }
                Err(error)
            }
        }
    };
    let mut response = outbox.deliver(Box::pin(work)).await?;
    response.headers_mut().extend(omitted);
    Ok(response)
}

/// Calls in the text and broken arguments are repaired for any model, unless its quirks rule them out.
pub fn can_relay(model: &Model, dialect: Api, request: &Fields) -> bool {
    let quirks = &model.quirks;
    let has_tools = !elements(request.get("tools")).is_empty();
    model.provider.api == dialect
        && !model.repairs_apply()
        && (!has_tools || quirks.text_calls == TextCalls::Off)
        && [quirks.images, quirks.structured_output, quirks.reasoning_effort, quirks.output_limit, quirks.cache_hints]
            == [true; 5]
        && quirks.default_effort.is_none()
}

/// Logs the names, and returns them as a header.
pub fn name_omitted(caller: &Caller, omitted: &BTreeSet<String>) -> HeaderMap {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');
    let names = omitted.iter().take(MAX_OMITTED_NAMES).map(|name| utf8_percent_encode(text::head(name, 64), ESCAPED));
    let names = names.map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    let mut headers = HeaderMap::new();
    if let Some(value) = HeaderValue::try_from(&names).ok().filter(|_| !names.is_empty()) {
        tracing::info!(key = caller.key.info.name, "the gateway left out {names}");
        headers.insert(OMITTED_HEADER, value);
    }
    headers
}

impl Plan {
    pub fn relay(
        mut request: Fields,
        headers: &HeaderMap,
        model: &Model,
        omitted: &mut BTreeSet<String>,
    ) -> Result<Self, ApiError> {
        account::keep_out(&request)?;
        let refused = ["temperature", "top_p", "top_k"].into_iter().filter(|_| !model.quirks.sampling);
        omitted.extend(refused.filter(|name| !request.value(name).is_null()).map(String::from));
        let features = headers.iter().filter(|(name, _)| RELAYED_HEADERS.contains(&name.as_str()));
        let headers = features.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Self::Relay { request, headers, spare: None })
    }

    pub fn translate(
        mut draft: Draft,
        caller: &Caller,
        model: &Model,
        omitted: &mut BTreeSet<String>,
    ) -> Result<Self, ApiError> {
        draft.fit(model)?;
        omitted.append(&mut draft.omitted);
        draft.into_prompt(caller).map(Self::Translate)
    }

    pub async fn run(
        self,
        caller: &Caller,
        model: &Arc<Model>,
        writer: &mut dyn Writer,
        outbox: &Outbox,
    ) -> Result<(), ApiError> {
        let mut prompt = match self {
            Self::Relay { mut request, headers, mut spare } => loop {
                match model.relay(request.0, headers.clone(), |event| writer.relay(event)).await {
                    Err(failure) if failure.kind == Kind::StaleState => request = spare.take().ok_or(failure)?,
                    relayed => return Ok(relayed?),
                }
            },
            Self::Translate(prompt) => prompt,
        };
        loop {
            let mut narrator = Narrator::new(writer, &prompt);
            let observer: &mut dyn Observer = if outbox.is_streaming() { &mut narrator } else { &mut () };
            match model.ask_once(&prompt, Purpose::Step, observer).await {
                Ok(mut reply) => {
                    let ticket = narrator.finish(&mut reply);
                    memo::keep(caller, &reply, ticket.as_deref())?;
                    writer.end(Stop::of(&reply), reply.usage.unwrap_or_else(|| estimate(&prompt, &reply)));
                    return Ok(());
                }
                Err(Failure { kind: Kind::Filter, upstream: None, .. }) => {
                    narrator.finish(&mut Reply::default());
                    writer.end(Stop::Filter, Usage::default());
                    return Ok(());
                }
                Err(failure) if failure.kind != Kind::StaleState || narrator.has_told() => return Err(failure.into()),
                Err(failure) => prompt = without_state(&prompt).ok_or(failure)?,
            }
        }
    }
}

impl Caller {
    /// Does the work, unless the key is revoked or the daemon stops first. A restart waits for it.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        let services = &self.gateway.services;
        tokio::select! {
            biased;
            () = self.key.revoked.cancelled() => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the key was revoked")),
            () = services.stop.cancelled() => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "server_error", "the daemon is stopping")),
            result = services.workers.track_future(work) => result,
        }
    }
}

/// `None` if there was no state to drop.
fn without_state(prompt: &Prompt) -> Option<Prompt> {
    let mut plain = None;
    for (index, item) in prompt.items.iter().enumerate() {
        if let Message::Reply(reply) = &item.message
            && !reply.issuer.is_empty()
        {
            let disowned = Message::Reply(Reply { issuer: String::new(), ..reply.clone() });
            plain.get_or_insert_with(|| prompt.clone()).items[index] = Item::new(item.seq, disowned);
        }
    }
    plain
}

/// For a provider that reports no usage. Tools decide by it when to compact, so a guess beats zero.
fn estimate(prompt: &Prompt, reply: &Reply) -> Usage {
    let reply_bytes = |reply: &Reply| -> usize {
        let bytes = reply.parts.iter().map(|part| match &part.content {
            Content::Text { text } | Content::Reasoning { text } => text.len(),
            Content::Call(call) => call.arguments.len(),
            Content::Compaction | Content::Opaque => 0,
        });
        bytes.sum()
    };
    let items = [prompt.tools.item(), &prompt.instructions].into_iter().chain(&prompt.items);
    let input = items.map(|item| match &item.message {
        Message::Instructions(text) | Message::User(text) | Message::Note(text) | Message::Result { text, .. } => {
            text.len()
        }
        Message::Reply(reply) => reply_bytes(reply),
        Message::Image(_) => 0,
    });
    let [input_tokens, output_tokens] = [input.sum(), reply_bytes(reply)].map(|bytes| bytes.div_ceil(4) as u64);
    Usage { input_tokens, output_tokens, ..Usage::default() }
}
