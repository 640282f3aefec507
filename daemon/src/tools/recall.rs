//! `recall`: search and read the whole log, whatever has left the context.

use agentd_protocol::entry::Seq;
use agentd_protocol::prompt::Tool;
use serde::Deserialize;
use serde_json::json;

use super::{Finished, Toolbox};
use crate::{store, text};

pub const NAME: &str = "recall";

const MAX_HITS: usize = 8;

#[derive(Deserialize)]
pub struct Arguments {
    query: Option<String>,
    seq: Option<Seq>,
    offset: Option<usize>,
}

pub fn definition() -> Tool {
    Tool {
        name: NAME.into(),
        description: "Search this conversation's whole log, with compacted and omitted output, by a few keywords. Or read entry seq from offset.".into(),
        parameters: json!({
            "type": "object",
            "properties": {"query": {"type": "string"}, "seq": {"type": "integer"}, "offset": {"type": "integer"}},
        }),
    }
}

pub async fn run(toolbox: &Toolbox<'_>, arguments: Arguments) -> Result<Finished, String> {
    let (log, max_chars) = (toolbox.log, toolbox.limits.default);
    // Some models fill in every parameter, with 0 or "" for those that they do not mean.
    match (arguments.seq.filter(|seq| *seq > 0), arguments.query.filter(|query| !query.trim().is_empty())) {
        (Some(seq), _) if seq > log.last_seq() => Err(format!("the log ends at entry {}", log.last_seq())),
        (Some(seq), _) => {
            let whole = store::readable_text(log, seq).map_err(|error| format!("{error:#}"))?;
            let start = whole.floor_char_boundary(arguments.offset.unwrap_or(0));
            let page = text::head(&whole[start..], max_chars);
            let (end, total) = (start + page.len(), whole.len());
            let note = if end < total {
                format!("entry {seq} goes on at offset {end} of {total}")
            } else {
                format!("end of entry {seq}")
            };
            Ok(Finished::saying(page).with_note(note))
        }
        (None, Some(query)) => {
            let hits = toolbox.searcher.search(log, &query, MAX_HITS).await.map_err(|error| format!("{error:#}"))?;
            let lines: String =
                hits.iter().map(|hit| format!("seq {} offset {}: {}\n", hit.seq, hit.offset, hit.excerpt)).collect();
            Ok(Finished::saying(if hits.is_empty() {
                "Nothing matches. Try other words."
            } else {
                text::head(&lines, max_chars)
            }))
        }
        (None, None) => Err("give a query or a seq".into()),
    }
}
