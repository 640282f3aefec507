//! Stored responses. Each keeps its own input and output, and names the one before it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use axum::extract::Path;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::block_in_place, time::timeout};
use tokio_util::sync::CancellationToken;

use super::compaction;
use crate::gateway::{
    Caller,
    catalog::{Row, Survives},
    delivery::Json,
    error::ApiError,
    fields::{MAX_BODY_BYTES, elements, fill},
    now,
    page::Page,
};

const KIND: &str = "response";

/// From the id of an output item to that of its response.
const ITEM: &str = "item";

/// A response whose client does not read cannot end, so its cancel stops waiting.
const CANCEL_WAIT: Duration = Duration::from_secs(5);

/// The responses that are being written, by id.
#[derive(Default)]
pub struct Running(Mutex<HashMap<String, Arc<Signals>>>);

#[derive(Default)]
pub struct Signals {
    pub cancel: CancellationToken,
    ended: CancellationToken,
}

/// A response that runs until this is dropped.
pub struct Record {
    pub signals: Arc<Signals>,
    caller: Caller,
    row: Row,
}

impl Record {
    /// Stores it at once, which keeps the responses before it from being deleted meanwhile.
    pub fn begin(caller: &Caller, response: &Value, input: Vec<u8>) -> Result<Self> {
        let row = Row {
            id: response["id"].as_str().unwrap_or_default().to_owned(),
            needs: response["previous_response_id"].as_str().map(String::from),
            expires: Some(now() + caller.config.gateway.keep_secs()),
            shown: response.clone(),
            hidden: input,
        };
        let record = Self { signals: Arc::default(), caller: caller.clone(), row };
        caller.gateway.running.0.lock().insert(record.row.id.clone(), record.signals.clone());
        let survives = if response["background"] == true { Survives::PowerCut } else { Survives::Crash };
        caller.shelf(KIND).put([&record.row], survives).map(|()| record)
    }

    pub fn finish(mut self, response: &Value) -> Result<()> {
        let Row { id, expires, .. } = &self.row;
        let ids = elements(&response["output"]).iter().filter_map(|item| item["id"].as_str());
        let items = ids.map(|item| Row { id: item.into(), expires: *expires, shown: json!(id), ..Row::default() });
        self.caller.shelf(ITEM).put(&items.collect::<Vec<_>>(), Survives::Crash)?;
        // It may have been deleted while it ran.
        self.row.expires = self.caller.shelf(KIND).find(id)?.map_or(Some(0), |row| row.expires);
        self.row.shown = response.clone();
        self.caller.shelf(KIND).put([&self.row], Survives::PowerCut)
    }

    /// For a response whose id nobody was told.
    pub fn discard(mut self) -> Result<()> {
        self.row.expires = Some(0);
        self.caller.shelf(KIND).put([&self.row], Survives::Crash)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.caller.gateway.running.0.lock().remove(&self.row.id);
        self.signals.ended.cancel();
    }
}

/// The items of a response and of those before it, back to the last compaction.
pub fn history(caller: &Caller, id: &str) -> Result<Vec<Value>, ApiError> {
    let shelf = caller.shelf(KIND);
    let read = || {
        let (mut next, mut steps, mut recalled) = (Some(shelf.get(id)?), Vec::new(), Recalled::default());
        while let Some(mut row) = next.take() {
            let mut items: Vec<Value> = serde_json::from_slice(&row.hidden)?;
            items.append(row.shown["output"].as_array_mut().unwrap_or(&mut Vec::new()));
            // A provider refuses the reasoning of a reply that was cut short before it said anything.
            while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
            if let Some(previous) = row.needs.filter(|_| !items.iter().any(compaction::is_ours)) {
                next = shelf.find(&previous)?;
            }
            items.iter().try_for_each(|item| recalled.count(item))?;
            steps.push(items);
        }
        Ok(steps.into_iter().rev().flatten().collect())
    };
    block_in_place(read).map_err(|error: ApiError| error.at("previous_response_id"))
}

pub fn item(caller: &Caller, id: &str, recalled: &mut Recalled) -> Result<Value, ApiError> {
    let response = caller.shelf(KIND).get(caller.shelf(ITEM).get(id)?.shown.as_str().unwrap_or_default())?;
    let item = elements(&response.shown["output"]).iter().find(|item| item["id"] == id).cloned().unwrap_or_default();
    recalled.count(&item).map(|()| item)
}

/// The bytes of the stored items that a request has brought back.
#[derive(Default)]
pub struct Recalled(usize);

impl Recalled {
    fn count(&mut self, item: &Value) -> Result<(), ApiError> {
        self.0 += serde_json::to_vec(item)?.len();
        if self.0 > MAX_BODY_BYTES { Err(ApiError::too_large(MAX_BODY_BYTES)) } else { Ok(()) }
    }
}

pub async fn get(caller: Caller, Path(id): Path<String>, query: Page) -> Result<Json, ApiError> {
    if query.has("stream", "true") {
        return Err(
            ApiError::invalid("a stream cannot be taken up again: ask until the response has ended").at("stream")
        );
    }
    show(&caller, &id)
}

pub async fn cancel(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    stop(&caller, &id).await?;
    show(&caller, &id)
}

pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    stop(&caller, &id).await?;
    caller.delete(KIND, &id, "response").await
}

pub async fn input_items(caller: Caller, Path(id): Path<String>, page: Page) -> Result<Json, ApiError> {
    let mut items: Vec<Value> = serde_json::from_slice(&caller.shelf(KIND).get(&id)?.hidden)?;
    for (index, item) in items.iter_mut().enumerate() {
        fill(item, json!({"id": format!("in_{index}_{id}"), "type": "message", "status": "completed"}));
        if item["content"].is_string() {
            item["content"] = match item["role"] == "assistant" {
                true => json!([{"type": "output_text", "text": item["content"], "annotations": []}]),
                false => json!([{"type": "input_text", "text": item["content"]}]),
            };
        }
    }
    page.of(items)
}

async fn stop(caller: &Caller, id: &str) -> Result<(), ApiError> {
    caller.shelf(KIND).get(id)?;
    let signals = caller.gateway.running.0.lock().get(id).cloned();
    if let Some(signals) = signals {
        signals.cancel.cancel();
        let _ = timeout(CANCEL_WAIT, signals.ended.cancelled()).await;
    }
    Ok(())
}

fn show(caller: &Caller, id: &str) -> Result<Json, ApiError> {
    // In this order, so that a response that ends meanwhile is not taken for abandoned.
    let is_running = caller.gateway.running.0.lock().contains_key(id);
    let mut response = caller.shelf(KIND).get(id)?.shown;
    if response["status"] == "in_progress" && !is_running {
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": "its client hung up, or the daemon died"});
    }
    Ok(Json(response))
}
