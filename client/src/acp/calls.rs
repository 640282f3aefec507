//! Tool calls, their results and diffs, as an editor shows them.

use std::path::Path;

use agentd_protocol::{
    entry::{Call, ToolResult},
    text::fenced,
};
use serde_json::{Value, json};

use super::editor::text_block;
use crate::render;

pub fn started(call: &Call) -> Value {
    let kind = match call.name.as_str() {
        "shell" | "process" => "execute",
        "edit" | "write" => "edit",
        "recall" => "search",
        _ => "other",
    };
    let title = call.describe();
    json!({
        "toolCallId": call.id,
        "title": title.strip_prefix("$ ").unwrap_or(&title),
        "kind": kind,
        "status": "in_progress",
        "rawInput": serde_json::from_str::<Value>(&call.arguments).unwrap_or_else(|_| call.arguments.as_str().into()),
    })
}

pub fn finished(result: &ToolResult, workspace: &Path) -> Value {
    let mut update = match &result.diff {
        Some(diff) => changes([diff.as_str()], workspace),
        None => {
            let lines: Vec<_> =
                Some(result.output.trim_end().to_owned()).into_iter().chain(render::result_remarks(result)).collect();
            let text = lines.join("\n");
            json!({"content": Vec::from_iter((!text.is_empty()).then(|| code(text.trim_start_matches('\n'))))})
        }
    };
    let is_error = |note: &String| !note.starts_with("still running");
    let has_failed = result.exit_code.map_or(result.note.as_ref().is_some_and(is_error), |code| code != 0);
    update["toolCallId"] = result.call_id.as_str().into();
    update["status"] = if has_failed { "failed" } else { "completed" }.into();
    update
}

pub fn code(text: &str) -> Value {
    json!({"type": "content", "content": text_block(&(fenced("", text) + "\n"))})
}

/// The `content` and `locations` of these unified diffs. One that is cut short or binary is shown as text.
pub fn changes<'a>(diffs: impl IntoIterator<Item = &'a str>, workspace: &Path) -> Value {
    let (mut content, mut locations) = (Vec::new(), Vec::new());
    for diff in diffs {
        let Some(hunks) = hunks(diff).filter(|hunks| !hunks.is_empty()) else {
            content.extend((!diff.is_empty()).then(|| code(diff)));
            continue;
        };
        for Hunk { name, line, old, new } in hunks {
            let path = workspace.join(name);
            content.push(json!({"type": "diff", "path": path, "oldText": old, "newText": new}));
            locations.push(json!({"path": path, "line": line}));
        }
    }
    json!({"content": content, "locations": locations})
}

struct Hunk<'a> {
    name: &'a str,
    line: usize,
    /// Absent for a new file.
    old: Option<String>,
    new: String,
}

fn hunks(diff: &str) -> Option<Vec<Hunk<'_>>> {
    let (mut hunks, mut lines) = (Vec::new(), diff.split_inclusive('\n').peekable());
    let (mut old_name, mut new_name) = (None, None);
    while let Some(line) = lines.next() {
        match line.trim_end_matches('\n').split_once(' ') {
            Some(("---", name)) => old_name = name.strip_prefix("a/"),
            Some(("+++", name)) => new_name = name.strip_prefix("b/"),
            Some(("@@", ranges)) => {
                let (old_range, new_range) = ranges.strip_prefix('-')?.strip_suffix(" @@")?.split_once(" +")?;
                let ((_, mut old_left), (start, mut new_left)) = (range(old_range)?, range(new_range)?);
                let (mut old, mut new) = (String::new(), String::new());
                while old_left + new_left > 0 {
                    let (sign, text) = lines.next()?.split_at_checked(1).filter(|(sign, _)| " -+".contains(sign))?;
                    let lacks_newline = lines.next_if(|line| line.starts_with('\\')).is_some();
                    let text = if lacks_newline { text.strip_suffix('\n')? } else { text };
                    for (side, left, other_sign) in [(&mut old, &mut old_left, "+"), (&mut new, &mut new_left, "-")] {
                        if sign != other_sign {
                            *left = left.checked_sub(1)?;
                            side.push_str(text);
                        }
                    }
                }
                hunks.push(Hunk { name: new_name.or(old_name)?, line: start, old: old_name.map(|_| old), new });
            }
            Some(("diff" | "new" | "old" | "deleted", _)) => {}
            _ => return None,
        }
    }
    Some(hunks)
}

/// The first line and the number of lines.
fn range(text: &str) -> Option<(usize, usize)> {
    let (start, count) = text.split_once(',').unwrap_or((text, "1"));
    start.parse().ok().zip(count.parse().ok())
}
