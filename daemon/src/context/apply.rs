//! What each entry of the log does to a context.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Body, Call, Compaction, Cut, Entry, Reply, Section, Seq, Status, ToolResult},
    method::Pin,
};

use super::{Context, NOTE_START, OUTCOME_UNKNOWN, PRIMER, Reported, plan, record};
use crate::{
    provider::{Item, Message, Tools},
    tools,
};

impl Context {
    pub(super) fn apply(&mut self, Entry { seq, turn, body, .. }: Entry) {
        match body {
            Body::TurnStarted(spec) => {
                self.turn = turn;
                self.has_begun_turn = false;
                self.open_calls.clear();
                self.model = spec.model;
                let has_message = spec.text.is_some();
                self.start_turn(seq, spec.text);
                if let Some(schema) = spec.terms.schema.filter(|_| has_message) {
                    self.add_note(
                        seq,
                        &format!("Give your final answer as JSON alone, fitting this JSON Schema:\n{schema}"),
                    );
                }
            }
            Body::TurnFinished(outcome) if turn == self.turn => self.ended = Some((seq, outcome.status)),
            Body::TurnRecovered => self.drop_unfinished_answer(),
            Body::Instructions { section, text, outline } => {
                let change = self.render_change(section, &text);
                // A small model's examples go only with its own instructions, so no note can stand in for those.
                let changes_primer = section == Section::General
                    && !self.section(section).is_empty()
                    && [self.section(section), &text].contains(&PRIMER.instructions.as_str());
                self.sections.insert(section, (seq, text));
                self.announced.push(seq);
                // An outline is there to make room, which a note would not.
                self.announce(seq, Some(change).filter(|_| !outline && !changes_primer));
            }
            Body::Reshaped { shape, model } => {
                self.reshaped = Some((seq, shape, model));
                self.announce(seq, None);
            }
            Body::Offered { tools } => {
                self.tools = tools.map_or_else(|| tools::DEFINITIONS.clone(), Tools::new);
                self.offered = Some((seq, self.tools.clone()));
                self.reported = None;
            }
            Body::ImagesDropped => self.rewrite(|item| {
                let note = || Message::Note(format!("{NOTE_START} The provider refused the image that stood here."));
                matches!(item.message, Message::Image(_)).then(note)
            }),
            Body::Pinned { text } => {
                let change = format!("The user has pinned a rule, which holds from now on:\n{text}");
                self.pins.push(Pin { seq, text });
                self.announce(seq, Some(change));
            }
            Body::Unpinned { pin } => {
                self.pins.retain(|kept| kept.seq != pin);
                self.items.retain(|item| item.seq != pin);
                self.announce(seq, None);
            }
            Body::Attached { text, images } => {
                if !text.is_empty() {
                    self.add_note(seq, &text);
                }
                self.items.extend(images.into_iter().map(|image| Item::new(seq, Message::Image(image))));
            }
            Body::SteerQueued { text } => self.steers.push((seq, text)),
            Body::Steered { queued, text } => {
                self.steers.retain(|(seq, _)| *seq != queued);
                self.answer = None;
                self.items.push(Item::new(seq, Message::User(text)));
            }
            Body::Correction { text } => {
                self.answer = None;
                self.add_note(seq, &text);
            }
            Body::Hint { text } => {
                self.has_begun_turn = true;
                self.add_note_before_user(seq, &text);
            }
            Body::FilesChanged { paths, .. } => self.files.extend(paths),
            Body::Undone { paths, .. } => {
                self.add_note(seq, &format!("The user has undone your changes to {}.", paths.join(", ")))
            }
            Body::Reply(reply) => {
                self.turn = turn;
                self.has_begun_turn = true;
                self.add_reply(seq, reply);
            }
            Body::ToolResult(result) => self.add_result(seq, &result),
            Body::Compaction(compaction) => {
                self.turn = turn;
                self.compact(seq, compaction);
            }
            Body::Stubs { before } => self.rewrite(|item| plan::stub(item).filter(|_| item.seq < before)),
            Body::StateDropped => self.rewrite(|item| match &item.message {
                Message::Reply(reply) => Some(Message::Reply(Reply { issuer: String::new(), ..reply.clone() })),
                _ => None,
            }),
            Body::TurnQueued(_)
            | Body::TurnSuspended
            | Body::TurnFinished(_)
            | Body::Retry { .. }
            | Body::Parked { .. }
            | Body::Notice { .. }
            | Body::ApprovalRequested { .. }
            | Body::ApprovalAnswered { .. }
            | Body::Denied(_)
            | Body::Network { .. }
            | Body::Unknown => {}
        }
    }

    fn start_turn(&mut self, seq: Seq, text: Option<String>) {
        let ended = self.ended.take().map(|(_, status)| status);
        let Some(text) = text else {
            self.drop_unfinished_answer();
            if self.answer().is_some_and(|answer| answer.cut.is_some()) {
                self.answer = None;
                self.add_note(seq, "Your reply hit the output limit. Go on from where it stopped.");
            }
            return;
        };
        self.answer = None;
        match ended {
            Some(Status::Cancelled) => {
                self.add_note(seq - 1, "The user cancelled the request above. Take it up again only if they ask.")
            }
            Some(Status::ContentFilter) => self.withhold_unanswered(),
            _ => {}
        }
        self.items.push(Item::new(seq, Message::User(text)));
    }

    /// A turn that goes on writes its answer again from the start.
    fn drop_unfinished_answer(&mut self) {
        if self.answer().is_some_and(|answer| answer.cut == Some(Cut::Interrupted)) {
            let unfinished = self.answer.take().map(|answer| answer.seq);
            self.items.retain(|item| Some(item.seq) != unfinished);
        }
    }

    /// What a filter refused would make it refuse every later request too.
    fn withhold_unanswered(&mut self) {
        let answered =
            self.items.iter().rev().find(|item| matches!(item.message, Message::Reply(_))).map_or(0, |reply| reply.seq);
        let text = "[withheld: the provider's content filter refused it]".to_owned();
        let rules: Vec<_> = self.pins.iter().map(|pin| pin.seq).chain(self.announced.clone()).collect();
        self.rewrite(|item| match &item.message {
            _ if item.seq <= answered || rules.contains(&item.seq) => None,
            Message::User(_) | Message::Note(_) | Message::Image(_) => Some(Message::Note(text.clone())),
            Message::Result { call_id, .. } => Some(Message::Result { call_id: call_id.clone(), text: text.clone() }),
            _ => None,
        });
    }

    /// Tells the model that its instructions have changed: by a note, which keeps the provider's
    /// cache, or else by rewriting them.
    fn announce(&mut self, seq: Seq, change: Option<String>) {
        let is_cached =
            self.record.is_some() || self.items.iter().any(|item| matches!(item.message, Message::Reply(_)));
        let Some(change) = change.filter(|_| is_cached) else {
            self.instructions = self.render(|_| true);
            let announced = std::mem::take(&mut self.announced);
            self.items.retain(|item| !announced.contains(&item.seq));
            self.reported = None;
            return;
        };
        self.add_note_before_user(seq, &change);
    }

    /// The user has the last word.
    fn add_note_before_user(&mut self, seq: Seq, text: &str) {
        self.add_note(seq, text);
        if let [.., user, note] = &mut self.items[..]
            && matches!(user.message, Message::User(_))
        {
            std::mem::swap(user, note);
        }
    }

    fn add_note(&mut self, seq: Seq, text: &str) {
        self.items.push(Item::new(seq, Message::Note(format!("{NOTE_START} {text}"))));
    }

    fn add_reply(&mut self, seq: Seq, reply: Reply) {
        if let Some(usage) = reply.usage {
            let items = self.record.as_ref().map_or(0, |record| record.items.len()) + self.items.len();
            self.reported = Some(Reported { items, usage, issuer: reply.issuer.clone() });
        }
        self.open_calls = reply.calls().cloned().collect();
        let item = Item::new(seq, Message::Reply(reply));
        self.answer = self.open_calls.is_empty().then(|| item.clone());
        self.items.push(item);
        let stand_in = |call: &Call| {
            Item::new(seq, Message::Result { call_id: call.id.clone(), text: format!("[{OUTCOME_UNKNOWN}]") })
        };
        self.items.extend(self.open_calls.iter().map(stand_in));
    }

    fn add_result(&mut self, seq: Seq, result: &ToolResult) {
        self.open_calls.retain(|call| call.id != result.call_id);
        if let Some(steps) = &result.plan {
            self.plan = Some((seq, steps.iter().map(|step| format!("{step}\n")).collect()));
        }
        let is_its_place = |item: &&mut Arc<Item>| matches!(&item.message, Message::Result { call_id, .. } if *call_id == result.call_id);
        if let Some(place) = self.items.iter_mut().rev().find(is_its_place) {
            *place =
                Item::new(seq, Message::Result { call_id: result.call_id.clone(), text: render_result(seq, result) });
        }
    }

    fn compact(&mut self, seq: Seq, compaction: Compaction) {
        let starts_tail = |item: &Arc<Item>| plan::starts_step(item) && item.seq >= compaction.before;
        let cut = self.items.iter().position(starts_tail).unwrap_or(self.items.len());
        let replaced: Vec<_> = self.items.drain(..cut).collect();
        self.ended.take_if(|(seq, _)| *seq < compaction.before);
        self.record = Some(record::Record::new(seq, compaction, self.record.take(), &replaced, self.plan.as_ref()));
        self.files.clear();
        self.announce(seq, None);
    }

    fn rewrite(&mut self, replacement: impl Fn(&Item) -> Option<Message>) {
        for item in &mut self.items {
            if let Some(message) = replacement(item) {
                *item = Item::new(item.seq, message);
            }
        }
        self.reported = None;
    }
}

fn render_result(seq: Seq, result: &ToolResult) -> String {
    let rest = (result.omitted_bytes > 0).then(|| format!("recall seq {seq} has the rest"));
    let exit = result.exit_code.map(|code| format!("exit code {code}"));
    let mut text = result.output.clone();
    for remark in [&rest, &exit, &result.note].into_iter().flatten() {
        let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text += &format!("{separator}[{remark}]");
    }
    text
}
