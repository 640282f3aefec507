//! From a conversation's events to lines: those that are finished, and those that still change.

use std::{
    mem,
    time::{Duration, UNIX_EPOCH},
};

use agentd_protocol::{
    entry::{Body, Entry, Outcome, PlanStep, Progress, Seq, Status, TurnNumber},
    method::{Delta, Source},
};

use super::{
    Line, Look,
    calls::{Ended, Fold, Running},
    markdown::Markdown,
    screen,
};
use crate::render::{self, Streamed};

const THOUGHT_ROWS: usize = 3;
const THOUGHT_BYTES: usize = 2000;

/// Of a message. The user knows the rest.
const MESSAGE_ROWS: usize = 20;

/// A shorter turn gets no closing line.
const LONG_TURN_SECS: u64 = 10;

const SPINNER: [&str; 10] = ["⠋", "⠙", "⠹", "⠸", "⠼", "⠴", "⠦", "⠧", "⠇", "⠏"];

#[derive(Default)]
pub struct Transcript {
    finished: Vec<Line>,
    blocks: usize,
    /// Something has been shown, and no blank line since.
    needs_gap: bool,
    turn: Option<Turn>,
    streamed: Streamed,
    reply: Option<Markdown>,
    /// The end of the model's reasoning.
    thought: String,
    calls: Vec<Running>,
    last_call: Option<Ended>,
    plan: Vec<PlanStep>,
    /// What the user has said, and the model has yet to get.
    steers: Vec<(Seq, String)>,
    /// Slow work of the daemon's own, with the percentage done.
    work: Vec<(String, usize)>,
}

struct Turn {
    number: TurnNumber,
    started: u64,
    answers_json: bool,
    is_waiting: bool,
}

impl Transcript {
    pub fn running_turn(&self) -> Option<TurnNumber> {
        self.turn.as_ref().map(|turn| turn.number)
    }

    pub fn take_finished(&mut self) -> Vec<Line> {
        mem::take(&mut self.finished)
    }

    /// How many have been added so far.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// Adds lines, set apart from those before.
    pub fn block(&mut self, lines: impl IntoIterator<Item = Line>) {
        self.blocks += 1;
        self.finished.extend(mem::take(&mut self.needs_gap).then(Line::default));
        self.extend(lines);
    }

    pub fn note(&mut self, look: Look, text: &str) {
        self.block(marked(&Line::new(look, if look == Look::RED { "✗ " } else { "· " }), look, text));
    }

    pub fn message(&mut self, text: &str) {
        let shown = &text[..text.floor_char_boundary(MESSAGE_ROWS * 1000)];
        let mut rows = marked(&Line::new(Look::CYAN.and(Look::BOLD), "› "), Look::BOLD, shown);
        if rows.len() > MESSAGE_ROWS {
            rows.truncate(MESSAGE_ROWS - 1);
            rows.push(Line::new(
                Look::DIM,
                &format!("  … {} in all", crate::terminal::count(text.lines().count(), "line")),
            ));
        }
        self.block(rows);
    }

    /// Shows the last call again, with all of the output that the model got.
    pub fn unfold(&mut self) {
        match self.last_call.as_ref().map(|call| call.rows(width(), Fold::Whole)) {
            Some(rows) => self.block(rows),
            None => self.note(Look::DIM, "no command has run yet"),
        }
    }

    /// Ends what is open, for another conversation or none.
    pub fn abandon(&mut self) {
        self.end_reply();
        *self = Self { finished: self.take_finished(), needs_gap: self.needs_gap, ..Self::default() };
    }

    /// The daemon sends its previews from their start again.
    pub fn reconnected(&mut self) {
        self.streamed.rewind();
        self.thought.clear();
        self.work.clear();
        self.calls.iter_mut().for_each(Running::forget_output);
    }

    pub fn delta(&mut self, delta: &Delta) {
        match &delta.source {
            Source::Text => self.stream(&delta.text),
            Source::Reasoning => render::push_to_tail(&mut self.thought, &delta.text, THOUGHT_BYTES),
            Source::Output { call_id } => {
                self.calls.iter_mut().filter(|call| call.id == *call_id).for_each(|call| call.push(&delta.text));
            }
            Source::Progress { label } => {
                self.work.retain(|(other, _)| other != label);
                self.work.extend(render::unfinished_percentage(delta).map(|done| (label.clone(), done)));
            }
        }
    }

    /// The user's own message is for the caller to show.
    pub fn entry(&mut self, Entry { seq, turn, time, body }: Entry) {
        if let Some(running) = self.turn.as_mut().filter(|running| running.number == turn) {
            running.is_waiting = matches!(body, Body::Parked { .. } | Body::Retry { .. });
        }
        match body {
            Body::TurnStarted(spec) => {
                let answers_json = spec.terms.schema.is_some();
                self.turn = Some(Turn { number: turn, started: time, answers_json, is_waiting: false });
            }
            Body::Reply(reply) => {
                let text = reply.text();
                if self.streamed.lacks(&text) {
                    self.stream(&text);
                }
                self.end_reply();
                self.calls = reply.calls().map(|call| Running::new(call, time)).collect();
            }
            Body::ToolResult(result) => {
                let call = match self.calls.iter().position(|call| call.id == result.call_id) {
                    Some(position) => self.calls.remove(position).end(result, time),
                    None => Ended::without_call(result),
                };
                self.block(call.rows(width(), Fold::Folded));
                match call.result.plan {
                    Some(plan) => self.plan = plan,
                    None => self.last_call = Some(call),
                }
            }
            Body::SteerQueued { text } => self.steers.push((seq, text)),
            Body::Steered { queued, text } => {
                self.steers.retain(|(seq, _)| *seq != queued);
                self.message(&text);
            }
            Body::TurnFinished(outcome) => self.end_turn(turn, time, &outcome),
            Body::Instructions { .. } | Body::ApprovalRequested { .. } => {}
            Body::Retry { .. } | Body::TurnRecovered => {
                self.end_reply();
                render::remark(&body).inspect(|remark| self.note(Look::YELLOW, remark));
            }
            body => {
                let is_warning = matches!(body, Body::Notice { .. } | Body::Denied(_) | Body::Parked { .. });
                render::remark(&body)
                    .inspect(|remark| self.note(if is_warning { Look::YELLOW } else { Look::DIM }, remark));
            }
        }
    }

    /// What is still being written or run.
    pub fn live(&self) -> Vec<Line> {
        let width = width();
        let mut rows = self.reply.as_ref().map(|reply| reply.preview(width)).unwrap_or_default();
        if self.reply.is_none() && !self.thought.trim().is_empty() {
            let thought = self.thought.trim().replace("**", "").replace("\n\n", "\n");
            let thought = marked(&Line::default().padded_to(2), Look::DIM.and(Look::ITALIC), &thought);
            rows.push(Line::default());
            rows.extend_from_slice(&thought[thought.len().saturating_sub(THOUGHT_ROWS)..]);
        }
        for call in &self.calls {
            rows.extend([Line::default()].into_iter().chain(call.rows(width)));
        }
        rows.extend(self.steers.first().map(|_| Line::default()));
        for (_, text) in &self.steers {
            let start = Line::new(Look::DIM, "› ").with(Look::PLAIN, text.lines().next().unwrap_or_default());
            rows.push(start.clipped(width.saturating_sub(20)).with(Look::DIM, "  at the next step"));
        }
        rows
    }

    /// What the running turn is at, and for how long it has run.
    pub fn activity(&self) -> Option<Line> {
        let turn = self.turn.as_ref()?;
        let elapsed = (UNIX_EPOCH + Duration::from_millis(turn.started)).elapsed().unwrap_or_default();
        let step = self.plan.iter().position(|step| step.status == Progress::InProgress);
        let doing = match step {
            _ if turn.is_waiting => "Waiting".into(),
            Some(step) => format!("{} ({}/{})", self.plan[step].text, step + 1, self.plan.len()),
            None if !self.calls.is_empty() => "Running".into(),
            None if self.reply.is_some() => "Writing".into(),
            None => "Thinking".into(),
        };
        let spinner = SPINNER[(elapsed.as_millis() / super::TICK.as_millis()) as usize % SPINNER.len()];
        let line = Line::new(Look::CYAN, spinner).with(Look::PLAIN, &format!(" {doing}")).clipped(width() / 2);
        Some(line.with(Look::DIM, &format!("  {}", super::elapsed(elapsed.as_secs()))))
    }

    /// The daemon's own work, such as a compaction.
    pub fn work(&self) -> impl Iterator<Item = Line> {
        self.work.iter().map(|(label, done)| match done {
            0 => Line::new(Look::YELLOW, &format!("{label}…")),
            _ => Line::new(Look::YELLOW, &format!("{label} ")).then(&super::meter(Look::YELLOW, *done)),
        })
    }

    fn stream(&mut self, text: &str) {
        let new = self.streamed.advance(text).unwrap_or_else(|| {
            self.end_reply();
            self.streamed.advance(text).unwrap_or(text)
        });
        if self.reply.is_none() && !new.is_empty() {
            self.block([]);
            let is_json = self.turn.as_ref().is_some_and(|turn| turn.answers_json);
            self.reply = Some(if is_json { Markdown::json() } else { Markdown::default() });
        }
        let rows = self.reply.as_mut().map(|reply| reply.push(new, width()));
        self.extend(rows.unwrap_or_default());
    }

    fn end_reply(&mut self) {
        let rows = self.reply.take().map(|reply| reply.finish(width()));
        self.extend(rows.unwrap_or_default());
        self.streamed = Streamed::default();
        self.thought.clear();
    }

    fn end_turn(&mut self, number: TurnNumber, time: u64, outcome: &Outcome) {
        let turn = self.turn.take_if(|turn| turn.number == number);
        if turn.is_some() {
            self.end_reply();
            self.calls.clear();
            self.plan.clear();
            // Only work that shows no percentage goes on in the background.
            self.work.retain(|(_, done)| *done == 0);
        }
        if !outcome.files.is_empty() {
            self.note(Look::PLAIN, &render::produced(outcome).collect::<Vec<_>>().join("\n"));
        }
        let seconds = turn.map_or(0, |turn| time.saturating_sub(turn.started) / 1000);
        match outcome.status {
            Status::Completed if seconds < LONG_TURN_SECS => {}
            Status::Completed => self.note(Look::DIM, &format!("done in {}", super::elapsed(seconds))),
            Status::Cancelled => self.note(Look::YELLOW, "cancelled"),
            status => self.note(Look::RED, outcome.error.as_deref().unwrap_or(&status.to_string())),
        }
    }

    fn extend(&mut self, lines: impl IntoIterator<Item = Line>) {
        let before = self.finished.len();
        self.finished.extend(lines);
        self.needs_gap |= self.finished.len() > before;
    }
}

fn width() -> usize {
    screen::size().0
}

/// Text of any number of lines, behind a mark.
fn marked(mark: &Line, look: Look, text: &str) -> Vec<Line> {
    let (width, margin) = (width(), Line::default().padded_to(mark.width()));
    let marks = [mark].into_iter().chain(std::iter::repeat(&margin));
    text.trim_end()
        .lines()
        .zip(marks)
        .flat_map(|(line, mark)| Line::new(look, line).wrap(width, mark, &margin))
        .collect()
}
