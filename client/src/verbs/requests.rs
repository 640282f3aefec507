//! `show --requests`: what each request to the model held.

use agentd_protocol::method::{PastRequest, RequestItem, RequestKind, Requests};
use anyhow::Result;

use crate::{connection::Connection, terminal};

pub fn show(daemon: &mut Connection, name: &str, is_json: bool) -> Result<()> {
    let (mut from, mut sent) = (Some(1), Vec::<RequestItem>::new());
    while from.is_some() {
        let page = daemon.call(&Requests { conversation: name.to_owned(), from })?;
        for request in page.requests {
            if !is_json {
                terminal::print(&terminal::harmless(&describe(&request)))?;
            } else if request.kind == RequestKind::Summary {
                terminal::print_json(&request)?;
            } else {
                // A script gets every line whole.
                sent.truncate(request.unchanged);
                sent.extend(request.items.iter().cloned());
                terminal::print_json(&PastRequest { items: sent.clone(), ..request })?;
            }
        }
        from = page.next;
    }
    Ok(())
}

fn describe(request: &PastRequest) -> String {
    let what = if request.kind == RequestKind::Summary { "summary by" } else { "request to" };
    let mut lines = vec![format!("#{} turn {}: {what} {}", request.seq, request.turn, request.model)];
    if request.unchanged > 0 {
        lines.push(format!("  the first {} items of the request before, then:", request.unchanged));
    }
    lines.extend(request.items.iter().map(|RequestItem { role, chars, tokens, preview, .. }| {
        format!("  {role:<9} {chars:>7} chars {tokens:>6} tokens  {preview}")
    }));
    if !request.repairs.is_empty() {
        lines.push(format!(
            "  repairs: {}",
            request.repairs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        ));
    }
    lines.extend(request.usage.map(|usage| {
        format!("  counted: {} in ({} cached), {} out", usage.input_tokens, usage.cached_tokens, usage.output_tokens)
    }));
    lines.extend(request.error.iter().map(|error| format!("  failed: {error}")));
    lines.join("\n") + "\n\n"
}
