//! Taking up the turns that an earlier daemon left unfinished.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use agentd_protocol::{
    entry::{Body, Content, Cut, Outcome, Reply, Seq, Status, ToolResult},
    method::Source,
};
use anyhow::Result;
use tokio::sync::SetOnce;

use super::{Conversation, Job, Origin, checkpoint::Checkpoint, turn::Tally};
use crate::{
    context::{Context, OUTCOME_UNKNOWN},
    store::Log,
    text,
};

/// After longer than this, the user no longer expects commands to run.
const MAX_DOWNTIME: Duration = Duration::from_secs(5 * 60);

/// A turn that keeps taking the daemon down must not do so for ever.
const MAX_RECOVERIES: u32 = 2;

/// Of a checkpoint's output, for the model. The log keeps the rest.
const OUTPUT_CHARS: usize = 2000;

/// Queues the conversation's open turns again, to go on if `may_resume` and it is not too late.
pub fn requeue(conversation: &Arc<Conversation>, may_resume: bool) -> Result<()> {
    let header = conversation.log.header();
    let last_entry = UNIX_EPOCH + Duration::from_millis(header.updated);
    let last_alive = Checkpoint::of(conversation).written_at().unwrap_or(last_entry).max(last_entry);
    let is_recent = last_alive.elapsed().unwrap_or_default() < MAX_DOWNTIME;
    let origin = if may_resume && is_recent { Origin::Recovery } else { Origin::Abandoned };

    let mut queue = conversation.queue.lock();
    for (turn, first_seq) in header.open_turns {
        match conversation.log.entry(first_seq).map(|entry| entry.body) {
            Ok(Body::TurnQueued(spec) | Body::TurnStarted(spec)) => {
                let cancel = conversation.closing.child_token();
                conversation
                    .enqueue(&mut queue, Job { turn, first_seq, spec, origin, unstored: SetOnce::new(), cancel });
            }
            other => {
                let error = other.err().map(|error| format!("{error:#}"));
                conversation.log.append(turn, Body::TurnFinished(Outcome::new(Status::Failed, error)))?;
            }
        }
    }
    Ok(())
}

/// Logs what the crash cut short, and returns what the turn had used until then, and whether it goes on.
pub fn salvage(conversation: &Conversation, context: &mut Context, job: &Job) -> Result<(Tally, bool)> {
    let log = &conversation.log;
    let (tally, recoveries, last_request) = review(log, job)?;
    let previews = Checkpoint::of(conversation).read();

    for call in context.open_calls().to_vec() {
        let source = Source::Output { call_id: call.id.clone() };
        let whole = previews.iter().find(|preview| preview.source == source).map_or("", |preview| &preview.text);
        let output = text::shorten(whole, OUTPUT_CHARS);
        let omitted_bytes = whole.len().saturating_sub(output.len()) as u64;
        let result = ToolResult {
            call_id: call.id,
            name: call.name,
            output,
            omitted_bytes,
            note: Some(OUTCOME_UNKNOWN.into()),
            ..ToolResult::default()
        };
        log.append_with_output(
            job.turn,
            Body::ToolResult(result),
            (omitted_bytes > 0).then(|| whole.to_owned().into()),
        )?;
    }
    let is_current = |after| (last_request..=log.last_seq()).contains(&after);
    if let Some(preview) =
        previews.into_iter().find(|preview| preview.source == Source::Text && is_current(preview.after))
    {
        context.append(Body::Reply(interrupted_reply(preview.text)))?;
    }

    let goes_on = job.origin == Origin::Recovery && recoveries < MAX_RECOVERIES;
    if goes_on {
        context.append(Body::TurnRecovered)?;
    }
    context.catch_up()?;
    Ok((tally, goes_on))
}

pub fn interrupted_reply(text: String) -> Reply {
    Reply { parts: vec![Content::Text { text }.into()], cut: Some(Cut::Interrupted), ..Reply::default() }
}

/// What the turn has used, the crashes that it has survived, and the entry that ended its last request.
fn review(log: &Log, job: &Job) -> Result<(Tally, u32, Seq)> {
    let (mut tally, mut recoveries, mut last_request) = (Tally::default(), 0, job.first_seq);
    let mut was_suspended = false;
    for seq in job.first_seq..=log.last_seq() {
        let entry = log.entry(seq)?;
        match entry.body {
            _ if entry.turn != job.turn => {}
            Body::Reply(reply) => {
                tally.count(&reply);
                last_request = seq;
            }
            Body::Retry { .. } => last_request = seq,
            Body::Compaction(compaction) => tally.usage += compaction.usage,
            Body::Denied(denial) => tally.denied.push(denial),
            Body::TurnSuspended => was_suspended = true,
            Body::TurnRecovered => recoveries += u32::from(!std::mem::take(&mut was_suspended)),
            _ => {}
        }
    }
    Ok((tally, recoveries, last_request))
}
