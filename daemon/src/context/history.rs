//! The requests that a conversation made, rebuilt from its log.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Body, Repair, Seq, Shape, Status},
    method::{PastRequest, RequestItem, RequestKind, RequestPage},
};
use anyhow::Result;

use super::{Context, report::spell_out, tokens::Meter};
use crate::{provider::Item, store::Log, text};

const PREVIEW_CHARS: usize = 80;
const PAGE_ITEMS: usize = 5000;

pub async fn requests(log: Arc<Log>, from: Seq) -> Result<RequestPage> {
    let counter = Meter::new().counter().await?;
    let describe = move |item: &Item, role: Option<&str>| {
        Vec::from_iter(spell_out(item).into_iter().map(|message| RequestItem {
            role: role.map_or(message.role, String::from),
            seq: message.seq,
            chars: message.text.chars().count(),
            tokens: counter.text(&message.text),
            preview: text::one_line(&message.text, PREVIEW_CHARS),
        }))
    };
    tokio::task::spawn_blocking(move || read_page(&log, from, describe)).await?
}

fn read_page(
    log: &Arc<Log>,
    from: Seq,
    describe: impl Fn(&Item, Option<&str>) -> Vec<RequestItem>,
) -> Result<RequestPage> {
    let mut context = Context::load(log.clone(), (from - 1).min(log.last_seq()))?;
    let (mut requests, mut size) = (Vec::new(), 0);
    // The previous request's items, each with the number of lines that it took.
    let mut sent: Vec<(Arc<Item>, usize)> = Vec::new();
    for seq in from..=log.last_seq() {
        if size > PAGE_ITEMS {
            return Ok(RequestPage { requests, next: Some(seq) });
        }
        let entry = log.entry(seq)?;
        let request = |kind, usage| PastRequest {
            seq,
            turn: entry.turn,
            model: context.model.clone(),
            kind,
            unchanged: 0,
            items: Vec::new(),
            repairs: shape_repairs(context.shape()),
            usage,
            error: None,
        };
        let request = match &entry.body {
            Body::Reply(reply) => {
                let mut request = request(RequestKind::Step, reply.usage);
                request.repairs.extend(&reply.repairs);
                Some(request)
            }
            Body::Retry { reason, .. } => {
                Some(PastRequest { error: Some(reason.clone()), ..request(RequestKind::Retry, None) })
            }
            Body::TurnFinished(outcome) if matches!(outcome.status, Status::ContentFilter | Status::Quota) => {
                Some(PastRequest { error: outcome.error.clone(), ..request(RequestKind::Retry, None) })
            }
            Body::Compaction(compaction) => Some(request(RequestKind::Summary, Some(compaction.usage))),
            _ => None,
        };
        if let Some(mut request) = request {
            // A summary was asked for in the background, at a moment that the log does not keep.
            if request.kind != RequestKind::Summary {
                let prompt = context.prompt();
                let tools = Some(prompt.tools.item()).filter(|_| !prompt.tools.is_empty());
                let items: Vec<_> = [&prompt.instructions].into_iter().chain(tools).chain(&prompt.items).collect();
                sent.truncate(sent.iter().zip(&items).take_while(|((old, _), new)| Arc::ptr_eq(old, new)).count());
                request.unchanged = sent.iter().map(|(_, lines)| lines).sum();
                for item in &items[sent.len()..] {
                    let lines = describe(item, tools.filter(|tools| Arc::ptr_eq(tools, item)).map(|_| "tools"));
                    sent.push((Arc::clone(item), lines.len()));
                    request.items.extend(lines);
                }
            }
            size += request.items.len() + 1;
            requests.push(request);
        }
        context.read(entry)?;
    }
    Ok(RequestPage { requests, next: None })
}

fn shape_repairs(shape: Shape) -> Vec<Repair> {
    let steps = [
        (Shape::Untagged, Repair::UntaggedInstructions),
        (Shape::Plain, Repair::PlainInstructions),
        (Shape::Outline, Repair::OutlinedRules),
    ];
    steps.into_iter().filter(|(step, _)| *step <= shape).map(|(_, repair)| repair).collect()
}
