//! The tools of the set-up for small models: fewer than the usual ones, and with no optional parameter.

use std::sync::LazyLock;

use agentd_protocol::prompt::Tool;
use serde_json::{Value, json};

use super::{edit, shell};
use crate::provider::Tools;

pub static DEFINITIONS: LazyLock<Tools> = LazyLock::new(|| {
    Tools::new(vec![
        tool(shell::NAME, &["command"], "Run a bash command."),
        tool(edit::NAME, &["path", "old", "new"], "Replace the text old with new in a file."),
        tool(edit::WRITE, &["path", "content"], "Create a file."),
    ])
});

fn tool(name: &str, parameters: &[&str], description: &str) -> Tool {
    let properties: Value = parameters.iter().map(|name| (*name, json!({"type": "string"}))).collect();
    Tool {
        name: name.into(),
        description: description.into(),
        parameters: json!({"type": "object", "properties": properties, "required": parameters}),
    }
}
