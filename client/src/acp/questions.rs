//! Approvals as permission requests. Another client may answer first.

use agentd_protocol::{
    approval::{Answer, Subject},
    entry::{Body, Entry, Seq, TurnNumber},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{calls, editor, updates::Updates};
use crate::follow::on_one_line;

#[derive(Default)]
pub struct Questions(Vec<Question>);

struct Question {
    turn: TurnNumber,
    request: Seq,
    subject: Subject,
    /// Of the tool call that stands for it, and of the request to the editor.
    id: Value,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Unasked,
    Asked,
    Answered,
}

impl Questions {
    pub fn observe(&mut self, entry: &Entry, updates: &Updates) {
        match &entry.body {
            Body::ApprovalRequested { subject } => self.0.push(Question {
                turn: entry.turn,
                request: entry.seq,
                subject: subject.clone(),
                id: format!("approval-{}-{}", updates.session, entry.seq).into(),
                state: State::Unasked,
            }),
            Body::ApprovalAnswered { request, answer } => {
                self.0.extract_if(.., |open| open.request == *request).for_each(|open| open.settle(*answer, updates));
            }
            // Those of a daemon that died.
            Body::TurnRecovered | Body::TurnFinished(_) => {
                let is_void = |open: &mut Question| open.turn == entry.turn;
                self.0.extract_if(.., is_void).for_each(|open| open.settle(Answer::No, updates));
            }
            _ => {}
        }
    }

    pub fn ask(&mut self, updates: &Updates) {
        for question in self.0.iter_mut().filter(|question| question.state == State::Unasked) {
            question.state = State::Asked;
            let (kind, content) = match &question.subject {
                Subject::Host { .. } => ("fetch", None),
                Subject::OutsideSandbox { command } => ("other", Some(calls::code(command))),
                _ => ("other", None),
            };
            let call = json!({
                "toolCallId": question.id,
                "title": format!("Allow it to {}?", on_one_line(&question.subject)),
                "kind": kind,
                "status": "pending",
                "content": Vec::from_iter(content),
            });
            let options = [
                (Answer::Once, "allow_once", "Allow"),
                (Answer::Conversation, "allow_always", "Allow in this conversation"),
                (Answer::Always, "allow_always", "Always allow in this workspace"),
                (Answer::No, "reject_once", "Deny"),
            ];
            let options = options.map(|(answer, kind, name)| json!({"optionId": answer, "kind": kind, "name": name}));
            updates.send("tool_call", call.clone());
            let params = json!({"sessionId": updates.session, "toolCall": call, "options": options});
            editor::call(Some(&question.id), "session/request_permission", &params);
        }
    }

    /// What the editor's response means, if its question is still open. Anything but a yes is a no.
    pub fn take_answer(&mut self, id: &Value, outcome: &Value) -> Option<(Seq, Answer)> {
        let question = self.0.iter_mut().find(|question| question.id == *id && question.state == State::Asked)?;
        question.state = State::Answered;
        Some((question.request, Answer::deserialize(&outcome["optionId"]).unwrap_or(Answer::No)))
    }
}

impl Question {
    fn settle(self, answer: Answer, updates: &Updates) {
        if self.state == State::Asked {
            editor::call(None, "$/cancel_request", &json!({"requestId": self.id}));
        }
        if self.state != State::Unasked {
            let status = if answer == Answer::No { "failed" } else { "completed" };
            updates.send("tool_call_update", json!({"toolCallId": self.id, "status": status}));
        }
    }
}
