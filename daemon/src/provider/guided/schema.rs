//! The JSON Schema to which a guided reply is held.

use agentd_protocol::prompt::{Format, Options, Tool, ToolChoice};
use serde_json::{Map, Value, json};

/// Servers refuse a whole request over some uses of these. A call is still checked against them.
const UNENFORCED: &[&str] = &[
    "pattern",
    "patternProperties",
    "propertyNames",
    "format",
    "minLength",
    "maxLength",
    "maxItems",
    "uniqueItems",
    "multipleOf",
    "default",
    "examples",
    "title",
    "description",
];

pub fn of_reply(tools: &[Tool], options: &Options) -> Value {
    let mut definitions = Map::new();
    let mut choices = Vec::new();
    for tool in tools {
        let is_allowed = match &options.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(name) => *name == tool.name,
            ToolChoice::None => false,
        };
        if is_allowed {
            choices.push(object([
                ("name", json!({"const": tool.name})),
                ("arguments", embed(&tool.parameters, UNENFORCED, &mut definitions)),
            ]));
        }
    }
    if options.tool_choice == ToolChoice::Auto || choices.is_empty() {
        let answer = match &options.format {
            Some(Format { schema: Some(schema), .. }) => embed(schema, &[], &mut definitions),
            Some(_) => json!({"type": "object"}),
            None => json!({"type": "string", "minLength": 1}),
        };
        choices.push(object([("answer", answer)]));
    }
    if definitions.is_empty() { json!({"anyOf": choices}) } else { json!({"anyOf": choices, "$defs": definitions}) }
}

fn object<const N: usize>(properties: [(&str, Value); N]) -> Value {
    let required: Vec<_> = properties.iter().map(|(name, _)| *name).collect();
    let properties = Value::from_iter(properties);
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// A schema as part of a larger one. If it refers to itself, a copy among `definitions` is what it refers to.
fn embed(schema: &Value, dropped: &[&str], definitions: &mut Map<String, Value>) -> Value {
    let name = format!("part{}", definitions.len());
    let mut embedded = schema.clone();
    if rewrite(&mut embedded, dropped, &name) {
        definitions.insert(name, embedded.clone());
    }
    embedded
}

/// Drops keywords and moves references under the definition `name`. Returns whether there were any.
fn rewrite(schema: &mut Value, dropped: &[&str], name: &str) -> bool {
    let mut has_references = false;
    let mut parts = Vec::new();
    match schema {
        Value::Array(schemas) => parts.extend(schemas),
        Value::Object(keywords) => {
            keywords.retain(|keyword, _| {
                !dropped.contains(&keyword.as_str()) && !["$id", "$schema"].contains(&keyword.as_str())
            });
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("$ref", Value::String(target)) => {
                        *target = target.replacen('#', &format!("#/$defs/{name}"), 1);
                        has_references = true;
                    }
                    ("properties" | "$defs" | "definitions", Value::Object(named)) => parts.extend(named.values_mut()),
                    ("const" | "enum", _) => {}
                    (_, part) => parts.push(part),
                }
            }
        }
        _ => {}
    }
    for part in parts {
        has_references |= rewrite(part, dropped, name);
    }
    has_references
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::Schema;

    #[test]
    fn a_reply_fits_only_what_the_options_allow() {
        let node =
            json!({"type": "object", "properties": {"pattern": {"$ref": "#/$defs/word"}, "next": {"$ref": "#"}}});
        let mut tree = node.clone();
        tree["$defs"] = json!({"word": {"type": "string", "pattern": "^a"}});
        let tool = |name: &str, parameters| Tool { name: name.into(), description: String::new(), parameters };
        let tools = [tool("ping", json!({"type": "object"})), tool("walk", tree.clone())];
        let call = |name, arguments| json!({"name": name, "arguments": arguments});
        let replies = [
            call("ping", json!({})),
            call("walk", json!({"next": {"pattern": "b"}})),
            call("walk", json!({"next": {"pattern": 1}})),
            call("other", json!({})),
            json!({"answer": "yes"}),
            json!({"answer": {"next": {"pattern": "a"}}}),
            json!({"answer": {"next": {"pattern": "b"}}}),
        ];
        let format = Some(Format { schema: Some(tree), ..Format::default() });
        let cases = [
            (ToolChoice::Auto, None, vec![0, 1, 4]),
            (ToolChoice::Required, None, vec![0, 1]),
            (ToolChoice::Named("walk".into()), None, vec![1]),
            (ToolChoice::None, None, vec![4]),
            (ToolChoice::Auto, format, vec![0, 1, 5]),
        ];
        for (tool_choice, format, expected) in cases {
            let options = Options { tool_choice, format, ..Options::default() };
            let schema = Schema::compile(&of_reply(&tools, &options)).unwrap();
            let fitting: Vec<_> = (0..replies.len()).filter(|index| schema.check(&replies[*index]).is_ok()).collect();
            assert_eq!(fitting, expected, "{options:?}");
        }
    }
}
