//! A key lends the login for asking models, and for nothing else that the account at the provider holds.

use serde_json::{Map, Value};

use super::{error::ApiError, fields::Fields};

/// Fields that name something stored there.
const ACCOUNT_FIELDS: [&str; 5] = ["file_id", "file_ids", "vector_store_ids", "container", "skill_id"];

/// These do so only at the top of a request.
const TOP_ACCOUNT_FIELDS: [&str; 2] = ["conversation", "prompt"];

/// Fields that the provider only reads as text, with any names in them.
const FREE_FIELDS: [&str; 10] = [
    "parameters",
    "input_schema",
    "input_examples",
    "output_schema",
    "properties",
    "schema",
    "arguments",
    "annotations",
    "metadata",
    "client_metadata",
];

/// For what goes to the provider as it came.
pub fn keep_out(request: &Fields) -> Result<(), ApiError> {
    let refusal =
        "it names something in the user's account at the provider, which a key cannot reach: send the content";
    let at_top = TOP_ACCOUNT_FIELDS.into_iter().find(|name| !request.get(name).is_null());
    at_top.or_else(|| find(&request.0)).map_or(Ok(()), |name| Err(ApiError::invalid(refusal).at(name)))
}

fn find(fields: &Map<String, Value>) -> Option<&str> {
    let kind = fields.get("type").and_then(Value::as_str).unwrap_or_default();
    // What the provider's own tools were given and gave back, in an earlier reply.
    if kind.ends_with("tool_use") || kind.ends_with("_tool_result") || kind == "file_search_call" {
        return None;
    }
    fields.iter().find_map(|(name, value)| match value {
        _ if value.is_null() || FREE_FIELDS.contains(&name.as_str()) => None,
        // A container that the provider makes for this request holds nothing yet.
        Value::Object(inner) if name == "container" && !inner.contains_key("id") => find(inner),
        _ if ACCOUNT_FIELDS.contains(&name.as_str()) => Some(name),
        Value::Object(inner) => find(inner),
        Value::Array(elements) => elements.iter().filter_map(Value::as_object).find_map(find),
        _ => None,
    })
}
