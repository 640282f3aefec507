//! The terminal's modes, and lending it to other programs.

use std::{
    env, fs,
    io::{self, Write},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    process::{Signal, kill_current_process_group},
    termios::{OptionalActions, Termios, tcgetattr, tcsetattr},
};

use crate::terminal;

/// Bracketed paste, and kitty's keys, which tell Shift-Enter from Enter. Other terminals ignore those.
const MODES_ON: &str = "\x1b[?2004h\x1b[>5u";
const MODES_OFF: &str = "\x1b[<u\x1b[?2004l";

/// Keys arrive one by one for as long as this lives.
pub struct Tty {
    original: Termios,
}

impl Tty {
    pub fn take() -> io::Result<Self> {
        let tty = Self { original: tcgetattr(io::stdin())? };
        tty.make_raw().map(|()| tty)
    }

    /// Runs `work` with the terminal as the shell had it.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        self.restore()?;
        let result = work();
        self.make_raw().map(|()| result)
    }

    pub fn suspend(&self) -> io::Result<()> {
        Ok(self.lend(|| kill_current_process_group(Signal::TSTP))??)
    }

    /// The text after the user has had it in their editor.
    pub fn edit(&self, text: &str) -> Result<String> {
        let editor =
            ["VISUAL", "EDITOR"].into_iter().filter_map(|name| env::var(name).ok()).find(|name| !name.is_empty());
        let editor = editor.unwrap_or_else(|| "vi".into());
        let mut file = tempfile::Builder::new().prefix("agentctl-").suffix(".md").tempfile()?;
        file.write_all(text.as_bytes())?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(file.path());
        ensure!(self.lend(|| command.status())??.success(), "`{editor}` failed, so the message is as it was");
        let edited = fs::read_to_string(file.path()).context("cannot read the edited message")?;
        Ok(edited.trim_end().replace("\r\n", "\n"))
    }

    fn make_raw(&self) -> io::Result<()> {
        let mut raw = self.original.clone();
        raw.make_raw();
        raw.output_modes = self.original.output_modes;
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        terminal::print(MODES_ON)
    }

    fn restore(&self) -> io::Result<()> {
        tcsetattr(io::stdin(), OptionalActions::Now, &self.original)?;
        terminal::print(MODES_OFF)
    }
}

impl Drop for Tty {
    fn drop(&mut self) {
        let _ = self.restore();
    }
}
