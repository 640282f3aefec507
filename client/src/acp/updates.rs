//! A conversation's entries and deltas as session updates.

use std::{
    collections::{HashMap, HashSet},
    mem,
    path::PathBuf,
};

use agentd_protocol::{
    entry::{Body, Content, Entry, Reply, Seq, Status, ToolResult},
    method::{Delta, Source},
};
use serde_json::{Value, json};

use super::{
    calls,
    editor::{self, Abilities, text_block},
};
use crate::render;

/// An update replaces a running command's whole output, so only its end is shown.
const LIVE_OUTPUT_BYTES: usize = 4 << 10;

const MESSAGE: &str = "agent_message_chunk";
const THOUGHT: &str = "agent_thought_chunk";

#[derive(Default)]
pub struct Updates {
    pub session: String,
    abilities: Abilities,
    /// Entries are read for their state alone.
    pub is_muted: bool,
    /// By the editor's own path for it, which may lead through a link.
    pub workspace: PathBuf,
    /// The entry that the coming reply follows, which names its messages.
    after: Seq,
    /// What deltas have shown of that reply.
    text: String,
    reasoning: String,
    /// The end of each running call's output.
    outputs: HashMap<String, String>,
    /// The files whose changes the turn's edits have shown.
    edited: HashSet<PathBuf>,
    /// How many have been logged, which names the next.
    compactions: u64,
    is_compacting: bool,
}

impl Updates {
    pub fn new(session: &str, abilities: Abilities, workspace: PathBuf) -> Self {
        Self { session: session.to_owned(), abilities, workspace, ..Self::default() }
    }

    pub fn delta(&mut self, delta: &Delta) {
        match &delta.source {
            Source::Text => {
                self.text += &delta.text;
                self.chunk(MESSAGE, &delta.text);
            }
            Source::Reasoning => {
                self.reasoning += &delta.text;
                self.chunk(THOUGHT, &delta.text);
            }
            Source::Output { call_id } => {
                let Some(output) = self.outputs.get_mut(call_id) else { return };
                render::push_to_tail(output, &delta.text, LIVE_OUTPUT_BYTES);
                let update = json!({"toolCallId": call_id, "content": [calls::code(output)]});
                self.send("tool_call_update", update);
            }
            Source::Progress { label } if label == "compacting" && self.abilities.compactions => {
                // Its end may come before its entry or after, and to a client that never saw it start.
                let is_running = !delta.text.ends_with("100\n");
                if mem::replace(&mut self.is_compacting, is_running) != is_running {
                    let status = if is_running { "in_progress" } else { "completed" };
                    self.send(
                        "compaction_update",
                        json!({"compactionId": self.compactions.to_string(), "status": status}),
                    );
                }
            }
            Source::Progress { .. } => {}
        }
    }

    /// The editor has shown its own prompts, and learns from their responses how they ended.
    pub fn entry(&mut self, entry: &Entry, is_own: bool) {
        let Entry { seq, body, .. } = entry;
        match body {
            Body::TurnStarted(spec) => {
                self.begin_reply(*seq);
                self.edited.clear();
                if let Some(workspace) = &spec.workspace
                    && self.workspace.canonicalize().ok().as_ref() != Some(workspace)
                {
                    self.workspace.clone_from(workspace);
                }
                spec.text.iter().filter(|_| !is_own).for_each(|text| self.user(*seq, text));
            }
            Body::Steered { text, .. } => self.user(*seq, text),
            Body::Reply(reply) => {
                self.reply(reply);
                self.begin_reply(*seq);
            }
            Body::ToolResult(result) => self.result(result),
            Body::Retry { .. } | Body::TurnRecovered => {
                self.begin_reply(*seq);
                self.remark(body);
            }
            Body::Compaction(compaction) if self.abilities.compactions => {
                let (id, summary) = (self.compactions.to_string(), [text_block(&compaction.summary)]);
                self.send("compaction_update", json!({"compactionId": id, "status": "completed", "summary": summary}));
                (self.compactions, self.is_compacting) = (self.compactions + 1, false);
            }
            Body::FilesChanged { paths, count } => {
                let title = format!("{}: /diff shows how", render::changed(paths, *count));
                let paths: Vec<_> = paths.iter().map(|path| self.workspace.join(path)).collect();
                if paths.iter().any(|path| !self.edited.contains(path)) {
                    let locations: Vec<_> = paths.iter().map(|path| json!({"path": path})).collect();
                    self.show_changes(&title, json!({"locations": locations}));
                }
            }
            Body::TurnFinished(outcome) => {
                render::produced(outcome).for_each(|saved| self.say(&format!("\n\n{saved}")));
                if !is_own && outcome.status != Status::Completed {
                    self.remark(body);
                }
            }
            Body::TurnQueued(_) if !is_own => {}
            Body::Instructions { .. }
            | Body::ApprovalRequested { .. }
            | Body::ApprovalAnswered { .. }
            | Body::Pinned { .. }
            | Body::Unpinned { .. }
            | Body::Stubs { .. }
            | Body::StateDropped => {}
            _ => self.remark(body),
        }
    }

    pub fn send(&self, kind: &str, fields: Value) {
        if !self.is_muted {
            editor::update(&self.session, kind, fields);
        }
    }

    /// A message of our own, apart from the model's.
    pub fn say(&self, markdown: &str) {
        self.send(MESSAGE, json!({"messageId": fresh_id(), "content": text_block(markdown)}));
    }

    pub fn warn(&self, text: &str) {
        if self.abilities.notices {
            self.send("notice", json!({"severity": "warning", "title": text}));
        } else {
            self.say(&format!("\n\n> {}\n\n", text.replace('\n', "\n> ")));
        }
    }

    /// Changes that belong to no one call.
    pub fn show_changes(&self, title: &str, mut changes: Value) {
        for (field, value) in
            [("toolCallId", fresh_id().as_str()), ("title", title), ("kind", "edit"), ("status", "completed")]
        {
            changes[field] = value.into();
        }
        self.send("tool_call", changes);
    }

    fn remark(&self, body: &Body) {
        render::remark(body).inspect(|remark| self.warn(remark));
    }

    fn begin_reply(&mut self, after: Seq) {
        (self.after, self.text, self.reasoning) = (after, String::new(), String::new());
    }

    fn reply(&mut self, reply: &Reply) {
        let reasoning = reply.parts.iter().filter_map(|part| match &part.content {
            Content::Reasoning { text } => Some(text.as_str()),
            _ => None,
        });
        let texts = [
            (THOUGHT, reasoning.collect(), mem::take(&mut self.reasoning)),
            (MESSAGE, reply.text(), mem::take(&mut self.text)),
        ];
        for (kind, whole, shown) in texts {
            match whole.strip_prefix(&shown) {
                Some(rest) => self.chunk(kind, rest),
                // Nothing that is shown can be taken back, so only an answer that differs is said again.
                None if kind == MESSAGE && !shown.contains(&whole) => self.say(&format!("\n\n{whole}")),
                None => {}
            }
        }
        for call in reply.calls().filter(|call| call.name != "plan") {
            self.outputs.insert(call.id.clone(), String::new());
            self.send("tool_call", calls::started(call));
        }
    }

    fn result(&mut self, result: &ToolResult) {
        if let Some(steps) = &result.plan {
            let steps =
                steps.iter().map(|step| json!({"content": step.text, "status": step.status, "priority": "medium"}));
            self.send("plan", json!({"entries": Vec::from_iter(steps)}));
        }
        if self.outputs.remove(&result.call_id).is_some() {
            let update = calls::finished(result, &self.workspace);
            let locations = update["locations"].as_array().into_iter().flatten();
            self.edited.extend(locations.filter_map(|location| location["path"].as_str()).map(PathBuf::from));
            self.send("tool_call_update", update);
        }
    }

    fn user(&self, seq: Seq, text: &str) {
        self.send("user_message_chunk", json!({"messageId": format!("user-{seq}"), "content": text_block(text)}));
    }

    fn chunk(&self, kind: &str, text: &str) {
        if !text.is_empty() {
            let id = format!("{}-{}", if kind == MESSAGE { "reply" } else { "thought" }, self.after);
            self.send(kind, json!({"messageId": id, "content": text_block(text)}));
        }
    }
}

fn fresh_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
