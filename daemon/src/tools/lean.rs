//! The tools of the set-up for small models: fewer than the usual ones, and with no optional parameter.

use agentd_protocol::prompt::Tool;
use serde_json::{Value, json};

use super::{edit, recall, shell};
use crate::provider::Tools;

/// Until a compaction, there is nothing to recall.
pub fn definitions(is_compacted: bool) -> Tools {
    let mut tools = vec![
        tool(shell::NAME, &["command"], "Run a bash command."),
        tool(edit::NAME, &["path", "old", "new"], "Replace the text old with new in a file."),
        tool(edit::WRITE, &["path", "content"], "Create a file."),
    ];
    if is_compacted {
        tools.push(tool(recall::NAME, &["query"], "Search what was said earlier in this conversation, by keywords."));
    }
    Tools::new(tools)
}

fn tool(name: &str, parameters: &[&str], description: &str) -> Tool {
    let properties: Value = parameters.iter().map(|name| (*name, json!({"type": "string"}))).collect();
    Tool {
        name: name.into(),
        description: description.into(),
        parameters: json!({"type": "object", "properties": properties, "required": parameters}),
    }
}
