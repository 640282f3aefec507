//! The `shell` tool that OpenAI's models were trained on, mapped to and from our function of that name.

use std::sync::LazyLock;

use agentd_protocol::entry::Call;
use regex_lite::Regex;
use serde_json::{Map, Value, json};

use crate::provider::dialect;

pub const NAME: &str = "shell";

/// Several commands become one script, so that they run in order. Each ends as a result of ours does.
pub fn arguments(action: &Value) -> String {
    let commands: Vec<_> = action["commands"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let script = match commands[..] {
        [command] => command.to_owned(),
        _ => format!("(\n{}\n)", commands.join("\n)\necho \"[exit code $?]\"\n(\n")),
    };
    let arguments = json!({"command": script, "timeout_ms": action["timeout_ms"], "max_output_length": action["max_output_length"]});
    dialect::without_nulls(arguments).to_string()
}

/// The action as the model wrote it or, for another model's call, as it would have.
pub fn action(call: &Call, state: &Map<String, Value>) -> Value {
    state.get("action").cloned().unwrap_or_else(|| {
        let arguments = Value::Object(dialect::arguments_object(call));
        let [timeout_ms, max_output_length] = ["timeout_ms", "max_output_length"].map(|key| arguments[key].as_u64());
        let command = arguments["command"].as_str().unwrap_or_default();
        json!({"commands": [command], "timeout_ms": timeout_ms, "max_output_length": max_output_length})
    })
}

/// One entry for each of the action's commands.
pub fn output(call_id: &str, action: &Value, mut text: &str) -> Value {
    static EXIT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\[exit code (-?\d+)\](?:\n|$)").expect("the pattern is valid"));
    let count = action["commands"].as_array().map_or(1, Vec::len).max(1);
    let entries = (1..=count).map(|number| {
        let mut exits = EXIT.captures_iter(text);
        let exit = if number < count { exits.next() } else { exits.last() };
        let code = exit.as_ref().and_then(|exit| exit[1].parse::<i64>().ok());
        let range = exit.and_then(|exit| exit.get(0)).map_or(text.len()..text.len(), |exit| exit.range());
        let (stdout, rest) = (&text[..range.start], &text[range.end..]);
        text = rest;
        let outcome = match code {
            None if stdout.lines().next_back().is_some_and(|last| last.contains("timed out")) => {
                json!({"type": "timeout"})
            }
            code => json!({"type": "exit", "exit_code": code.unwrap_or(-1)}),
        };
        json!({"stdout": stdout, "stderr": if number == count { rest } else { "" }, "outcome": outcome})
    });
    let output: Value = entries.collect();
    dialect::without_nulls(
        json!({"type": "shell_call_output", "call_id": call_id, "max_output_length": action["max_output_length"], "output": output}),
    )
}
