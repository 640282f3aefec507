//! Slash commands. They are the verbs of the same names, on the session's conversation, and the skills.

use std::thread;

use agentd_protocol::{
    method::{Cancel, Compact, Diff, Pins, Report, SkillInfo, Undo},
    paths::Paths,
    text::fenced,
};
use anyhow::Result;
use serde_json::{Value, json};

use super::{
    calls, editor,
    session::{Handle, Shared},
};
use crate::{
    connection::{self, Connection},
    render, verbs,
};

pub struct Command {
    name: &'static str,
    description: &'static str,
    /// What may follow the name.
    hint: Option<&'static str>,
    /// Returns what to say. Absent for `/resume`, which is a turn.
    act: Option<fn(&Asked) -> Result<String>>,
}

struct Asked {
    session: Shared,
    paths: Paths,
    conversation: String,
    argument: Option<String>,
}

const COMMANDS: [Command; 7] = [
    Command { name: "diff", description: "Show what the last turn changed", hint: None, act: Some(diff) },
    Command { name: "undo", description: "Take back what the last turn changed", hint: None, act: Some(undo) },
    Command { name: "context", description: "Show what fills the window", hint: None, act: Some(context) },
    Command { name: "compact", description: "Compact now", hint: Some("what to dwell on"), act: Some(compact) },
    Command { name: "pin", description: "Keep a rule word for word", hint: Some("the rule"), act: Some(pin) },
    Command { name: "cancel", description: "Cancel other clients' turns too", hint: None, act: Some(cancel) },
    Command { name: "resume", description: "Continue a turn that did not finish", hint: None, act: None },
];

pub fn describe(skills: &[SkillInfo]) -> Value {
    let describe = |Command { name, description, hint, .. }: &Command| json!({"name": name, "description": description, "input": hint.map(|hint| json!({"hint": hint}))});
    let skills = skills.iter().filter(|skill| COMMANDS.iter().all(|command| command.name != skill.name));
    let skills = skills
        .map(|skill| json!({"name": skill.name, "description": skill.description, "input": {"hint": "the task"}}));
    json!({"availableCommands": Vec::from_iter(COMMANDS.iter().map(describe).chain(skills))})
}

/// Anything else that starts with a slash, such as a path, is a message.
pub fn parse(text: &str) -> Option<(&'static Command, Option<String>)> {
    let text = text.trim().strip_prefix('/')?;
    let (name, argument) =
        text.split_once(char::is_whitespace).map_or((text, None), |(name, rest)| (name, Some(rest.trim())));
    let command =
        COMMANDS.iter().find(|command| command.name == name && (argument.is_none() || command.hint.is_some()))?;
    Some((command, argument.map(String::from)))
}

impl Command {
    /// Responds to the prompt `id` from a thread, since a compaction takes as long as a reply.
    pub fn run(&self, handle: &Handle, id: &Value, argument: Option<String>) -> Result<()> {
        let Some(act) = self.act else { return handle.submit(id, None, Vec::new()) };
        let (session, id) = (handle.lock(), id.clone());
        let asked = Asked {
            session: handle.shared.clone(),
            paths: session.paths.clone(),
            conversation: session.name(),
            argument,
        };
        let is_new = session.is_new();
        thread::spawn(move || {
            let said =
                if is_new { Ok("The conversation has no turn yet: send a message first.".into()) } else { act(&asked) };
            let said = said.map(|said| asked.session.lock().updates.say(&said));
            editor::respond(&id, said.map(|()| json!({"stopReason": "end_turn"})));
        });
        Ok(())
    }
}

impl Asked {
    fn last_changes(&self) -> Diff {
        Diff { conversation: Some(self.conversation.clone()), cwd: None, turn: None }
    }
}

fn diff(asked: &Asked) -> Result<String> {
    let changes = connection::query(&asked.paths, &asked.last_changes())?;
    let Some(turn) = changes.turn else { return Ok("No turn has changes on record.".into()) };
    let updates = &asked.session.lock().updates;
    let diffs = calls::changes(changes.files.iter().map(|file| file.diff.as_str()), &updates.workspace);
    updates.show_changes(&format!("The changes of turn {turn}"), diffs);
    Ok("`/undo` takes them back.".into())
}

fn undo(asked: &Asked) -> Result<String> {
    // Not `query`: a second undo would take back another turn.
    let undone = Connection::open(&asked.paths)?.call(&Undo { changes: asked.last_changes(), partial: false })?;
    Ok(fenced("", &render::statuses(&undone)) + "\n")
}

fn context(asked: &Asked) -> Result<String> {
    let report = connection::query(&asked.paths, &Report { conversation: asked.conversation.clone() })?;
    Ok(fenced("", &verbs::context::draw(&report)) + "\n")
}

fn compact(asked: &Asked) -> Result<String> {
    let (conversation, focus) = (asked.conversation.clone(), asked.argument.clone());
    let report = connection::query(&asked.paths, &Compact { conversation, focus, env: connection::environment() })?;
    asked.session.lock().updates.send("usage_update", json!({"used": report.tokens, "size": report.window}));
    Ok(format!("The context now holds {} of {} tokens.", report.tokens, report.window))
}

fn pin(asked: &Asked) -> Result<String> {
    let request = Pins { conversation: asked.conversation.clone(), add: asked.argument.clone(), remove: None };
    let pins: String =
        connection::query(&asked.paths, &request)?.iter().map(|pin| format!("- {}\n", pin.text)).collect();
    Ok(if pins.is_empty() { "There are no pins.".into() } else { format!("Kept word for word:\n{pins}") })
}

fn cancel(asked: &Asked) -> Result<String> {
    let cancelled = connection::query(&asked.paths, &Cancel { conversation: asked.conversation.clone(), turn: None })?;
    Ok(if cancelled.turns.is_empty() { "No turn is running." } else { "Cancelled." }.into())
}
