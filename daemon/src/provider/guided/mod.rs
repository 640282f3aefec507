//! `tools = "guided"`: the server holds every reply to a JSON Schema of one call or the answer.
//!
//! A call is `{"name": …, "arguments": {…}}`, and the answer is `{"answer": …}`.

mod reader;
mod schema;

use std::sync::Arc;

use agentd_protocol::{
    entry::Reply,
    prompt::{Format, Tool},
};
use serde_json::{Value, json};

pub use self::reader::Reader;
use super::{Item, Message, Prompt, dialect};

/// Puts the tools into the instructions and the schema, and the earlier replies into the same form.
pub fn guide(prompt: &mut Prompt) {
    let mut instructions = prompt.instructions_text();
    let mut examples = Vec::new();
    if let Some(primer) = prompt.primer
        && let Some(rest) = instructions.strip_prefix(&primer.instructions)
    {
        instructions = &primer.instructions;
        examples.clone_from(&primer.examples);
        examples.push(Item::new(0, Message::Note(rest.trim_start().to_owned())));
    }
    let instructions = format!("{}\n\n{instructions}", describe(&prompt.tools));
    prompt.instructions = Item::new(0, Message::Instructions(instructions.trim_end().to_owned()));
    prompt.items.splice(..0, examples);
    for item in &mut prompt.items {
        if let Message::Reply(reply) = &item.message {
            *item = Item::new(item.seq, Message::said(&write(reply)));
        }
    }
    let schema = schema::of_reply(&prompt.tools, &prompt.options);
    Arc::make_mut(&mut prompt.options).format =
        Some(Format { name: "reply".into(), schema: Some(schema), strict: false });
}

fn describe(tools: &[Tool]) -> String {
    let mut text = String::from(
        r#"Reply with one JSON object: {"name": TOOL, "arguments": {...}} to use a tool, or {"answer": "..."} once the task is done. The tools:"#,
    );
    for Tool { name, description, parameters } in tools {
        text += &match plain_parameters(parameters) {
            Some(names) => format!("\n- {name}({}): {description}", names.join(", ")),
            None => format!("\n- {name}: {description} Arguments: {parameters}"),
        };
    }
    text
}

/// The names of the parameters, if they are all required strings and the schema says no more.
fn plain_parameters(schema: &Value) -> Option<Vec<&str>> {
    let names: Vec<_> = schema["required"].as_array()?.iter().filter_map(Value::as_str).collect();
    let properties = schema["properties"].as_object()?;
    let is_plain = properties.len() == names.len() && properties.values().all(|it| *it == json!({"type": "string"}));
    is_plain.then_some(names)
}

/// A reply as the model wrote it.
fn write(reply: &Reply) -> String {
    if reply.calls().next().is_none() {
        return format!(r#"{{"answer": {}}}"#, json!(reply.text()));
    }
    reply.calls().map(dialect::written_call).collect::<Vec<_>>().join("\n")
}
