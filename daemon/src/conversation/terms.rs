//! What a turn's sender demands of the answer, and how the model is held to it.

use agentd_protocol::{
    entry::Terms,
    prompt::{EFFORTS, Format, Options},
    rpc::RpcError,
};
use serde_json::Value;

use crate::provider::{Model, Schema};

/// It is part of the prompt.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

pub fn check(terms: &Terms) -> Result<(), RpcError> {
    if let Some(effort) = terms.effort.as_ref().filter(|effort| !EFFORTS.contains(&effort.as_str())) {
        return Err(RpcError::invalid(format!("there is no effort `{effort}`: use one of {}", EFFORTS.join(", "))));
    }
    let Some(schema) = &terms.schema else { return Ok(()) };
    if schema.to_string().len() > MAX_SCHEMA_BYTES {
        return Err(RpcError::invalid(format!("the schema is larger than {} KiB", MAX_SCHEMA_BYTES >> 10)));
    }
    Schema::compile(schema)
        .map(drop)
        .map_err(|problem| RpcError::invalid(format!("the schema is not valid: {problem}")))
}

pub fn options(terms: &Terms, model: &Model, may_call: bool) -> Options {
    let is_enforceable = !may_call || model.calls_under_a_schema();
    let schema = terms.schema.as_ref().filter(|schema| schema["type"] == "object" && is_enforceable);
    let format =
        schema.map(|schema| Format { name: "answer".into(), schema: Some(schema.clone()), strict: is_strict(schema) });
    Options { effort: terms.effort.clone(), format, ..Options::default() }
}

/// The JSON in an answer, which may stand in a code fence, or else what is wrong with it.
pub fn json_answer<'a>(schema: &Value, answer: &'a str) -> Result<&'a str, String> {
    let fenced = answer.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```")?.split_once('\n'));
    let json = fenced.map_or(answer, |(_, json)| json).trim();
    let value = serde_json::from_str(json).map_err(|error| format!("it is not JSON alone: {error}"))?;
    Schema::compile(schema)?.check(&value).map(|()| json)
}

/// OpenAI refuses to be strict about an object that leaves any key open or optional.
fn is_strict(schema: &Value) -> bool {
    match schema {
        Value::Array(parts) => parts.iter().all(is_strict),
        Value::Object(parts) => {
            let count =
                |key: &str| schema[key].as_object().map(|keys| keys.len()).or(schema[key].as_array().map(Vec::len));
            let is_closed = schema["additionalProperties"] == false && count("properties") == count("required");
            (schema["type"] != "object" || is_closed) && parts.values().all(is_strict)
        }
        _ => true,
    }
}
