//! A response with the hosted shell: a view of one turn of the daemon's own loop.

use std::collections::{HashMap, VecDeque};

use agentd_protocol::{
    entry::{Body, Entry, Reply, Status, ToolResult},
    method::{Delta, Source},
};
use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::Container;
use crate::{
    conversation::{
        Follower, Update,
        guest::{Guest, Visit},
    },
    equipment::skills,
    gateway::{
        Caller,
        dialect::{Stop, Writer, responses::ResponsesWriter},
        error::ApiError,
        fields::elements,
        memo,
        narrator::Narrator,
    },
    provider::{Failure, Item, Kind, Message, Observer, Prompt, Tools},
    tools::SHELL,
};

const MAX_NAMED_FILES: usize = 50;

/// Of one command. Its item holds the head and the tail in any case.
const MAX_STREAMED_BYTES: usize = 1 << 20;

enum Event {
    Delta(Delta),
    Entry(Box<Body>),
}

struct Events {
    follower: Follower,
    ready: VecDeque<Update>,
    is_streaming: bool,
    has_compacted: bool,
}

impl Container {
    /// Returns the whole history if the turn had to compact it.
    pub async fn run(
        &self,
        caller: &Caller,
        mut guest: Guest,
        max_steps: u32,
        writer: &mut ResponsesWriter,
    ) -> Result<Option<Vec<Message>>, ApiError> {
        let about = self.description(caller.gateway.services.windows.get(&guest.model));
        let instructions = format!("{}\n\n{about}", guest.prompt.instructions_text());
        guest.prompt.instructions = Item::new(0, Message::Instructions(instructions.trim_start().to_owned()));
        guest.prompt.tools = Tools::new(guest.prompt.tools.iter().filter(|tool| tool.name != SHELL).cloned().collect());
        let prompt = guest.prompt.clone();
        let Visit { follower, ended, cancel } = guest.start(Some(self.computer.clone()), max_steps)?;
        // In a task, since this future stands still while its client does not read.
        let (turn, deleted) = (cancel.token().clone(), self.deleted.clone());
        tokio::spawn(async move { turn.run_until_cancelled(deleted.cancelled()).await.inspect(|()| turn.cancel()) });

        let mut events =
            Events { follower, ready: VecDeque::new(), is_streaming: writer.is_streaming(), has_compacted: false };
        while let Some(commands) = events.tell_reply(caller, &prompt, writer).await? {
            if !events.tell_outputs(commands, writer).await? {
                break;
            }
        }
        let ended = ended.await.map_err(anyhow::Error::from)?;
        let stop = match ended.outcome.map_err(|error| error.downcast::<Failure>()) {
            Ok(outcome) => match outcome.status {
                Status::Completed => Stop::Answer,
                Status::OutputLimit => Stop::OutputLimit,
                Status::StepLimit => Stop::StepLimit,
                Status::Cancelled => return Err(ApiError::not_found("the container was deleted")),
                status => return Err(anyhow!(outcome.error.unwrap_or(status.to_string())).into()),
            },
            Err(Ok(Failure { kind: Kind::Filter, upstream: None, .. })) => Stop::Filter,
            Err(Ok(failure)) => return Err(failure.into()),
            Err(Err(error)) => return Err(error.into()),
        };
        writer.end(stop, ended.usage);
        Ok(events.has_compacted.then_some(ended.messages))
    }

    /// Only uploaded files are named, so that it stays the same for the provider's cache.
    fn description(&self, window: u64) -> String {
        let policy = &self.computer.policy;
        let mut text =
            format!("The shell works in {}. Leave the files that you make there.", policy.data_folder().display());
        for path in self.uploaded().iter().take(MAX_NAMED_FILES) {
            text += &format!("\nThe user has put a file there: {path:?}");
        }
        text += &match elements(&self.network["allowed_domains"]) {
            [] => "\nThere is no network.".into(),
            domains => format!("\nThe network reaches only {}.", json!(domains)),
        };
        for secret in elements(&self.network["domain_secrets"]) {
            let [name, domain] = ["name", "domain"].map(|key| secret[key].as_str().unwrap_or_default());
            text += &format!(
                "\n${name} holds a placeholder, which becomes the secret in a request's headers for {domain}."
            );
        }
        format!("{text}\n\n{}", skills::catalog(&self.skills, policy, window).0).trim_end().to_owned()
    }
}

impl Events {
    /// Returns its commands' ids, in the log and as they were told, unless the turn has ended.
    async fn tell_reply(
        &mut self,
        caller: &Caller,
        prompt: &Prompt,
        writer: &mut dyn Writer,
    ) -> Result<Option<Vec<(String, String)>>> {
        let commands =
            |reply: &Reply| Vec::from_iter(reply.calls().filter(|call| call.name == SHELL).map(|call| call.id.clone()));
        let mut narrator = Narrator::new(writer, prompt);
        loop {
            match self.next().await? {
                Event::Delta(Delta { source: source @ (Source::Text | Source::Reasoning), text, .. }) => {
                    narrator.delta(source, &text)
                }
                Event::Delta(_) => {}
                Event::Entry(body) => match *body {
                    Body::Retry { .. } => narrator.take_back(),
                    Body::Reply(mut reply) => {
                        let logged = commands(&reply);
                        let ticket = narrator.finish(&mut reply);
                        memo::keep(caller, &reply, ticket.as_deref())?;
                        return Ok(Some(
                            logged.into_iter().zip(commands(&reply)).filter(|(_, id)| !id.is_empty()).collect(),
                        ));
                    }
                    Body::TurnFinished(_) => {
                        narrator.finish(&mut Reply::default());
                        return Ok(None);
                    }
                    _ => {}
                },
            }
        }
    }

    /// The commands run side by side, and are told one after another. Says whether the turn goes on.
    async fn tell_outputs(&mut self, commands: Vec<(String, String)>, writer: &mut ResponsesWriter) -> Result<bool> {
        let (mut texts, mut results) = (HashMap::<_, String>::new(), HashMap::new());
        for (id, told_id) in commands {
            writer.open_output(&told_id);
            let mut sent = 0;
            let result = loop {
                let text = texts.get(&id).map_or("", String::as_str);
                if sent < text.len() {
                    writer.append_output(&text[sent..]);
                    sent = text.len();
                }
                if let Some(result) = results.remove(&id) {
                    break result;
                }
                match self.next().await? {
                    Event::Delta(Delta { source: Source::Output { call_id }, text, .. }) => {
                        let all = texts.entry(call_id).or_default();
                        all.push_str(if all.len() < MAX_STREAMED_BYTES { &text } else { "" });
                    }
                    Event::Delta(_) => {}
                    Event::Entry(body) => match *body {
                        Body::ToolResult(result) => drop(results.insert(result.call_id.clone(), result)),
                        Body::TurnFinished(_) => return Ok(false),
                        _ => {}
                    },
                }
            };
            // A quick command may have ended before its output was looked at.
            if let Some(rest) =
                result.output.strip_prefix(texts.get(&id).map_or("", String::as_str)).filter(|rest| !rest.is_empty())
            {
                writer.append_output(rest);
            }
            writer.close_output(&told_id, &output_of(result));
        }
        Ok(true)
    }

    async fn next(&mut self) -> Result<Event> {
        loop {
            match self.ready.pop_front() {
                Some(Update::Delta(delta)) if self.is_streaming => return Ok(Event::Delta(delta)),
                Some(Update::Delta(_)) => {}
                Some(Update::Entry(json)) => {
                    let body = serde_json::from_slice::<Entry>(&json)?.body;
                    self.has_compacted |= matches!(body, Body::Compaction(_));
                    return Ok(Event::Entry(body.into()));
                }
                None => {
                    self.ready = self.follower.ready()?.into();
                    if self.ready.is_empty() {
                        self.follower.changed().await?;
                    }
                }
            }
        }
    }
}

/// A command's two streams are one, so `stderr` holds only what the daemon has to add.
fn output_of(ToolResult { output, exit_code, note, .. }: ToolResult) -> Value {
    let note = note.unwrap_or_default();
    let outcome = match exit_code {
        None if note.starts_with("timed out") => json!({"type": "timeout"}),
        code => json!({"type": "exit", "exit_code": code.unwrap_or(-1)}),
    };
    json!({"stdout": output, "stderr": note, "outcome": outcome})
}
