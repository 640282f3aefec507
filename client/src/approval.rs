//! What `send`, the chat and the ACP bridge share about approvals.

use agentd_protocol::{
    approval::{Answer, Subject},
    entry::{Body, Entry, Seq, TurnNumber},
};

/// One that has no answer yet. Its `state` is how far a client has got in asking it.
pub struct Question<S> {
    turn: TurnNumber,
    pub request: Seq,
    pub subject: Subject,
    pub state: S,
}

/// Keeps `open` up to date, oldest first, and returns those that the entry has settled.
pub fn track<S: Default>(open: &mut Vec<Question<S>>, entry: &Entry) -> Vec<(Question<S>, Answer)> {
    let answer = |question: &Question<S>| match entry.body {
        Body::ApprovalAnswered { request, answer } => (question.request == request).then_some(answer),
        // Those of a daemon that died have no answer in the log.
        Body::TurnRecovered | Body::TurnFinished(_) => (question.turn == entry.turn).then_some(Answer::No),
        _ => None,
    };
    if let Body::ApprovalRequested { subject } = &entry.body {
        open.push(Question { turn: entry.turn, request: entry.seq, subject: subject.clone(), state: S::default() });
    }
    let settled = open.extract_if(.., |question| answer(question).is_some());
    settled.filter_map(|question| answer(&question).map(|answer| (question, answer))).collect()
}

impl<S> Question<S> {
    /// On one line, so that no part of a command can be scrolled out of sight.
    pub fn text(&self) -> String {
        format!("Allow it to {}?", self.subject).replace('\n', "\\n").replace('\r', "\\r")
    }
}

pub fn parse_answer(line: &str) -> Option<Answer> {
    match line.trim().to_lowercase().as_str() {
        "y" | "yes" => Some(Answer::Once),
        "c" | "conversation" => Some(Answer::Conversation),
        "a" | "always" => Some(Answer::Always),
        "" | "n" | "no" => Some(Answer::No),
        _ => None,
    }
}
