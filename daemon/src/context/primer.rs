//! A small model's instructions, and worked examples. It learns more from these as earlier messages than as text.

use std::sync::LazyLock;

use agentd_protocol::entry::{Call, Content, Reply};
use serde::Deserialize;

use crate::provider::{Item, Message, Primer};

#[derive(Deserialize)]
struct Written {
    instructions: String,
    example: Vec<Example>,
}

#[derive(Deserialize)]
struct Example {
    request: String,
    #[serde(default)]
    step: Vec<Step>,
    answer: String,
}

#[derive(Deserialize)]
struct Step {
    tool: String,
    arguments: String,
    result: String,
}

pub static PRIMER: LazyLock<Primer> = LazyLock::new(|| {
    let written: Written = toml::from_str(include_str!("primer.toml")).expect("the primer is valid");
    let mut messages = Vec::new();
    for Example { request, step: steps, answer } in written.example {
        messages.push(Message::User(request));
        for Step { tool, arguments, result } in steps {
            // A guided prompt holds no ids.
            let call = Call { id: String::new(), name: tool, arguments };
            messages.push(Message::Reply(Reply { parts: vec![Content::Call(call).into()], ..Reply::default() }));
            messages.push(Message::Result { call_id: String::new(), text: result });
        }
        messages.push(Message::said(&answer));
    }
    let examples = messages.into_iter().map(|message| Item::new(0, message)).collect();
    Primer { instructions: written.instructions, examples }
});
