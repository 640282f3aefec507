use agentd_protocol::{
    entry::{Body, Entry, Status},
    method::Read,
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, render, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// Print one JSON entry a line
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    let mut from = Some(1);
    while from.is_some() {
        let page = daemon.call(&Read { conversation: arguments.name.clone(), from })?;
        let mut text = String::new();
        for entry in &page.entries {
            if arguments.json {
                text.extend([entry.get(), "\n"]);
            } else if let Some(block) = describe(&serde_json::from_str(entry.get())?) {
                text.extend([&terminal::harmless(block.trim_end()), "\n\n"]);
            }
        }
        terminal::print(&text)?;
        from = page.next;
    }
    Ok(())
}

/// Each block starts with the entry's number, which is what `fork --at` takes.
fn describe(entry: &Entry) -> Option<String> {
    let (speaker, lines): (_, Vec<_>) = match &entry.body {
        Body::TurnStarted(spec) => ("you", vec![spec.text.clone().unwrap_or_else(|| "[resumed]".into())]),
        Body::Reply(reply) => {
            let cut = reply.cut.map(|_| "[cut short]".to_owned());
            ("model", [reply.text()].into_iter().chain(reply.calls().map(|call| call.describe())).chain(cut).collect())
        }
        Body::ToolResult(result) => {
            ("output", [result.output.clone()].into_iter().chain(render::result_remarks(result)).collect())
        }
        Body::Compaction(compaction) => ("agentd", vec![render::remark(&entry.body)?, compaction.summary.clone()]),
        Body::TurnQueued(spec) => ("agentd", vec![render::remark(&entry.body)?, spec.text.clone().unwrap_or_default()]),
        Body::TurnFinished(outcome) if outcome.status == Status::Completed => return None,
        Body::Instructions { .. } => return None,
        body => ("agentd", vec![render::remark(body)?]),
    };
    let lines: Vec<_> = lines.iter().map(|line| line.trim_end()).filter(|line| !line.is_empty()).collect();
    Some(format!("#{} {speaker}\n{}", entry.seq, lines.join("\n")))
}
