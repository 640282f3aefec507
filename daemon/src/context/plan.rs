//! What a compaction keeps and where it cuts. Nothing here does I/O.

use std::{collections::HashSet, sync::Arc};

use agentd_protocol::entry::{Compaction, Kept, Seq};

use super::{Context, tokens::Counter};
use crate::{
    config,
    provider::{Item, Message},
    text,
    tools::OutputLimits,
};

/// These are never stubbed while anything else can give way.
const RECENT_RESULTS: usize = 3;

/// For the heading of a kept message.
const HEADING_TOKENS: u64 = 8;
const COMMAND_CHARS: usize = 120;

/// For the files, and again for the calls. Each compaction stores them anew.
const MAX_LEDGER_TOKENS: u64 = 2000;

/// The sizes that follow from a model's window, in tokens.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// The window less room for the reply.
    pub usable: u64,
    pub threshold: u64,
    pub limit: u64,
}

/// What each part of a compacted context may take, in tokens.
#[derive(Clone, Copy)]
pub struct Budgets {
    /// Raised above the configured one where instructions and the request alone come close to that.
    pub threshold: u64,
    pub fixed: u64,
    pub summary: u64,
    request: u64,
    /// What lies between the parts that always stay and the threshold.
    room: u64,
}

impl Bounds {
    pub fn new(window: u64, settings: &config::Compaction) -> Self {
        let usable = window - (window / 8).min(32_000);
        let limit = settings.limit.tokens(usable);
        let threshold = settings.threshold.map_or((usable * 6 / 10).min(200_000), |threshold| threshold.tokens(usable));
        Self { usable, threshold: threshold.min(limit), limit }
    }

    /// Sized so that the results of one step, at some three characters a token, leave room for others.
    pub fn output_limits(&self, calls: usize) -> OutputLimits {
        let step = self.limit as usize / calls.max(1);
        OutputLimits { default: (step * 2 / 3).clamp(200, 20_000), max: step.clamp(200, 1 << 20) }
    }
}

impl Budgets {
    pub fn new(context: &Context, bounds: &Bounds, counter: &Counter) -> Self {
        let fixed = counter.fixed(&context.tools, &context.instructions);
        let request = bounds.limit.saturating_sub(fixed) * 6 / 10;
        let stays = fixed + user_messages(context).next_back().map_or(0, |message| counter.item(message).min(request));
        let threshold = bounds.threshold.max((stays * 3 / 2).min(stays.midpoint(bounds.limit)));
        let room = threshold.saturating_sub(stays);
        Self { threshold, fixed, summary: (room / 5).clamp(40, 4000), request, room }
    }
}

/// A compaction, still without its summary, that keeps the items from `cut` on. `changed` holds the
/// files that the running turn has changed.
pub fn compaction(
    context: &Context,
    cut: usize,
    changed: Vec<String>,
    budgets: &Budgets,
    counter: &Counter,
) -> Compaction {
    let before = context.items.get(cut).map_or(context.seq + 1, |first_kept| first_kept.seq);
    let rules = context.sections.values().map(|(seq, _)| *seq).chain(context.pins.iter().map(|pin| pin.seq));
    let rules = rules.chain(context.steers.iter().map(|(seq, _)| *seq));
    let rules =
        rules.chain(context.offered.iter().map(|(seq, _)| *seq)).chain(context.reshaped.iter().map(|(seq, ..)| *seq));
    let mut kept: Vec<_> = rules.map(|seq| Kept { seq, chars: None }).collect();
    kept.extend(
        context.plan.iter().map(|(seq, plan)| Kept { seq: *seq, chars: counter.chars_within(plan, budgets.room / 12) }),
    );
    kept.extend(kept_messages(context, before, budgets, counter));
    kept.sort_by_key(|kept| kept.seq);

    let earlier = context.record.as_ref().map(|record| &record.compaction);
    let calls = earlier.into_iter().flat_map(|earlier| earlier.commands.clone()).chain(commands(&context.items[..cut]));
    let mut files: Vec<_> = earlier
        .into_iter()
        .flat_map(|earlier| earlier.files.clone())
        .chain(context.files.clone())
        .chain(changed)
        .rev()
        .collect();
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.clone()));
    files.reverse();
    let ledger_tokens = (budgets.room / 20).min(MAX_LEDGER_TOKENS);
    Compaction {
        before,
        kept,
        commands: newest_within(calls.collect(), ledger_tokens, counter),
        files: newest_within(files, ledger_tokens, counter),
        previous: context.record.as_ref().map(|record| record.seq),
        tokens_before: budgets.fixed + counter.items(&context.prompt().items),
        ..Compaction::default()
    }
}

/// The first step that a summary of the entries up to `covered` has not seen.
pub fn first_unseen(items: &[Arc<Item>], covered: Seq) -> usize {
    items.iter().position(|item| starts_step(item) && item.seq > covered).unwrap_or(items.len())
}

/// History is cut only ahead of these, so that a call never loses its result.
pub fn starts_step(item: &Item) -> bool {
    matches!(item.message, Message::User(_) | Message::Reply(_))
}

/// The first item that stays: all that the summary has not seen, and the latest steps that fit.
pub fn cut(items: &[Arc<Item>], covered: Seq, budgets: &Budgets, counter: &Counter) -> usize {
    let total = counter.items(items);
    let (mut cut, mut tokens, mut steps) = (items.len(), 0, 0);
    for (index, item) in items.iter().enumerate().rev() {
        tokens += counter.item(item);
        if !starts_step(item) {
            continue;
        }
        steps += 1;
        let allowed = match item.message {
            Message::User(_) if index + 1 == items.len() => budgets.request,
            _ if steps <= RECENT_RESULTS => (budgets.room * 2 / 5).min(total * 2 / 3),
            _ => (budgets.room / 5).min(total / 2),
        };
        if item.seq <= covered && tokens > allowed {
            break;
        }
        cut = index;
    }
    cut
}

/// The running request, then the first message, then the newest ones.
fn kept_messages(context: &Context, before: Seq, budgets: &Budgets, counter: &Counter) -> Vec<Kept> {
    let mut messages: Vec<_> = user_messages(context).collect();
    let mut kept = Vec::new();
    let mut keep = |item: &Item, allowed: u64| {
        if let Message::User(text) = &item.message {
            let chars = (counter.item(item) > allowed).then(|| counter.chars_within(text, allowed)).flatten();
            kept.push(Kept { seq: item.seq, chars });
        }
        counter.item(item).min(allowed) + HEADING_TOKENS
    };
    if let Some(request) = messages.pop().filter(|request| request.seq < before) {
        keep(request, budgets.request);
    }
    messages.retain(|message| message.seq < before);
    let mut room = budgets.room / 5;
    let Some((first, later)) = messages.split_first() else { return kept };
    for message in [first].into_iter().chain(later.iter().rev()) {
        // One long message must not take it all from the others.
        let allowed = if later.is_empty() { room } else { room.min(budgets.room / 8) };
        if allowed < counter.item(message).min(4 * HEADING_TOKENS) {
            break;
        }
        room = room.saturating_sub(keep(message, allowed));
    }
    kept
}

fn user_messages(context: &Context) -> impl DoubleEndedIterator<Item = &Arc<Item>> {
    let kept = context.record.iter().flat_map(|record| &record.messages);
    kept.chain(context.items.iter().filter(|item| matches!(item.message, Message::User(_))))
}

/// A line for each call, with the entry and the last line of its result.
fn commands(items: &[Arc<Item>]) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let Message::Reply(reply) = &item.message else { continue };
        for (call, result) in reply.calls().zip(&items[index + 1..]) {
            let Message::Result { text, .. } = &result.message else { continue };
            let ending = text.lines().next_back().filter(|line| line.starts_with('[') && !line.starts_with(STUB_START));
            let (call, ending) =
                (text::one_line(&call.describe(), COMMAND_CHARS), text::one_line(ending.unwrap_or_default(), 40));
            lines.push(format!("{}: {call} {ending}", result.seq).trim_end().to_owned());
        }
    }
    lines
}

pub fn newest_within(mut lines: Vec<String>, mut room: u64, counter: &Counter) -> Vec<String> {
    let fits = |line: &&String| room.checked_sub(counter.text(line) + 1).map(|left| room = left).is_some();
    let fitting = lines.iter().rev().take_while(fits).count();
    lines.split_off(lines.len() - fitting)
}

const STUB_START: &str = "[output removed";

/// The line that replaces a tool's result, if that makes it shorter.
pub fn stub(item: &Item) -> Option<Message> {
    let Message::Result { call_id, text } = &item.message else { return None };
    let stub = format!("{STUB_START} to save room: recall seq {} has it]", item.seq);
    (text.len() > 2 * stub.len()).then(|| Message::Result { call_id: call_id.clone(), text: stub })
}

/// The entry before which results become stubs, so as to free `wanted` tokens or at least `needed`.
pub fn stubs(items: &[Arc<Item>], needed: u64, wanted: u64, counter: &Counter) -> Option<Seq> {
    let mut results: Vec<_> = items.iter().filter(|item| matches!(item.message, Message::Result { .. })).collect();
    results.sort_by_key(|result| result.seq);
    results.truncate(results.len().saturating_sub(RECENT_RESULTS));
    let (mut freed, mut before) = (0, None);
    for result in results {
        let Some(stub) = stub(result).filter(|_| freed < wanted) else { continue };
        freed += counter.item(result).saturating_sub(counter.item(&Item::new(result.seq, stub)));
        before = Some(result.seq + 1);
    }
    before.filter(|_| freed >= needed)
}
