//! Finds the way of calling tools that works with a model: it has to make a call, use the result and stop.
//!
//! The trial's one command is not run. Its result is made up, so the login needs no sandbox.

use std::sync::Arc;

use agentd_protocol::{entry::Reply, prompt::Options};
use serde_json::Value;

use crate::{
    config::{Quirks, ToolSupport},
    context,
    provider::{Failure, Item, Kind, Message, Model, Prompt, Purpose},
    tools,
};

/// Up to this many parameters, a model does better guided even if it can make a call by itself.
const MAX_SMALL_PARAMETERS: u64 = 5_000_000_000;

/// A model may look around before it reads the file.
const MAX_STEPS: usize = 4;

/// Room for a little reasoning, since not every server can turn it off.
const MAX_REPLY_TOKENS: u64 = 1024;

const FILE: &str = "ticket.txt";

/// The ways to try, in order. One that the config names comes first.
pub async fn ways(model: &Model) -> Vec<ToolSupport> {
    let is_small = model.discover_size().await.is_some_and(|parameters| parameters <= MAX_SMALL_PARAMETERS);
    let mut ways = vec![ToolSupport::Native, ToolSupport::Guided, ToolSupport::Prompt];
    if is_small {
        ways.swap(0, 1);
    }
    if model.provider.names_quirk(&model.name, "tools") {
        let configured = model.provider.quirks(&model.name).tools;
        ways.sort_by_key(|way| *way != configured);
    }
    if model.quirks.tools == ToolSupport::Prompt {
        // The server or the user has said that the model's template has no place for tools.
        ways.retain(|way| *way != ToolSupport::Native);
    }
    ways
}

/// Leaves the model set to `way`. It fails only where the server does, and the model could not be judged.
pub async fn passes(model: &mut Model, way: ToolSupport) -> Result<bool, Failure> {
    model.set_quirks(Quirks { tools: way, ..model.quirks.clone() });
    // New for each trial, so that no model can guess it.
    let number = fastrand::u32(10_000..100_000).to_string();
    let mut prompt = first_prompt(model);
    for _ in 0..MAX_STEPS {
        let reply = match model.ask_once(&prompt, Purpose::Step, &mut ()).await {
            Ok(reply) => reply,
            Err(failure) if refuses(&failure, way) => return Ok(false),
            Err(failure) => return Err(failure),
        };
        if reply.cut.is_some() || reply.calls().next().is_none() {
            return Ok(reply.cut.is_none() && reply.text().contains(&number));
        }
        let results = results_for(&reply, &number);
        let messages = [Message::Reply(reply)].into_iter().chain(results);
        prompt.items.extend(messages.map(|message| Item::new(0, message)));
    }
    Ok(false)
}

/// It starts as a turn's does, so the server has that start in its cache for the first turn.
fn first_prompt(model: &Model) -> Prompt {
    let primer = model.is_lean().then(|| &*context::PRIMER);
    let instructions = primer.map_or(context::PROMPT, |primer| &primer.instructions);
    let task = format!("Read the file {FILE} with cat, and tell me the number in it.");
    let options = Options { max_output_tokens: Some(MAX_REPLY_TOKENS), temperature: Some(0.0), ..Options::default() };
    Prompt {
        tools: tools::definitions_for(model, false),
        primer,
        options: Arc::new(options),
        ..Prompt::new(instructions.trim_end(), [Message::User(task)], "login")
    }
}

fn results_for(reply: &Reply, number: &str) -> Vec<Message> {
    let mut results = Vec::new();
    for call in reply.calls() {
        let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        let output = match arguments["command"].as_str() {
            Some(command) if call.name == tools::SHELL && command.contains(FILE) => number,
            _ => FILE,
        };
        results.push(Message::Result { call_id: call.id.clone(), text: format!("{output}\n[exit code 0]") });
    }
    results
}

/// A server answers 400 or 500 to tools or a schema that it cannot take, and drops a call that it cannot parse.
/// Tools in the prompt ask nothing of it, so a 500 to those is its own failure.
fn refuses(failure: &Failure, way: ToolSupport) -> bool {
    let is_500 = failure.upstream.as_ref().is_some_and(|upstream| upstream.status == 500);
    matches!(failure.kind, Kind::Rejected | Kind::Overflow { .. })
        || (is_500 && way != ToolSupport::Prompt)
        || failure.is_empty_reply
}
