//! Reading a request's JSON, with errors that name the field.

use axum::{
    body::{self, Body},
    extract::{FromRequest, Request},
    http::{StatusCode, header},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tokio::task::block_in_place;

use super::error::ApiError;
use crate::text;

pub const MAX_BODY_BYTES: usize = 64 << 20;

/// A larger body would hold up the other requests on its thread.
const INLINE_BYTES: usize = 512 << 10;

/// An object whose fields are taken out one by one, so that what is left is what nobody knew.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn of(value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(fields) => Ok(Self(fields)),
            _ => Err(ApiError::invalid("expected an object")),
        }
    }

    /// `Null` for a field that is absent.
    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    pub fn value(&mut self, name: &str) -> Value {
        self.0.remove(name).unwrap_or_default()
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.value(name))
            .map_err(|error| ApiError::invalid(text::shorten(&error.to_string(), 200)).at(name))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name).map(Option::unwrap_or_default)
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| missing(name))
    }

    /// Unlike [`Self::take`], it does not build the object anew, which counts for a tool's schema.
    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        Some(self.value(name))
            .filter(|value| !value.is_null())
            .map(Self::of)
            .transpose()
            .map_err(|error| error.at(name))
    }

    /// Reads each object of an array, which may be absent.
    pub fn each(&mut self, name: &str, mut read: impl FnMut(Self) -> Result<(), ApiError>) -> Result<(), ApiError> {
        let elements = match self.value(name) {
            Value::Null => Vec::new(),
            Value::Array(elements) => elements,
            _ => return Err(ApiError::invalid("expected an array").at(name)),
        };
        elements.into_iter().enumerate().try_for_each(|(index, element)| {
            Self::of(element).and_then(&mut read).map_err(|error| error.at(&format!("{name}[{index}]")))
        })
    }

    /// Like [`Self::each`] for content, where a string stands for one part of the type `text`.
    pub fn each_part(&mut self, name: &str, read: impl FnMut(Self) -> Result<(), ApiError>) -> Result<(), ApiError> {
        if let Some(content) = self.0.get_mut(name).filter(|content| content.is_string()) {
            let part = Map::from_iter([("type".into(), "text".into()), ("text".into(), content.take())]);
            *content = vec![part].into();
        }
        self.each(name, read)
    }
}

impl<S: Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = body::to_bytes(within(request, MAX_BODY_BYTES)?.into_body(), MAX_BODY_BYTES).await;
        let bytes = bytes.map_err(|_| ApiError::too_large(MAX_BODY_BYTES))?;
        let parse = || serde_json::from_slice(&bytes);
        let parsed = if bytes.len() <= INLINE_BYTES { parse() } else { block_in_place(parse) };
        let problem = |error: serde_json::Error| text::shorten(&error.to_string(), 200);
        parsed.map_err(|error| ApiError::invalid(format!("the body is not a JSON object: {}", problem(error))))
    }
}

/// Refuses, without reading it, a body that is compressed or says that it is too large.
pub fn within(request: Request<Body>, max_bytes: usize) -> Result<Request<Body>, ApiError> {
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    if header(header::CONTENT_LENGTH).and_then(|length| length.parse::<usize>().ok()) > Some(max_bytes) {
        return Err(ApiError::too_large(max_bytes));
    }
    if header(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        let advice = "the body is compressed: send it without Content-Encoding";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", advice));
    }
    Ok(request)
}

pub fn missing(name: &str) -> ApiError {
    ApiError::invalid("it is required").at(name)
}

/// Gives an object the fields of `defaults` that it lacks or has as null, at any depth.
pub fn fill(object: &mut Value, defaults: Value) {
    match (object, defaults) {
        (Value::Object(object), Value::Object(defaults)) => {
            defaults.into_iter().for_each(|(name, default)| fill(object.entry(name).or_insert(Value::Null), default));
        }
        (missing @ Value::Null, default) => *missing = default,
        _ => {}
    }
}

/// The elements of an array, and none of anything else.
pub fn elements(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}
