use agentd_protocol::{
    entry::{Body, Entry, Status},
    method::{Export, Read},
    paths::Paths,
    text::fenced,
};
use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::{connection::Connection, render, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    /// Every entry and all output, for `import`
    #[default]
    #[value(alias = "json")]
    Jsonl,
    /// For people to read
    #[value(alias = "md")]
    Markdown,
}

pub fn run(paths: &Paths, Arguments { name, format }: Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    let mut from = Some(1);
    while from.is_some() {
        let (conversation, mut text) = (name.clone(), String::new());
        let page = match format {
            Format::Jsonl => daemon.call(&Export { conversation, from })?,
            Format::Markdown => daemon.call(&Read { conversation, from })?,
        };
        for json in page.entries.iter().map(|entry| entry.get()) {
            match format {
                Format::Jsonl => text.extend([json, "\n"]),
                Format::Markdown => {
                    let blocks = to_markdown(serde_json::from_str(json)?);
                    text.extend(blocks.iter().filter(|block| !block.is_empty()).flat_map(|block| [block, "\n\n"]));
                }
            }
        }
        match format {
            Format::Jsonl => terminal::print_json_lines(&text)?,
            Format::Markdown => terminal::print(&terminal::harmless(&text))?,
        }
        from = page.next;
    }
    Ok(())
}

fn to_markdown(entry: Entry) -> Vec<String> {
    let aside = |text: String| format!("> {}", escape(&text).replace('\n', "\n> "));
    match entry.body {
        Body::TurnStarted(spec) => {
            let message = spec.text.map_or_else(|| aside("resumed".into()), |text| contained(&text));
            vec!["## You".into(), message, format!("## {}", escape(&spec.model))]
        }
        Body::Reply(reply) => {
            let calls = reply.calls().map(|call| fenced("console", &call.describe()));
            [contained(&reply.text())].into_iter().chain(calls).collect()
        }
        Body::ToolResult(result) => {
            let output = Some(render::result_text(&result)).filter(|output| !output.trim().is_empty());
            let output = output.map(|output| fenced(if result.diff.is_some() { "diff" } else { "text" }, &output));
            output.into_iter().chain(render::result_remarks(&result).map(aside)).collect()
        }
        Body::TurnFinished(outcome) if outcome.status == Status::Completed => Vec::new(),
        Body::Instructions { .. } => Vec::new(),
        body => Vec::from_iter(render::remark(&body).map(aside)),
    }
}

/// Markdown as it is, unless a viewer would run or fetch part of it, or it would swallow what follows.
fn contained(markdown: &str) -> String {
    use pulldown_cmark::{Event, Parser, Tag};
    let followed = format!("{markdown}\n\n---");
    let events: Vec<_> = Parser::new(&followed).collect();
    let is_active =
        |event: &Event<'_>| matches!(event, Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Image { .. }));
    match events.last() == Some(&Event::Rule) && !events.iter().any(is_active) {
        true => markdown.trim_end().to_owned(),
        false => fenced("markdown", markdown),
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('<', "\\<").replace('[', "\\[")
}
