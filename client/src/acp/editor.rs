//! Writing to the editor. Each message is one write, so any thread may send one.

use std::io::{self, Write};

use agentd_protocol::rpc::{self, RpcError};
use anyhow::Result;
use serde_json::{Value, json};

const INTERNAL_ERROR: i32 = -32603;
const AUTHENTICATION_REQUIRED: i32 = -32000;
pub const NOT_FOUND: i32 = -32002;

/// What the editor has said that it can show.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub notices: bool,
    pub compactions: bool,
}

pub fn respond(id: &Value, result: Result<Value>) {
    let result = result.map_err(|error| {
        let code = match error.downcast_ref::<RpcError>().map(|error| error.code) {
            Some(RpcError::LOGIN_NEEDED) => AUTHENTICATION_REQUIRED,
            Some(RpcError::INVALID) => RpcError::INVALID_PARAMS,
            Some(code @ ..0) => code,
            _ => INTERNAL_ERROR,
        };
        RpcError::new(code, format!("{error:#}"))
    });
    write(rpc::response(id, &result));
}

/// A request or, without an id, a notification.
pub fn call(id: Option<&Value>, method: &str, params: &Value) {
    write(rpc::call(id, method, params));
}

pub fn update(session: &str, kind: &str, mut fields: Value) {
    fields["sessionUpdate"] = kind.into();
    call(None, "session/update", &json!({"sessionId": session, "update": fields}));
}

pub fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// An editor that has stopped reading closes stdin too, which ends the bridge.
fn write(line: serde_json::Result<Vec<u8>>) {
    let _ = io::stdout().write_all(&line.unwrap_or_default());
}
