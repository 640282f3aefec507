//! JSON Schema, reduced to the part that GigaChat takes. The tools still check their own arguments.

use serde_json::{Map, Value, json};

const MAX_DEPTH: usize = 32;
/// Definitions that refer to each other would multiply without end as they are copied in.
const MAX_REFERENCES: usize = 256;
const FORMATS: [&str; 3] = ["date", "date-time", "time"];

pub fn simplify(schema: &Value) -> Value {
    reduce(&mut References { root: schema, open: vec!["#".into()], followed: 0 }, schema, 0)
}

struct References<'a> {
    root: &'a Value,
    /// Those on the way to the schema at hand, none of which is copied into itself.
    open: Vec<String>,
    followed: usize,
}

impl<'a> References<'a> {
    fn follow(&mut self, reference: &str) -> Option<&'a Value> {
        if self.followed == MAX_REFERENCES || self.open.iter().any(|open| open == reference) {
            return None;
        }
        self.followed += 1;
        self.open.push(reference.to_owned());
        self.root.pointer(reference.strip_prefix('#')?)
    }
}

fn reduce(references: &mut References<'_>, schema: &Value, depth: usize) -> Value {
    let (mut flat, outer) = (Map::new(), references.open.len());
    flatten(references, schema, depth, &mut flat);
    let flat = Value::Object(flat);
    let choices: Vec<_> = flat["enum"].as_array().into_iter().flatten().filter(|choice| choice.is_string()).collect();
    let named = flat["type"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([&flat["type"]])
        .filter_map(Value::as_str)
        .find(|kind| *kind != "null");
    let kind = named.unwrap_or(match () {
        () if !flat["items"].is_null() => "array",
        () if !choices.is_empty() => "string",
        () => "object",
    });

    let mut reduced = json!({"type": kind});
    if kind == "object" {
        let properties = flat["properties"].as_object().into_iter().flatten();
        reduced["properties"] = Value::Object(
            properties.map(|(name, property)| (name.clone(), reduce(references, property, depth + 1))).collect(),
        );
    } else if kind == "array" {
        reduced["items"] = if flat["items"].is_object() {
            reduce(references, &flat["items"], depth + 1)
        } else {
            json!({"type": "string"})
        };
    }
    references.open.truncate(outer);
    if !choices.is_empty() {
        reduced["enum"] = json!(choices);
    }
    for key in ["description", "required", "format"] {
        if let Some(value) =
            flat.get(key).filter(|value| key != "format" || FORMATS.iter().any(|format| value == format))
        {
            reduced[key] = value.clone();
        }
    }
    reduced
}

/// Merges a schema, what it refers to, all of `allOf` and the first real variant of a choice.
fn flatten(references: &mut References<'_>, schema: &Value, depth: usize, flat: &mut Map<String, Value>) {
    if depth > MAX_DEPTH {
        return;
    }
    for (key, value) in schema.as_object().into_iter().flatten() {
        match (flat.entry(key).or_insert(Value::Null), value) {
            (Value::Object(known), Value::Object(more)) if key == "properties" => known.extend(more.clone()),
            (Value::Array(known), Value::Array(more)) if key == "required" => known.extend(more.clone()),
            (unknown @ Value::Null, _) => *unknown = value.clone(),
            _ => {}
        }
    }
    let variants = |key: &str| schema[key].as_array().into_iter().flatten();
    let target = schema["$ref"].as_str().and_then(|reference| references.follow(reference));
    let chosen = variants("anyOf").chain(variants("oneOf")).find(|variant| variant["type"] != "null");
    target
        .into_iter()
        .chain(variants("allOf"))
        .chain(chosen)
        .for_each(|part| flatten(references, part, depth + 1, flat));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_construct_that_the_server_refuses_is_rewritten() {
        let string = json!({"type": "string"});
        let cases = [
            (json!({"$ref": "#/$defs/s", "$defs": {"s": string}}), string.clone()),
            (json!({"anyOf": [{"type": "null"}, string]}), string.clone()),
            (json!({"type": ["null", "string"], "format": "uri"}), string.clone()),
            (json!({"type": "integer", "enum": [1]}), json!({"type": "integer"})),
            (json!({"enum": ["a", 1], "format": "date"}), json!({"type": "string", "enum": ["a"], "format": "date"})),
            (json!({"type": "array"}), json!({"type": "array", "items": string})),
            (json!({"$ref": "#"}), json!({"type": "object", "properties": {}})),
            (
                json!({"allOf": [{"properties": {"a": string}, "required": ["a"]}, {"properties": {"b": string}}]}),
                json!({"type": "object", "properties": {"a": string, "b": string}, "required": ["a"]}),
            ),
        ];
        for (schema, simple) in cases {
            assert_eq!(simplify(&schema), simple);
        }
    }
}
