//! Slash commands. A few change the chat itself, and the others are `agentctl`'s own verbs.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use agentd_protocol::{
    entry::Seq,
    equipment::InputFile,
    method::{Compact, Fork, Rename, Target, WindowOf},
    prompt::EFFORTS,
};
use anyhow::{Context, Result, bail, ensure};
use clap::CommandFactory;

use super::{Chat, Done, Link};
use crate::{
    completions::Choice,
    connection::{self, Connection},
    view::{self, Line, Look},
};

/// Each with its arguments, and what it does.
const OWN: [(&str, &str, &str); 13] = [
    ("new", "[NAME]", "Start another conversation"),
    ("attach", "NAME", "Switch to a conversation"),
    ("model", "MODEL", "Choose the model"),
    ("effort", "LEVEL", "Choose how hard it thinks"),
    ("sandbox", "MODE", "Choose what commands may do"),
    ("file", "PATH", "Send a file or an image with the next message"),
    ("compact", "[FOCUS]", "Compact the conversation now"),
    ("resume", "", "Continue a turn that did not finish"),
    ("fork", "[NAME]", "Go on in a copy of the conversation"),
    ("rename", "NAME", "Give the conversation another name"),
    ("export", "FILE", "Save it as Markdown, or as FILE.jsonl"),
    ("help", "", "Show the keys and the commands"),
    ("quit", "", "Leave; a running turn goes on"),
];

/// They make no sense within a chat.
const LEFT_OUT: [&str; 7] = ["chat", "send", "steer", "acp", "completions", "exec", "token"];

const KEYS: [(&str, &str); 10] = [
    ("Enter", "Send; during a turn, steer it"),
    ("Shift-Enter", "New line; also Alt-Enter, Ctrl-J, or \\ and Enter"),
    ("Esc", "Cancel the turn"),
    ("@", "Name a file"),
    ("/", "List all commands"),
    ("↑ ↓, Ctrl-R", "Recall or search earlier messages"),
    ("Ctrl-O", "Unfold the last command's output"),
    ("Ctrl-G", "Write the message in $EDITOR"),
    ("Ctrl-C", "Clear the message, or else cancel the turn"),
    ("Ctrl-D", "Leave; a running turn goes on"),
];

pub fn choices() -> Vec<Choice> {
    let program = crate::Arguments::command();
    let is_own = |name: &str| OWN.iter().any(|(own, ..)| *own == name) || LEFT_OUT.contains(&name);
    let verbs = program.get_subcommands().filter(|verb| !is_own(verb.get_name()) && !verb.is_hide_set());
    let verbs = verbs.map(|verb| (verb.get_name(), verb.get_about().map(ToString::to_string).unwrap_or_default()));
    let own = OWN.iter().map(|(name, _, about)| (*name, about.to_string()));
    own.chain(verbs).map(|(name, about)| (format!("/{name}"), about)).collect()
}

/// The command and its arguments. A message that starts with a path is none.
pub fn parse(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('/')?;
    let (name, arguments) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (!name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase())).then(|| (name, arguments.trim()))
}

pub fn needs_argument(name: &str) -> bool {
    OWN.iter().any(|(own, arguments, _)| *own == name && arguments.starts_with(char::is_uppercase))
}

impl Chat<'_> {
    pub(super) fn command(&mut self, name: &str, argument: &str) -> Result<()> {
        let given = Some(argument.to_owned()).filter(|argument| !argument.is_empty());
        match name {
            "new" | "clear" => {
                if given.is_some() && Link::open(self.paths, argument).is_ok_and(|link| link.name == argument) {
                    bail!("there is a conversation `{argument}` already: /attach {argument} opens it");
                }
                self.leave_conversation()?;
                self.next.target = given.map_or(Target::New, Target::Named);
                self.greet();
            }
            "attach" => {
                let link = Link::open(self.paths, argument)?;
                (self.next.model, self.next.workspace) = (None, None);
                self.enter(link)?;
            }
            "model" => {
                self.next.model = Some(connection::query(self.paths, &WindowOf { model: given })?.model);
                self.status.forget_window();
            }
            "effort" if EFFORTS.contains(&argument) => self.next.terms.effort = given,
            "effort" => bail!("the levels are {}", EFFORTS.join(", ")),
            "sandbox" => self.next.sandbox = Some(argument.parse()?),
            "file" => self.add_file(argument)?,
            "compact" => {
                let request = Compact { conversation: self.name()?, focus: given, env: self.next.env.clone() };
                if self.transcript.running_turn().is_some() {
                    self.transcript.note(Look::DIM, "it is compacted once this turn has ended");
                }
                self.spawn(move |paths| Connection::open(paths)?.call(&request).map(|_| Done::Nothing));
            }
            "resume" => self.name().and_then(|_| self.submit(None))?,
            "fork" => {
                let fork =
                    Connection::open(self.paths)?.call(&Fork { conversation: self.name()?, name: given, at: None })?;
                self.follow_as(fork.name, fork.entries)?;
            }
            "rename" => {
                let request = Rename { conversation: self.name()?, name: argument.to_owned() };
                let renamed = Connection::open(self.paths)?.call(&request)?;
                self.follow_as(renamed.name, renamed.entries)?;
            }
            "export" => self.export(argument)?,
            "help" => self.help(),
            "quit" | "exit" => self.is_leaving = true,
            _ => self.run_verb(name, argument)?,
        }
        Ok(())
    }

    /// Goes on in a conversation whose entries up to `seen` are those on the screen.
    fn follow_as(&mut self, name: String, seen: Seq) -> Result<()> {
        let mut link = Link { name, connection: None, seen };
        link.connect(self.paths)?;
        if self.transcript.running_turn().is_some() {
            self.leave_conversation()?;
        }
        self.transcript.note(Look::DIM, &format!("this is now `{}`", link.name));
        self.link = Some(link);
        Ok(())
    }

    /// A file that is dragged onto a terminal arrives quoted.
    fn add_file(&mut self, typed: &str) -> Result<()> {
        let unquoted = shlex::split(typed).filter(|words| words.len() == 1).map(|words| words.concat());
        let path = self.resolve(unquoted.as_deref().unwrap_or(typed));
        ensure!(path.exists(), "there is no {}", path.display());
        self.transcript.note(Look::DIM, &format!("{} goes with the next turn", path.display()));
        self.next.equipment.files.push(InputFile::Path(path));
        Ok(())
    }

    /// As a shell in the workspace would.
    fn resolve(&self, path: &str) -> PathBuf {
        match path.strip_prefix("~/").zip(self.paths.user_home.as_ref()) {
            Some((path, home)) => home.join(path),
            None => self.status.workspace(&self.next).unwrap_or(Path::new("")).join(path),
        }
    }

    fn export(&mut self, file: &str) -> Result<()> {
        let format = if file.ends_with(".jsonl") { "jsonl" } else { "markdown" };
        let mut command = Command::new(&self.program);
        command.args(["export", &self.name()?, "--format", format]);
        let output = File::create_new(self.resolve(file)).with_context(|| format!("cannot create {file}"))?;
        let exported = command.stdout(output).output()?;
        ensure!(exported.status.success(), "{}", String::from_utf8_lossy(&exported.stderr));
        self.transcript.note(Look::DIM, &format!("saved {file}"));
        Ok(())
    }

    fn help(&mut self) {
        let row = |(key, about): (&str, &str)| {
            let key = Line::new(Look::CYAN, &format!("  {key}")).padded_to(20);
            Line::new(Look::PLAIN, about).wrap(view::size().0, &key, &Line::default().padded_to(20))
        };
        self.transcript.block(KEYS.into_iter().flat_map(row));
        let own = OWN.into_iter().flat_map(|(name, arguments, about)| row((&format!("/{name} {arguments}"), about)));
        let verbs: Vec<_> = choices().into_iter().skip(OWN.len()).map(|(name, _)| name).collect();
        self.transcript.block(own.chain(row(("As in the shell", &verbs.join(" ")))));
    }

    /// As a process of its own, which Ctrl-C ends without ending the chat.
    fn run_verb(&mut self, name: &str, arguments: &str) -> Result<()> {
        let program = crate::all_verbs();
        let Some(verb) = program.find_subcommand(name).filter(|_| !LEFT_OUT.contains(&name)) else {
            bail!("there is no command /{name}: /help lists them. To send this as a message, start it with a space");
        };
        let mut command = Command::new(&self.program);
        command.arg(name);
        if crate::completions::conversation_argument(verb).is_some() {
            command.arg(self.name()?);
        }
        // A rule such as "don't push" is no shell syntax.
        let is_prose = name == "pin" && !arguments.is_empty() && !arguments.starts_with("--");
        command.args(shlex::split(arguments).filter(|_| !is_prose).unwrap_or_else(|| vec![arguments.to_owned()]));
        self.transcript.message(format!("/{name} {arguments}").trim_end());
        self.erase_live_rows()?;
        self.tty.lend(|| command.status())??;
        if name == "login" {
            self.status.forget_window();
        }
        Ok(())
    }
}
