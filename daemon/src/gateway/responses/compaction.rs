//! Compaction and counting for any model. The item holds the compacted history itself, so it needs no state.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{Job, earlier_items, set_input, take_input};
use crate::{
    context::count_tokens,
    gateway::{
        Caller,
        delivery::Json,
        dialect::{
            Dialect, Messages,
            responses::{self as dialect, ResponsesWriter},
        },
        error::ApiError,
        fields::{Fields, elements},
        hosted, new_id, now,
    },
    provider::{Message, Model, Prompt},
};

/// What follows it is a JSON array of input items, in base64. Clients keep these, so the format stays.
const PREFIX: &str = "agentd-compaction-1:";
const MIN_THRESHOLD: u64 = 1000;

/// A compaction that has to come before the reply, or in place of one.
pub(super) struct Due {
    prompt: Prompt,
    /// To go on with, once it has the new history.
    request: Option<Fields>,
}

impl Due {
    pub async fn find(job: &Job, request: &Fields, is_triggered: bool) -> Result<Option<Self>, ApiError> {
        let Some(threshold) = is_triggered.then_some(0).or(job.threshold) else { return Ok(None) };
        let prompt = prompt_of(&job.caller, &job.model, request.clone())?;
        let has_replies = prompt.items.iter().any(|item| matches!(item.message, Message::Reply(_)));
        let is_due = is_triggered || (has_replies && count_tokens(&prompt, threshold).await? > threshold);
        Ok(is_due.then(|| Self { prompt, request: (!is_triggered).then(|| request.clone()) }))
    }

    pub async fn compact(mut self, job: &Job, writer: &mut ResponsesWriter) -> Result<Option<Fields>, ApiError> {
        let (messages, usage) = job.caller.guest(&job.model, self.prompt, job.threshold).compact().await?;
        let items = items(&job.rules, &messages);
        writer.compaction(&seal(&items), usage);
        self.request.as_mut().map(|request| request.0.insert("input".into(), items.into()));
        Ok(self.request)
    }
}

/// From `context_management`. A program's threshold may be meant for a model with a larger window.
pub(super) async fn threshold(
    caller: &Caller,
    model: &Arc<Model>,
    request: &mut Fields,
) -> Result<Option<u64>, ApiError> {
    let mut threshold = None;
    request.each("context_management", |mut entry| {
        if entry.get("type") != "compaction" {
            return Err(ApiError::invalid("expected `compaction`").at("type"));
        }
        threshold =
            Some(entry.take("compact_threshold")?.unwrap_or(u64::MAX)).filter(|tokens| *tokens >= MIN_THRESHOLD);
        let too_low = || ApiError::invalid(format!("expected {MIN_THRESHOLD} tokens or more")).at("compact_threshold");
        threshold.map(drop).ok_or_else(too_low)
    })?;
    let Some(threshold) = threshold else { return Ok(None) };
    let windows = &caller.gateway.services.windows;
    windows.discover(model).await;
    Ok(Some(threshold.min(windows.get(model) / 4 * 3)))
}

pub(super) async fn compact(caller: Caller, mut request: Fields) -> Result<Json, ApiError> {
    let model = caller.connect(request.take("model")?).await?;
    make_stateless(&caller, &mut request)?;
    let rules = rules(&request);
    let guest = caller.guest(&model, prompt_of(&caller, &model, request)?, None);
    let (messages, usage) = caller.unless_ended(async { Ok(guest.compact().await?) }).await?;
    let item = json!({"type": "compaction", "id": new_id("cmp"), "encrypted_content": seal(&items(&rules, &messages))});
    let (id, usage) = (new_id("resp"), ResponsesWriter::usage(usage));
    Ok(Json(json!({"id": id, "object": "response.compaction", "created_at": now(), "output": [item], "usage": usage})))
}

pub(super) async fn count_input_tokens(caller: Caller, mut request: Fields) -> Result<Json, ApiError> {
    make_stateless(&caller, &mut request)?;
    let prompt = dialect::read(request, false)?.0.into_prompt(&caller)?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count_tokens(&prompt, 0).await?})))
}

pub async fn count_message_tokens(caller: Caller, request: Fields) -> Result<Json, ApiError> {
    let prompt = Messages::read(request, false)?.into_prompt(&caller)?;
    Ok(Json(json!({"input_tokens": count_tokens(&prompt, 0).await?})))
}

pub(super) fn rules(request: &Fields) -> Vec<Value> {
    elements(request.get("input")).iter().take_while(|item| is_rule(item)).cloned().collect()
}

pub(super) fn items(rules: &[Value], messages: &[Message]) -> Vec<Value> {
    rules.iter().cloned().chain(messages.iter().flat_map(dialect::items_of)).collect()
}

pub(super) fn seal(items: &[Value]) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(serde_json::to_vec(items).unwrap_or_default()))
}

pub(super) fn is_ours(item: &Value) -> bool {
    item["type"] == "compaction" && item["encrypted_content"].as_str().is_some_and(|blob| blob.starts_with(PREFIX))
}

/// Puts what the last compaction item holds in place of it and of all before it. Rules that the client
/// still sends are newer than the item's.
pub(super) fn expand(mut items: Vec<Value>) -> Result<Vec<Value>, ApiError> {
    let Some(place) = items.iter().rposition(is_ours) else { return Ok(items) };
    let json =
        items[place]["encrypted_content"].as_str().and_then(|blob| BASE64_STANDARD.decode(&blob[PREFIX.len()..]).ok());
    let held: Option<Vec<Value>> = json.and_then(|json| serde_json::from_slice(&json).ok());
    let held =
        held.ok_or_else(|| ApiError::invalid("the compaction item is damaged: send it as it came").at("input"))?;
    let rules = items.iter().take_while(|item| is_rule(item)).count();
    items.splice(rules..=place, held.into_iter().skip_while(|item| rules > 0 && is_rule(item)));
    Ok(items)
}

fn is_rule(item: &Value) -> bool {
    item["role"] == "system" || item["role"] == "developer"
}

fn make_stateless(caller: &Caller, request: &mut Fields) -> Result<(), ApiError> {
    let mut input = take_input(caller, request)?;
    hosted::resolve_files(caller, &mut input, None)?;
    let mut items = earlier_items(caller, request)?;
    items.append(&mut input);
    set_input(request, items)
}

/// The summary's request has settings of its own, so the caller's are left behind.
fn prompt_of(caller: &Caller, model: &Model, mut request: Fields) -> Result<Prompt, ApiError> {
    request.0.retain(|name, _| ["instructions", "input", "tools", "prompt_cache_key"].contains(&name.as_str()));
    let (mut draft, _) = dialect::read(request, false)?;
    draft.fit(model)?;
    draft.into_prompt(caller)
}
