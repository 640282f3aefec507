//! JSON-RPC 2.0 envelopes. One message is one line.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use crate::entry::Status;

/// Any message as it is read: a request, a response or a notification.
#[derive(Debug, Deserialize)]
pub struct Message {
    pub id: Option<Value>,
    pub method: Option<String>,
    pub params: Option<Box<RawValue>>,
    pub result: Option<Box<RawValue>>,
    pub error: Option<RpcError>,
}

/// An error whose message is meant for the user.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct RpcError {
    pub code: i32,
    pub message: String,
}

impl RpcError {
    pub const PARSE: i32 = -32700;
    pub const INVALID_REQUEST: i32 = -32600;
    pub const UNKNOWN_METHOD: i32 = -32601;
    pub const INVALID_PARAMS: i32 = -32602;
    pub const FAILED: i32 = 1;
    /// The request or the config is wrong.
    pub const INVALID: i32 = 2;
    pub const LOGIN_NEEDED: i32 = 3;
    /// By the provider: a filter or a quota.
    pub const REFUSED: i32 = 4;
    pub const VERSION_MISMATCH: i32 = 10;

    pub fn new(code: i32, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(Self::FAILED, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Self::INVALID, message)
    }

    pub fn login_needed(message: impl Into<String>) -> Self {
        Self::new(Self::LOGIN_NEEDED, message)
    }

    /// How a turn ends that meets this error.
    pub fn status(&self) -> Status {
        match self.code {
            Self::INVALID | Self::INVALID_PARAMS => Status::Invalid,
            Self::LOGIN_NEEDED => Status::LoginNeeded,
            Self::REFUSED => Status::Quota,
            _ => Status::Failed,
        }
    }
}

/// The status for an error with these causes: that of the first [`RpcError`] among them.
pub fn status_of<'a>(mut causes: impl Iterator<Item = &'a (dyn std::error::Error + 'static)>) -> Status {
    causes.find_map(|cause| cause.downcast_ref()).map_or(Status::Failed, RpcError::status)
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    jsonrpc: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a Value>,
    #[serde(flatten)]
    payload: Payload<'a, T>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Payload<'a, T> {
    Call { method: &'a str, params: &'a T },
    Result { result: &'a T },
    Error { error: &'a T },
}

/// A request or, without an id, a notification.
pub fn call<T: Serialize>(id: Option<&Value>, method: &str, params: &T) -> serde_json::Result<Vec<u8>> {
    line(id, Payload::Call { method, params })
}

pub fn response<T: Serialize>(id: &Value, result: &Result<T, RpcError>) -> serde_json::Result<Vec<u8>> {
    match result {
        Ok(result) => line(Some(id), Payload::Result { result }),
        Err(error) => line(Some(id), Payload::Error { error }),
    }
}

fn line<T: Serialize>(id: Option<&Value>, payload: Payload<'_, T>) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope { jsonrpc: "2.0", id, payload })?;
    line.push(b'\n');
    Ok(line)
}
