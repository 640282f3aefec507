//! The APIs' lists, a page at a time.

use std::collections::HashMap;

use axum::{
    extract::{FromRequestParts, Query},
    http::request::Parts,
};
use serde_json::{Value, json};

use super::{delivery::Json, error::ApiError};

const DEFAULT_LIMIT: usize = 100;

/// The parameters that filter by the field of their name.
const FILTERS: [&str; 2] = ["purpose", "name"];

/// A request's query.
pub struct Page(HashMap<String, String>);

impl Page {
    /// `all` has the oldest first.
    pub fn of(&self, mut all: Vec<Value>) -> Result<Json, ApiError> {
        let Self(query) = self;
        let limit =
            query.get("limit").map_or(Some(DEFAULT_LIMIT), |limit| limit.parse().ok().filter(|limit| *limit > 0));
        let limit = limit.ok_or_else(|| ApiError::invalid("expected a number above 0").at("limit"))?;
        if query.get("order").is_none_or(|order| order != "asc") {
            all.reverse();
        }
        // A client may delete as it goes through the pages, so what is left then is all to come.
        if let Some(place) = query.get("after").and_then(|after| all.iter().position(|object| object["id"] == **after))
        {
            all.drain(..=place);
        }
        all.retain(|object| FILTERS.iter().all(|name| query.get(*name).is_none_or(|wanted| object[name] == **wanted)));
        let has_more = all.len() > limit;
        all.truncate(limit);
        Ok(Json(whole(all, has_more)))
    }

    pub fn has(&self, name: &str, value: &str) -> bool {
        self.0.get(name).is_some_and(|given| given == value)
    }
}

pub fn whole(data: Vec<Value>, has_more: bool) -> Value {
    let [first_id, last_id] = [data.first(), data.last()].map(|object| object.map(|object| object["id"].clone()));
    json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more})
}

impl<S: Sync> FromRequestParts<S> for Page {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(query)| Self(query))
            .map_err(|error| ApiError::invalid(error.body_text()))
    }
}
