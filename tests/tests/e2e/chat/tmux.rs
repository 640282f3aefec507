//! A shell in a tmux server of its own.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use agentd_tests::*;

pub struct Tmux<'a>(&'a World);

impl<'a> Tmux<'a> {
    pub fn start(world: &'a World, columns: usize, command: &str) -> Self {
        let tmux = Self(world);
        let shell = "PS1='$ ' exec bash --norc --noprofile";
        tmux.run(&["new-session", "-d", "-x", &columns.to_string(), "-y", "24", shell]);
        tmux.wait_for("$");
        tmux.say(command);
        tmux
    }

    /// With a chat that is ready for its first message.
    pub fn chat(world: &'a World, columns: usize, command: &str) -> Self {
        let tmux = Self::start(world, columns, command);
        tmux.wait_for("› Ask anything");
        tmux
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        self.command().args(arguments).run().ok()
    }

    pub fn press(&self, keys: &str) {
        self.run(&["send-keys"].into_iter().chain(keys.split(' ')).collect::<Vec<_>>());
    }

    pub fn write(&self, text: &str) {
        self.run(&["send-keys", "-l", "--", text]);
    }

    pub fn say(&self, text: &str) {
        self.write(&format!("{text}\r"));
    }

    pub fn paste(&self, text: &str) {
        let file = self.0.write("paste", text);
        self.run(&["load-buffer", file.to_str().unwrap(), ";", "paste-buffer", "-p"]);
    }

    pub fn resize(&self, columns: usize) {
        self.run(&["resize-window", "-x", &columns.to_string()]);
    }

    pub fn cursor_column(&self) -> usize {
        self.run(&["display-message", "-p", "#{cursor_x}"]).trim().parse().unwrap()
    }

    /// The scrollback and the screen, with their colours.
    pub fn styled(&self) -> String {
        self.run(&["capture-pane", "-p", "-e", "-S", "-"])
    }

    /// Returns the scrollback and the screen.
    #[track_caller]
    pub fn wait_for(&self, part: &str) -> String {
        self.wait_until(part, |screen| screen.contains(part))
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + PATIENCE / 3;
        loop {
            let screen = self.run(&["capture-pane", "-p", "-S", "-"]).trim_end().to_owned();
            if holds(&screen) {
                return screen;
            }
            assert!(Instant::now() < deadline, "the screen lacks {what:?}:\n{screen}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Until `part` is shown and no turn runs.
    #[track_caller]
    pub fn wait_for_rest_after(&self, part: &str) -> String {
        self.wait_until(part, |screen| {
            screen.rsplit_once(part).is_some_and(|(_, after)| after.contains("› Ask anything"))
        })
    }

    fn command(&self) -> Command {
        let mut command = self.0.script("exec tmux -u -f /dev/null -S \"$HOME/tmux\" \"$@\"");
        command.arg("tmux").env("LANG", "C.UTF-8");
        command
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.command().arg("kill-server").run();
    }
}
