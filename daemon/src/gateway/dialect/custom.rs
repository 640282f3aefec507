//! OpenAI's custom tools, which take free text, as functions of one string.

use agentd_protocol::prompt::Tool;
use serde_json::{Map, Value, json};

use crate::gateway::{error::ApiError, fields::Fields};

pub fn tool(mut custom: Fields) -> Result<Tool, ApiError> {
    let format = custom.get("format");
    let grammar = format.get("grammar").unwrap_or(format);
    let input = match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
        (Some(syntax), Some(definition)) => format!("The tool's raw input, in this {syntax} grammar:\n{definition}"),
        _ => "The tool's raw input".into(),
    };
    Ok(Tool {
        name: custom.require("name")?,
        description: custom.or_default("description")?,
        parameters: json!({"type": "object", "properties": {"input": {"type": "string", "description": input}}, "required": ["input"]}),
    })
}

pub fn arguments(input: &str) -> String {
    json!({"input": input}).to_string()
}

/// A model that ignores the schema names the string as it likes, or writes it bare.
pub fn input(arguments: &str) -> String {
    let fields: Map<String, Value> = serde_json::from_str(arguments).unwrap_or_default();
    let input = fields.get("input").or(fields.values().next().filter(|_| fields.len() == 1));
    input.and_then(Value::as_str).unwrap_or(arguments).to_owned()
}
