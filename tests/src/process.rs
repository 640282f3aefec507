//! Running a program and reading what it prints, with a time limit.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::PATIENCE;

pub trait Run {
    /// Starts it with a stdin that stays open until [`Running::finish`].
    fn start_with_open_stdin(&mut self) -> Running;

    fn start(&mut self) -> Running {
        let mut running = self.start_with_open_stdin();
        running.child.stdin = None;
        running
    }

    fn run(&mut self) -> Finished {
        self.start().finish()
    }

    fn run_with_stdin(&mut self, input: impl AsRef<[u8]>) -> Finished {
        let mut running = self.start_with_open_stdin();
        running.write(input.as_ref());
        running.finish()
    }
}

pub struct Running {
    child: Child,
    /// Each with whether it is from stdout.
    lines: Receiver<(bool, String)>,
    stdout: String,
    stderr: String,
}

#[derive(Debug)]
pub struct Finished {
    /// -1 after a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run for Command {
    fn start_with_open_stdin(&mut self) -> Running {
        let mut child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let pipes: [Box<dyn Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        for (pipe, is_stdout) in pipes.into_iter().zip([true, false]) {
            let sender = sender.clone();
            thread::spawn(move || {
                let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
                while pipe.read_line(&mut line).unwrap() > 0
                    && sender.send((is_stdout, std::mem::take(&mut line))).is_ok()
                {}
            });
        }
        Running { child, lines, stdout: String::new(), stderr: String::new() }
    }
}

impl Running {
    pub fn write(&mut self, input: &[u8]) {
        // The program may refuse its input without reading all of it.
        let _ = self.child.stdin.as_mut().unwrap().write_all(input);
    }

    /// Waits for a line of either stream that holds `part`.
    #[track_caller]
    pub fn wait_for(&mut self, part: &str) -> String {
        self.wait_for_line(part, |line| line.contains(part))
    }

    /// Waits for a `--json` event of this type.
    #[track_caller]
    pub fn wait_for_event(&mut self, kind: &str) -> Value {
        let is_it = |line: &str| serde_json::from_str::<Value>(line).is_ok_and(|event| event["type"] == kind);
        serde_json::from_str(&self.wait_for_line(kind, is_it)).unwrap()
    }

    #[track_caller]
    fn wait_for_line(&mut self, what: &str, is_it: impl Fn(&str) -> bool) -> String {
        loop {
            let Some(line) = self.next_line() else {
                panic!("it ended without {what:?}:\n{}\n{}", self.stdout, self.stderr)
            };
            if is_it(&line) {
                return line;
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Closes stdin, and waits for the program to exit and for both its pipes to close.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.child.stdin = None;
        while self.next_line().is_some() {}
        let code = self.child.wait().unwrap().code().unwrap_or(-1);
        Finished { code, stdout: std::mem::take(&mut self.stdout), stderr: std::mem::take(&mut self.stderr) }
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(PATIENCE) {
            Ok((is_stdout, line)) => {
                if is_stdout { &mut self.stdout } else { &mut self.stderr }.push_str(&line);
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("it hangs, after:\n{}\n{}", self.stdout, self.stderr),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// Its stdout, after checking that it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        self.check(0);
        self.stdout
    }

    /// Its stderr, after checking its exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> String {
        self.check(code);
        self.stderr
    }

    #[track_caller]
    fn check(&self, code: i32) {
        let end = |text: &str| text[text.ceil_char_boundary(text.len().saturating_sub(1500))..].to_owned();
        assert_eq!(self.code, code, "{}\n{}", end(&self.stdout), end(&self.stderr));
    }

    /// Each line of stdout as JSON.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

/// How many live processes have `marker` in their command line.
pub fn processes_matching(marker: &str) -> usize {
    let command_lines =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    command_lines.filter(|command_line| String::from_utf8_lossy(command_line).contains(marker)).count()
}

/// A figure from `/proc/PID/status` or `smaps_rollup`, such as `VmHWM` or `Pss`.
pub fn memory_mib(pid: u32, field: &str) -> f64 {
    let report =
        ["status", "smaps_rollup"].map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()).concat();
    let line = report.lines().find_map(|line| line.strip_prefix(&format!("{field}:"))).unwrap();
    line.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}
