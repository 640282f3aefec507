//! Approvals as permission requests. Another client may answer first.

use agentd_protocol::{
    approval::{Answer, Subject},
    entry::{Entry, Seq},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{calls, editor, updates::Updates};
use crate::approval::{self, Question};

#[derive(Default)]
pub struct Questions(Vec<Question<State>>);

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Unasked,
    Asked,
    Answered,
}

impl Questions {
    pub fn observe(&mut self, entry: &Entry, updates: &Updates) {
        for (question, answer) in approval::track(&mut self.0, entry) {
            let id = id_of(&question, updates);
            if question.state == State::Asked {
                editor::call(None, "$/cancel_request", &json!({"requestId": id}));
            }
            if question.state != State::Unasked {
                let status = if answer == Answer::No { "failed" } else { "completed" };
                updates.send("tool_call_update", json!({"toolCallId": id, "status": status}));
            }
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
            let id = id_of(question, updates);
            let call = json!({
                "toolCallId": id,
                "title": question.text(),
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
            editor::call(Some(&id), "session/request_permission", &params);
        }
    }

    /// What the editor's response means, if its question is still open. Anything but a yes is a no.
    pub fn take_answer(&mut self, id: &Value, outcome: &Value, updates: &Updates) -> Option<(Seq, Answer)> {
        let question =
            self.0.iter_mut().find(|question| id_of(question, updates) == *id && question.state == State::Asked)?;
        question.state = State::Answered;
        Some((question.request, Answer::deserialize(&outcome["optionId"]).unwrap_or(Answer::No)))
    }
}

/// Of the tool call that stands for it, and of the request to the editor.
fn id_of(question: &Question<State>, updates: &Updates) -> Value {
    format!("approval-{}-{}", updates.session, question.request).into()
}
