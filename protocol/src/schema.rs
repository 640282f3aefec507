//! The protocol as a JSON Schema, which `docs/protocol.schema.json` holds.

#![cfg(test)]

use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use crate::{
    PROTOCOL_VERSION,
    entry::Entry,
    method::{Delta, LoginStep, notification, signatures},
    rpc::RpcError,
};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/protocol.schema.json");

fn generate() -> serde_json::Result<String> {
    let mut generator = SchemaGenerator::default();
    let mut messages = Vec::new();
    for method in signatures() {
        let (params, result) = ((method.params)(&mut generator), (method.result)(&mut generator));
        messages.push(message(method.name, json!({"params": params, "result": result})));
    }
    let event = |inner: Schema| {
        let name =
            json!({"type": "object", "properties": {"conversation": {"type": "string"}}, "required": ["conversation"]});
        json!({"params": {"allOf": [name, inner]}})
    };
    messages.extend([
        message(notification::ENTRY, event(generator.subschema_for::<Entry>())),
        message(notification::DELTA, event(generator.subschema_for::<Delta>())),
        message(notification::CLOSED, event(generator.subschema_for::<RpcError>())),
        message(LoginStep::NOTIFICATION, json!({"params": generator.subschema_for::<LoginStep>()})),
    ]);
    let schema = json!({
        "$schema": generator.settings().meta_schema,
        "title": "Message",
        "description": format!(
            "Protocol {PROTOCOL_VERSION} of agentd: a request, a notification, or a response with the `method` of its request added."
        ),
        "oneOf": messages,
        "$defs": generator.take_definitions(true),
    });
    Ok(serde_json::to_string_pretty(&schema)? + "\n")
}

fn message(method: &str, mut properties: Value) -> Value {
    properties["method"] = json!({"const": method});
    json!({"type": "object", "properties": properties, "required": ["method"]})
}

#[test]
#[ignore = "writes into docs/"]
fn write_the_schema() -> std::io::Result<()> {
    std::fs::write(PATH, generate()?)
}

#[test]
fn the_schema_is_current() -> std::io::Result<()> {
    let is_current = std::fs::read_to_string(PATH)? == generate()?;
    assert!(is_current, "run `cargo test --workspace --lib -- --ignored write_the_schema`");
    Ok(())
}
