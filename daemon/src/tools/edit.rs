//! `edit` and `write`: create files and replace text in them. The container's init does the work.

use std::path::PathBuf;

use agentd_protocol::prompt::Tool;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Finished, Toolbox};
use crate::sandbox::Edit;

pub const NAME: &str = "edit";

/// Only a small model is offered it.
pub const WRITE: &str = "write";

#[derive(Deserialize)]
pub struct Written {
    path: PathBuf,
    content: String,
}

pub fn definition() -> Tool {
    let text = json!({"type": "string"});
    let edit = json!({"type": "object", "properties": {"path": text, "old": text, "new": text, "all": {"type": "boolean"}}, "required": ["path", "new"]});
    Tool {
        name: NAME.into(),
        description: "Replace exact text, which must be unique unless all is set. Without old, write the whole file. All edits are made, or none.".into(),
        parameters: json!({"type": "object", "properties": {"edits": {"type": "array", "items": edit}}, "required": ["edits"]}),
    }
}

pub async fn run(toolbox: &Toolbox<'_>, mut arguments: Value) -> Result<Finished, String> {
    // Models often give a single edit without the list.
    let edits = arguments.get_mut("edits").map(Value::take).unwrap_or_else(|| json!([arguments]));
    let edits = Vec::<Edit>::deserialize(edits).map_err(|error| format!("invalid arguments: {error}"))?;
    if edits.is_empty() {
        return Err("there are no edits".into());
    }
    apply(toolbox, edits).await
}

pub async fn write(toolbox: &Toolbox<'_>, Written { path, content }: Written) -> Result<Finished, String> {
    apply(toolbox, vec![Edit { path, old: None, new: content, all: None, is_lean: true }]).await
}

async fn apply(toolbox: &Toolbox<'_>, mut edits: Vec<Edit>) -> Result<Finished, String> {
    for edit in &mut edits {
        edit.is_lean = toolbox.is_lean;
    }
    let edited =
        toolbox.workbench.container()?.edit(toolbox.policy, edits).await.map_err(|error| format!("{error:#}"))?;
    let mut finished = Finished::saying(&edited.iter().map(|file| format!("{}\n", file.summary)).collect::<String>());
    finished.result.diff = Some(edited.into_iter().map(|file| file.diff).collect());
    Ok(finished)
}
