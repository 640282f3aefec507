use agentd_protocol::{
    entry::{Body, Entry, Status},
    method::{Messages, Read},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, render, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// Print the context as the model would get it now, rather than the log
    #[arg(long, conflicts_with = "network")]
    context: bool,
    /// Print only the connections that commands asked for
    #[arg(long)]
    network: bool,
    /// Print each request to the model: its items, their sizes, and the repairs
    #[arg(long, conflicts_with_all = ["context", "network"])]
    requests: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    if arguments.requests {
        return super::requests::show(&mut daemon, &arguments.name, arguments.json);
    }
    if arguments.context {
        for message in daemon.call(&Messages { conversation: arguments.name.clone() })? {
            match arguments.json {
                true => terminal::print_json(&message)?,
                false => terminal::print(&terminal::harmless(&format!("--- {}\n{}\n", message.role, message.text)))?,
            }
        }
        return Ok(());
    }
    let mut from = Some(1);
    while from.is_some() {
        let page = daemon.call(&Read { conversation: arguments.name.clone(), from })?;
        let mut text = String::new();
        for json in page.entries.iter().map(|entry| entry.get()) {
            let entry = || serde_json::from_str::<Entry>(json);
            if arguments.network && connection(&entry()?).is_none() {
                continue;
            }
            match () {
                () if arguments.json => text.extend([json, "\n"]),
                () if arguments.network => text.extend(connection(&entry()?)),
                () => text.extend(describe(&entry()?)),
            }
        }
        if arguments.json { terminal::print_json_lines(&text) } else { terminal::print(&terminal::harmless(&text)) }?;
        from = page.next;
    }
    Ok(())
}

fn connection(entry: &Entry) -> Option<String> {
    let Body::Network { host, allowed } = &entry.body else { return None };
    let verdict = if *allowed { "allowed" } else { "denied " };
    Some(format!("{}  turn {}  {verdict}  {host}\n", terminal::timestamp(entry.time), entry.turn))
}

/// Each block starts with the entry's number, which is what `fork --at` takes.
fn describe(entry: &Entry) -> Option<String> {
    let (speaker, lines): (_, Vec<_>) = match &entry.body {
        Body::TurnStarted(spec) => ("you", vec![spec.text.clone().unwrap_or_else(|| "[resumed]".into())]),
        Body::Steered { text, .. } => ("you", vec![text.clone()]),
        Body::Reply(reply) => {
            let cut = reply.cut.map(|_| "[cut short]".to_owned());
            ("model", [reply.text()].into_iter().chain(reply.calls().map(|call| call.describe())).chain(cut).collect())
        }
        Body::ToolResult(result) => {
            ("output", [render::result_text(result)].into_iter().chain(render::result_remarks(result)).collect())
        }
        Body::Compaction(compaction) => ("agentd", vec![render::remark(&entry.body)?, compaction.summary.clone()]),
        Body::TurnQueued(spec) => ("agentd", vec![render::remark(&entry.body)?, spec.text.clone().unwrap_or_default()]),
        Body::TurnFinished(outcome) if outcome.status == Status::Completed => return None,
        Body::Instructions { .. } => return None,
        body => ("agentd", vec![render::remark(body)?]),
    };
    let lines: Vec<_> = lines.iter().map(|line| line.trim_end()).filter(|line| !line.is_empty()).collect();
    Some(format!("#{} {speaker}\n{}", entry.seq, lines.join("\n")).trim_end().to_owned() + "\n\n")
}
