//! Every kind of tool that a caller runs itself, as a plain function and back.

use std::collections::HashMap;

use agentd_protocol::{entry::Call, prompt::Tool};
use serde_json::{Value, json};

use super::read_parts;
use crate::{
    context::OUTCOME_UNKNOWN,
    gateway::{
        dialect::{custom, unsupported_type},
        draft::{Draft, Parts},
        error::ApiError,
        fields::{Fields, elements},
    },
    text,
};

/// The longest name of a function that every provider takes.
const MAX_NAME_CHARS: usize = 64;

const PATCH_DESCRIPTION: &str = "Create, change or delete one file. To create, start every line of the diff with `+`. \
    To change, open each section with `@@`, then give lines that start with a space (context), `-` or `+`.";

/// What each function that the model sees stands for, by its name.
#[derive(Default)]
pub struct ToolTable(HashMap<String, Original>);

struct Original {
    kind: Kind,
    name: String,
    namespace: Option<String>,
}

enum Kind {
    Function,
    Custom,
    /// With its `environment`.
    Shell(Value),
    Patch,
    Search,
}

impl ToolTable {
    pub(super) fn offer(
        &mut self,
        draft: &mut Draft,
        mut tool: Fields,
        namespace: Option<&str>,
    ) -> Result<(), ApiError> {
        let kind = match tool.require::<String>("type")?.as_str() {
            "namespace" => {
                let name: String = tool.require("name")?;
                return tool.each("tools", |tool| self.offer(draft, tool, Some(&name)));
            }
            "function" => draft.function(tool, "parameters").map(|()| Kind::Function)?,
            "custom" => {
                draft.tools.push(custom::tool(tool)?);
                Kind::Custom
            }
            "shell" => {
                let environment = tool.take("environment")?.unwrap_or(json!({"type": "local"}));
                draft.tools.push(shell_tool(&environment));
                Kind::Shell(environment)
            }
            "apply_patch" => {
                draft.tools.push(patch_tool());
                Kind::Patch
            }
            "tool_search" if tool.get("execution") == "client" => {
                tool.0.insert("name".into(), "tool_search".into());
                draft.function(tool, "parameters").map(|()| Kind::Search)?
            }
            kind => {
                draft.omit(format!("tools.{kind}"));
                return Ok(());
            }
        };
        let Some(mut function) = draft.tools.pop() else { return Ok(()) };
        let original = Original { kind, name: function.name.clone(), namespace: namespace.map(String::from) };
        function.name = flat_name(namespace, &function.name);
        // Each search may find a tool again.
        if !self.0.contains_key(&function.name) {
            self.0.insert(function.name.clone(), original);
            draft.tools.push(function);
        }
        Ok(())
    }

    pub(super) fn read_output(&mut self, draft: &mut Draft, kind: &str, item: &mut Fields) -> Result<Parts, ApiError> {
        let mut parts = Parts::default();
        match kind {
            "function_call_output" | "custom_tool_call_output" => return read_parts(item, "output"),
            "shell_call_output" => item.each("output", |mut command| {
                let [stdout, stderr] = [command.or_default::<String>("stdout")?, command.or_default("stderr")?];
                let code = command.get("outcome")["exit_code"].as_i64();
                let ending = code.map_or("[timed out]".into(), |code| format!("[exit code {code}]"));
                let lines = [&stdout, &stderr, &ending].map(|text| text.strip_suffix('\n').unwrap_or(text));
                lines.into_iter().filter(|text| !text.is_empty()).for_each(|text| parts.text(text.to_owned()));
                Ok(())
            })?,
            "apply_patch_call_output" => {
                parts.text(item.require("status")?);
                item.take("output")?.into_iter().for_each(|output| parts.text(output));
            }
            "tool_search_output" => {
                let known = draft.tools.len();
                item.each("tools", |tool| self.offer(draft, tool, None))?;
                let found: Vec<_> = draft.tools[known..].iter().map(|tool| tool.name.as_str()).collect();
                parts.text(format!("Tools that you can now call, besides the earlier ones: [{}]", found.join(", ")));
            }
            kind => return Err(unsupported_type(kind)),
        }
        Ok(parts)
    }

    /// Whether a call's item holds its arguments as the model writes them.
    pub(super) fn is_function(&self, name: &str) -> bool {
        self.0.get(name).is_none_or(|original| matches!(original.kind, Kind::Function))
    }

    /// A call as the caller's own kind of item, without an id and a status.
    pub(super) fn item(&self, call_id: &str, name: &str, arguments: &str) -> Value {
        let original = self.0.get(name);
        let name = original.map_or(name, |original| &original.name);
        let parsed = || serde_json::from_str::<Value>(arguments).unwrap_or_default();
        let mut item = match original.map(|original| &original.kind) {
            None | Some(Kind::Function) => json!({"type": "function_call", "name": name, "arguments": arguments}),
            Some(Kind::Custom) => json!({"type": "custom_tool_call", "name": name, "input": custom::input(arguments)}),
            Some(Kind::Search) => json!({"type": "tool_search_call", "execution": "client", "arguments": parsed()}),
            Some(Kind::Patch) => json!({"type": "apply_patch_call", "operation": parsed()}),
            Some(Kind::Shell(environment)) => {
                let arguments = parsed();
                let [timeout, length] = ["timeout_ms", "max_output_length"].map(|name| arguments[name].as_u64());
                let commands = Vec::from_iter(arguments["command"].as_str());
                let action = json!({"commands": commands, "timeout_ms": timeout, "max_output_length": length});
                json!({"type": "shell_call", "action": action, "environment": environment})
            }
        };
        item["call_id"] = call_id.into();
        if let Some(namespace) = original.and_then(|original| original.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        item
    }
}

pub(super) fn read_call(draft: &mut Draft, kind: &str, mut item: Fields) -> Result<(), ApiError> {
    // The hosted shell's output is missing where its response was cut short.
    let is_hosted = item.get("environment")["type"] == "container_reference";
    let (name, arguments): (String, _) = match kind {
        "function_call" => (item.require("name")?, item.or_default("arguments")?),
        "custom_tool_call" => (item.require("name")?, custom::arguments(&item.require::<String>("input")?)),
        "tool_search_call" => ("tool_search".into(), item.value("arguments").to_string()),
        "apply_patch_call" => ("apply_patch".into(), item.value("operation").to_string()),
        "shell_call" => {
            let mut action: Fields = item.require("action")?;
            let command = action.require::<Vec<String>>("commands")?.join("\n");
            action.0.retain(|_, value| !value.is_null());
            action.0.insert("command".into(), command.into());
            ("shell".into(), Value::Object(action.0).to_string())
        }
        kind => return Err(unsupported_type(kind)),
    };
    let call = Call { id: item.require("call_id")?, name: flat_name(item.get("namespace").as_str(), &name), arguments };
    draft.call(call, is_hosted.then(|| format!("[{OUTCOME_UNKNOWN}]")));
    Ok(())
}

/// The function that a `tool_choice` names.
pub(super) fn chosen(choice: &Value) -> Option<String> {
    match choice["type"].as_str()? {
        "function" | "custom" => Some(flat_name(choice["namespace"].as_str(), choice["name"].as_str()?)),
        kind @ ("shell" | "apply_patch") => Some(kind.to_owned()),
        _ => None,
    }
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    let Some(namespace) = namespace else { return name.to_owned() };
    let whole = format!("{}__{name}", namespace.trim_end_matches('_'));
    if whole.len() <= MAX_NAME_CHARS {
        return whole;
    }
    format!("{}_{}", text::head(name, MAX_NAME_CHARS - 9), &blake3::hash(whole.as_bytes()).to_hex()[..8])
}

fn shell_tool(environment: &Value) -> Tool {
    let mut description = "Run a shell command, with no terminal and no input.".to_owned();
    for skill in elements(&environment["skills"]) {
        let [name, about, path] = ["name", "description", "path"].map(|key| skill[key].as_str().unwrap_or_default());
        description += &format!("\nThe skill {name}: {about} Read {path}/SKILL.md before you use it.");
    }
    let properties = json!({"command": {"type": "string"}, "timeout_ms": {"type": "integer"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["command"]});
    Tool { name: "shell".into(), description, parameters }
}

fn patch_tool() -> Tool {
    let kind = json!({"type": "string", "enum": ["create_file", "update_file", "delete_file"]});
    let properties = json!({"type": kind, "path": {"type": "string"}, "diff": {"type": "string"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["type", "path"]});
    Tool { name: "apply_patch".into(), description: PATCH_DESCRIPTION.into(), parameters }
}
