//! `/v1/responses`: the state, compaction and hosted shell around one request to a model.

mod compaction;
mod stored;

use std::{collections::BTreeSet, num::NonZeroU32, sync::Arc};

use agentd_protocol::entry::Usage;
use axum::{
    Router,
    http::HeaderMap,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

use self::{compaction::Due, stored::Record};
pub use self::{compaction::count_message_tokens, stored::Running};
use super::{
    Caller,
    delivery::{Json, Outbox},
    dialect::{
        Stop, Writer, full_name,
        responses::{self as dialect, ResponsesWriter, ToolTable},
    },
    error::ApiError,
    exchange::{self, Plan},
    fields::{Fields, elements},
    hosted::{self, Container},
    new_id,
};
use crate::{config::Api, provider::Model};

/// The settings that a response repeats.
const ECHOED: [&str; 12] = [
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "metadata",
    "temperature",
    "top_p",
    "max_output_tokens",
    "reasoning",
    "text",
    "truncation",
    "previous_response_id",
];

/// All that a response needs, once its request has been accepted.
struct Job {
    caller: Caller,
    model: Arc<Model>,
    headers: HeaderMap,
    outbox: Outbox,
    container: Option<Arc<Container>>,
    /// The system and developer messages that the input starts with, which no compaction takes.
    rules: Vec<Value>,
    /// Whether the history is the gateway's, so that the caller could not mend it.
    is_chained: bool,
    threshold: Option<u64>,
    max_steps: u32,
}

pub fn routes() -> Router {
    Router::new()
        .route("/responses", post(create))
        .route("/responses/compact", post(compaction::compact))
        .route("/responses/input_tokens", post(compaction::count_input_tokens))
        .route("/responses/{id}", get(stored::get).delete(stored::delete))
        .route("/responses/{id}/cancel", post(stored::cancel))
        .route("/responses/{id}/input_items", get(stored::input_items))
}

async fn create(caller: Caller, headers: HeaderMap, mut request: Fields) -> Result<Response, ApiError> {
    let outbox = Outbox::new(request.or_default("stream")?);
    let (is_background, is_stored) = (request.or_default("background")?, request.take("store")?.unwrap_or(true));
    if is_background && !is_stored {
        return Err(ApiError::invalid("a response in the background has to be stored").at("store"));
    }
    request.value("stream_options");
    let model = caller.connect(request.take("model")?).await?;
    let threshold = compaction::threshold(&caller, &model, &mut request).await?;

    let mut input = take_input(&caller, &mut request)?;
    let is_triggered = input.pop_if(|item| item["type"] == "compaction_trigger").is_some();
    let mut items = earlier_items(&caller, &request)?;
    let is_chained = !items.is_empty();
    let container = hosted::attach(&caller, &mut request, &items, &input).await?;
    hosted::resolve_files(&caller, &mut input, container.as_deref())?;
    let own_input = is_stored.then(|| serde_json::to_vec(&input)).transpose()?;
    items.append(&mut input);

    let mut response =
        json!({"id": new_id("resp"), "model": full_name(&model), "store": is_stored, "background": is_background});
    ECHOED.iter().for_each(|name| response[name] = request.get(name).clone());
    set_input(&mut request, items)?;
    let max_steps = match container {
        Some(_) => request.take("max_tool_calls")?.map(NonZeroU32::get),
        None => None,
    };
    let max_steps = max_steps.unwrap_or(u32::MAX).min(caller.config.max_steps);
    let rules = compaction::rules(&request);
    let job =
        Job { caller, model, headers, outbox: outbox.clone(), container, rules, is_chained, threshold, max_steps };
    let due = Due::find(&job, &request, is_triggered).await?;
    let (plan, tools, omitted) = job.plan(request)?;
    let omitted = exchange::name_omitted(&job.caller, &omitted);

    let mut writer = ResponsesWriter::new(response, tools, outbox.clone());
    let record = own_input.map(|input| Record::begin(&job.caller, &writer.response, input)).transpose()?;
    let mut response = if is_background {
        writer.start();
        let accepted = Json(writer.response.clone());
        let task = tokio::spawn(job.run(plan, due, writer, record));
        match outbox.is_streaming() {
            true => outbox.deliver(Box::pin(async { task.await.map_err(anyhow::Error::from)? })).await?,
            false => accepted.into_response(),
        }
    } else {
        outbox.deliver(Box::pin(job.run(plan, due, writer, record))).await?
    };
    response.headers_mut().extend(omitted);
    Ok(response)
}

/// The request's own items, with those that it only refers to filled in.
fn take_input(caller: &Caller, request: &mut Fields) -> Result<Vec<Value>, ApiError> {
    if request.get("input").is_string() {
        return Ok(vec![json!({"type": "message", "role": "user", "content": request.value("input")})]);
    }
    let (mut items, mut recalled) = (Vec::new(), stored::Recalled::default());
    request.each("input", |item| {
        let item = Value::Object(item.0);
        let reference = item["id"].as_str().filter(|_| dialect::is_reference(&item));
        items.push(reference.map(|id| stored::item(caller, id, &mut recalled)).transpose()?.unwrap_or(item));
        Ok(())
    })?;
    Ok(items)
}

fn earlier_items(caller: &Caller, request: &Fields) -> Result<Vec<Value>, ApiError> {
    match request.get("previous_response_id") {
        Value::Null => Ok(Vec::new()),
        id => stored::history(caller, id.as_str().unwrap_or_default()),
    }
}

/// Makes the request a stateless one.
fn set_input(request: &mut Fields, items: Vec<Value>) -> Result<(), ApiError> {
    if items.is_empty() {
        return Err(ApiError::invalid("expected a text or an array of items").at("input"));
    }
    request.value("previous_response_id");
    request.0.insert("input".into(), compaction::expand(items)?.into());
    Ok(())
}

impl Job {
    fn plan(&self, mut request: Fields) -> Result<(Plan, ToolTable, BTreeSet<String>), ApiError> {
        let mut omitted = BTreeSet::new();
        let is_hosted = |item: &Value| item["environment"]["type"] == "container_reference";
        let has_hosted = ["tools", "input"].iter().any(|list| elements(request.get(list)).iter().any(is_hosted));
        if !has_hosted && exchange::can_relay(&self.model, Api::Responses, &request) {
            dialect::prepare_relay(&mut request);
            let mut plan = Plan::relay(request, &self.headers, &self.model, &mut omitted)?;
            if let Plan::Relay { request, spare, .. } = &mut plan
                && self.is_chained
            {
                *spare = dialect::without_reasoning(request);
            }
            return Ok((plan, ToolTable::default(), omitted));
        }
        let (draft, tools) = dialect::read(request, self.model.provider.api == Api::Responses)?;
        Ok((Plan::translate(draft, &self.caller, &self.model, &mut omitted)?, tools, omitted))
    }

    /// The response is on disk before its last event goes out.
    async fn run(
        self,
        plan: Plan,
        due: Option<Due>,
        mut writer: ResponsesWriter,
        record: Option<Record>,
    ) -> Result<Value, ApiError> {
        let cancel = record.as_ref().map(|record| record.signals.cancel.clone()).unwrap_or_default();
        let answered = cancel.run_until_cancelled(self.caller.unless_ended(self.answer(plan, due, &mut writer))).await;
        match &answered {
            None => writer.set_cancelled(),
            Some(Ok(())) => {}
            Some(Err(error)) => writer.set_failed(error),
        }
        let answered = answered.unwrap_or(Ok(()));
        let is_known = self.outbox.has_started() || writer.response["background"] == true;
        let saved =
            record.map(
                |record| if answered.is_ok() || is_known { record.finish(&writer.response) } else { record.discard() },
            );
        match answered.and_then(|()| Ok(saved.transpose()?)) {
            Ok(_) => Ok(writer.finish()),
            Err(error) => {
                if self.outbox.has_started() {
                    writer.fail(&error);
                }
                Err(error)
            }
        }
    }

    async fn answer(&self, mut plan: Plan, due: Option<Due>, writer: &mut ResponsesWriter) -> Result<(), ApiError> {
        if let Some(due) = due {
            let Some(request) = Box::pin(due.compact(self, writer)).await? else {
                writer.end(Stop::Answer, Usage::default());
                return Ok(());
            };
            (plan, writer.tools, _) = self.plan(request)?;
        }
        match (plan, &self.container) {
            (Plan::Translate(prompt), Some(container)) => {
                let guest = self.caller.guest(&self.model, prompt, self.threshold);
                if let Some(messages) = Box::pin(container.run(&self.caller, guest, self.max_steps, writer)).await? {
                    writer.compaction(&compaction::seal(&compaction::items(&self.rules, &messages)), Usage::default());
                }
                Ok(())
            }
            (plan, _) => plan.run(&self.caller, &self.model, writer, &self.outbox).await,
        }
    }
}
