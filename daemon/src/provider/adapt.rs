//! Fitting a prompt to what a model can take, before any dialect encodes it.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
};

use agentd_protocol::{
    entry::{Content, Repair},
    prompt::{Options, ToolChoice},
};
use regex_lite::{Captures, Regex};

use super::{Item, Message, Prompt, Tools, dialect, guided};
use crate::config::{Quirks, ToolSupport};

pub const NO_IMAGE: &str = "[An image is left out here, since this model cannot see images.]";

/// The prompt as the model gets it, and how it differs.
pub fn adapt(quirks: &Quirks, prompt: &Prompt) -> (Prompt, Vec<Repair>) {
    let mut adapted = Prompt { options: Arc::new(supported(quirks, &prompt.options)), ..prompt.clone() };
    let mut repairs = Vec::new();
    for item in adapted.items.iter_mut().filter(|item| !quirks.images && matches!(item.message, Message::Image(_))) {
        *item = Item::new(item.seq, Message::Note(NO_IMAGE.into()));
        repairs = vec![Repair::ImagesLeftOut];
    }
    if is_guided(quirks, prompt) {
        guided::guide(&mut adapted);
        repairs.push(Repair::GuidedReply);
    }
    if quirks.tools != ToolSupport::Native {
        adapted.tools = Tools::default();
        adapted.items.iter_mut().for_each(spell_out_calls);
    }
    if quirks.tools == ToolSupport::Prompt && !prompt.tools.is_empty() {
        adapted.instructions = Item::new(0, Message::Instructions(with_tools(prompt)));
        repairs.push(Repair::ToolsInPrompt);
    }
    if quirks.alternate_roles || quirks.tools != ToolSupport::Native {
        let count = adapted.items.len();
        adapted.items.dedup_by(|next, last| merged(last, next).map(|both| *last = Item::new(last.seq, both)).is_some());
        repairs.extend((adapted.items.len() < count).then_some(Repair::MergedMessages));
    }
    (adapted, repairs)
}

/// With no tool on offer, there is nothing to guide.
pub fn is_guided(quirks: &Quirks, prompt: &Prompt) -> bool {
    quirks.tools == ToolSupport::Guided && !prompt.tools.is_empty()
}

/// `<a>…</a>` as `[a]…[/a]`, for a filter that dislikes tags. What is never closed, like `Vec<u8>`, stays.
pub fn without_tags(text: &str) -> String {
    static TAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"<(/?)([A-Za-z][\w:.-]*)( [^<>\n]*)?>").expect("the pattern is valid"));
    let closed: HashSet<_> =
        TAG.captures_iter(text).filter(|tag| &tag[1] == "/").map(|tag| tag[2].to_owned()).collect();
    let bracketed = |tag: &Captures<'_>| match closed.contains(&tag[2]) {
        true => format!("[{}]", &tag[0][1..tag[0].len() - 1]),
        false => tag[0].to_owned(),
    };
    TAG.replace_all(text, bracketed).into_owned()
}

fn supported(quirks: &Quirks, options: &Options) -> Options {
    Options {
        effort: options.effort.clone().or(quirks.default_effort.clone()).filter(|_| quirks.reasoning_effort),
        format: options.format.clone().filter(|_| quirks.structured_output),
        // Servers allow several unless they are told otherwise, and some refuse to be told so.
        parallel_calls: (!quirks.parallel_calls || options.parallel_calls == Some(false)).then_some(false),
        max_output_tokens: options
            .max_output_tokens
            .into_iter()
            .chain(quirks.max_output_tokens)
            .min()
            .filter(|_| quirks.output_limit),
        temperature: options.temperature.filter(|_| quirks.sampling),
        top_p: options.top_p.filter(|_| quirks.sampling),
        ..options.clone()
    }
}

/// In the Hermes form, which more open models have been trained on than any other.
fn with_tools(prompt: &Prompt) -> String {
    let mut text = format!(
        "{}\n\nTo use a tool, end your reply with one call in exactly this form. Its result is the next message.\n\
         <tool_call>{{\"name\": NAME, \"arguments\": {{...}}}}</tool_call>\nThe tools, with a JSON Schema of their arguments:",
        prompt.instructions_text()
    );
    for tool in prompt.tools.iter() {
        text += &format!("\n- {}: {} {}", tool.name, tool.description, tool.parameters);
    }
    match &prompt.options.tool_choice {
        ToolChoice::Auto => text,
        ToolChoice::None => text + "\nUse no tool in this reply.",
        ToolChoice::Required => text + "\nYou must use a tool in this reply.",
        ToolChoice::Named(name) => text + &format!("\nYou must use {name} in this reply."),
    }
}

fn spell_out_calls(item: &mut Arc<Item>) {
    let message = match &item.message {
        Message::Result { text, .. } => Message::Note(format!("The tool's result:\n{text}")),
        Message::Reply(reply) if reply.calls().next().is_some() => {
            let calls = reply.calls().map(|call| format!("<tool_call>{}</tool_call>", dialect::written_call(call)));
            Message::said(format!("{}\n{}", reply.text().trim_end(), calls.collect::<Vec<_>>().join("\n")).trim_start())
        }
        _ => return,
    };
    *item = Item::new(item.seq, message);
}

/// Two neighbours of one role as one, for a chat template that demands turns.
fn merged(first: &Item, second: &Item) -> Option<Message> {
    match (&first.message, &second.message) {
        (Message::User(first) | Message::Note(first), Message::User(second) | Message::Note(second)) => {
            Some(Message::User(format!("{first}\n\n{second}")))
        }
        (Message::Reply(first), Message::Reply(second)) => {
            let mut both = second.clone();
            both.parts.insert(0, Content::Text { text: first.text() + "\n\n" }.into());
            Some(Message::Reply(both))
        }
        _ => None,
    }
}
