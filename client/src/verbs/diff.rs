use std::{
    env,
    io::{self, IsTerminal},
};

use agentd_protocol::{method::Diff, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{
    connection::Connection,
    terminal,
    view::{self, Line, Look},
};

#[derive(Args)]
pub struct Arguments {
    /// The conversation [default: this folder's latest]
    name: Option<String>,
    /// The turn [default: the last that changed something and was not undone]
    #[arg(long, value_name = "N")]
    turn: Option<u32>,
    /// Print a JSON object
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    pub fn selection(&self) -> Diff {
        Diff { conversation: self.name.clone(), cwd: env::current_dir().ok(), turn: self.turn }
    }
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    let changes = Connection::open(paths)?.call(&arguments.selection())?;
    if arguments.json {
        return terminal::print_json(&changes);
    }
    match changes.turn {
        Some(turn) => terminal::note(&format!("turn {turn} of {}", changes.conversation)),
        None if arguments.name.is_none() => terminal::note(&format!(
            "`{}`, this folder's latest conversation, has no such changes on record: name another from `agentctl list`",
            changes.conversation
        )),
        None => terminal::note(&format!("`{}` has no such changes on record", changes.conversation)),
    }
    let diff: String = changes.files.into_iter().map(|file| file.diff).collect();
    if !io::stdout().is_terminal() {
        // Exactly, so that `git apply` can read it.
        return Ok(terminal::print(&diff)?);
    }
    let mut coloured = String::new();
    for line in diff.lines() {
        Line::new(if view::is_capable() { view::diff_look(line) } else { Look::PLAIN }, line).write_to(&mut coloured);
        coloured.push('\n');
    }
    Ok(terminal::print(&coloured)?)
}
