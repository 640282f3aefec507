//! The first process in a container. It starts commands, reaps them and ends them on request.
//!
//! When its stdin closes, because the daemon stops the container or dies, it ends everything.

mod edit;
mod glance;
mod lenient;
mod limits;
mod processes;

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::method::Env;
use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::Mode,
    io::Errno,
    process::{self, Pid, Signal, WaitOptions},
};
use serde::Serialize;

use self::processes::Process;
use super::wire::{self, Exit, Limits, Request};

pub const SUBCOMMAND: &str = "container-init";

/// Between SIGTERM and SIGKILL, so that git and its like can remove their lock files.
const GRACE: Duration = Duration::from_millis(500);

/// Only the exit of a child is signalled, so the rest of a stopped command is looked for this often.
const RECHECK: Duration = Duration::from_millis(20);

struct Job {
    /// Also the id of its process group.
    shell: Pid,
    channel: UnixStream,
    code: Option<i32>,
    kill_at: Option<Instant>,
}

#[derive(Default)]
struct Init {
    jobs: Vec<Job>,
    /// The process groups that finished commands left running.
    background: HashSet<Pid>,
    has_children: bool,
    limits: Limits,
    last_look: Option<Instant>,
    /// The limit that was last enforced, until a command reports it.
    limit_met: Option<String>,
}

pub fn run() -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        // Keeps commands from tracing this process, or reaching its files through /proc.
        process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
        // Where this is not pid 1, orphans would otherwise leave its sight.
        process::set_child_subreaper(Some(process::getpid()))?;
    }
    // bubblewrap has done this already, and then it fails.
    let _ = process::setsid();
    let (mut exits, notifier) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, notifier)?;
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    control.write_all(&[0])?;

    let mut init = Init::default();
    let served = init.serve(&control, &mut exits);
    init.kill_everything();
    served
}

impl Init {
    fn serve(&mut self, control: &UnixStream, exits: &mut UnixStream) -> Result<()> {
        loop {
            let running = self.jobs.iter().filter(|job| job.kill_at.is_none()).map(|job| &job.channel);
            let mut watched: Vec<_> =
                [control, exits].into_iter().chain(running).map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
            let is_stopping = self.jobs.iter().any(|job| job.kill_at.is_some());
            let pause = if is_stopping { Some(RECHECK) } else { self.has_children.then_some(limits::INTERVAL) };
            match poll(&mut watched, pause.map(Timespec::try_from).transpose()?.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let ready: Vec<bool> = watched.iter().map(|socket| !socket.revents().is_empty()).collect();

            let running = self.jobs.iter().enumerate().filter(|(_, job)| job.kill_at.is_none());
            let hung_up: Vec<usize> =
                running.zip(&ready[2..]).filter(|(_, ready)| **ready).map(|((index, _), _)| index).collect();
            for index in hung_up {
                self.jobs[index].kill_at = Some(Instant::now() + GRACE);
                self.signal(self.jobs[index].shell, Signal::TERM);
            }
            if ready[1] {
                let _signals = exits.read(&mut [0; 256])?;
            }
            self.reap();
            self.enforce_limits();
            self.settle();
            if ready[0] {
                let mut descriptors = wire::receive_descriptors(control)?.into_iter();
                let Some(channel) = descriptors.next() else { return Ok(()) };
                // A request that the daemon abandoned half way costs nothing else.
                let _ = self.accept(channel.into(), descriptors);
            }
        }
    }

    fn accept(&mut self, channel: UnixStream, mut pipes: impl Iterator<Item = OwnedFd>) -> Result<()> {
        let mut line = String::new();
        BufReader::new(&channel).read_line(&mut line)?;
        match serde_json::from_str(&line)? {
            Request::List => answer(&channel, Ok(names(&self.descendants()))),
            Request::Glance { folder, message, hidden } => {
                answer(&channel, Ok(glance::take(&folder, &message, &hidden)))
            }
            Request::Listen { port } => {
                wire::send_descriptors(&channel, &[TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.as_fd()])?
            }
            Request::Edit { edits, folder, umask } => {
                process::umask(Mode::from_raw_mode(umask as _));
                answer(&channel, edit::apply(&edits, &folder));
            }
            Request::Run { script, folder, env, umask, limits } => {
                process::umask(Mode::from_raw_mode(umask as _));
                self.limits = limits;
                #[cfg(target_os = "linux")]
                if process::getpid().is_init() {
                    limits::cap_tasks(limits);
                }
                match spawn(&script, &folder, &env, pipes.next().context("no pipe")?, pipes.next()) {
                    Ok(shell) => {
                        self.jobs.push(Job { shell, channel, code: None, kill_at: None });
                        self.has_children = true;
                    }
                    Err(error) => answer::<Exit>(&channel, Err(explain(&error, &folder))),
                }
            }
        }
        Ok(())
    }

    fn enforce_limits(&mut self) {
        if self.last_look.get_or_insert_with(Instant::now).elapsed() < limits::INTERVAL {
            return;
        }
        self.last_look = Some(Instant::now());
        let processes = self.descendants();
        let Some((group, limit)) = limits::offender(&processes, self.limits) else { return };
        // By group, since that is the only way to catch a fork bomb at once.
        for process in processes.iter().filter(|process| process.root_group == group) {
            let _ = process::kill_process_group(process.group, Signal::KILL);
        }
        self.limit_met = Some(limit);
    }

    fn reap(&mut self) {
        self.has_children = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(job) = self.jobs.iter_mut().find(|job| job.shell == pid) {
                        job.code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    }
                }
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
    }

    /// Reports each command whose shell has exited, and each stopped one once all of it is gone.
    fn settle(&mut self) {
        for index in (0..self.jobs.len()).rev() {
            let Job { shell, code, kill_at, .. } = self.jobs[index];
            let overdue = kill_at.map(|kill_at| Instant::now().saturating_duration_since(kill_at)).unwrap_or_default();
            if !overdue.is_zero() {
                self.signal(shell, Signal::KILL);
            }
            let Some(code) = code else { continue };
            let family = self.family(shell);
            // A process that outlives SIGKILL is stuck in the kernel, or another user's.
            if kill_at.is_none() || family.is_empty() || overdue > 4 * GRACE {
                self.background.extend(family.iter().map(|process| process.root_group));
                let exit = Exit { code, left_running: names(&family), limit: self.limit_met.take() };
                answer(&self.jobs.remove(index).channel, Ok(exit));
            }
        }
    }

    /// A command's processes: its group and their descendants, and those that broke away and that
    /// no other command can claim.
    fn family(&self, shell: Pid) -> Vec<Process> {
        let is_alone = self.jobs.iter().all(|job| job.shell == shell || job.kill_at.is_some());
        let is_stray = |group| is_alone && !self.background.contains(&group);
        let mut family = self.descendants();
        family.retain(|process| process.root_group == shell || is_stray(process.root_group));
        family
    }

    fn descendants(&self) -> Vec<Process> {
        if self.has_children { processes::descendants() } else { Vec::new() }
    }

    fn signal(&self, shell: Pid, signal: Signal) {
        let family = self.family(shell);
        let _ = process::kill_process_group(shell, signal);
        for process in family.iter().filter(|process| process.group != shell) {
            let _ = process::kill_process(process.pid, signal);
        }
    }

    fn kill_everything(&mut self) {
        for group in self.jobs.iter().map(|job| job.shell) {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
        let deadline = Instant::now() + 4 * GRACE;
        loop {
            self.reap();
            let remaining = self.descendants();
            if remaining.is_empty() || Instant::now() > deadline {
                return;
            }
            for process in remaining {
                let _ = process::kill_process(process.pid, Signal::KILL);
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Not a login shell, which would rebuild `PATH`. stderr shares stdout's pipe, to keep their order.
fn spawn(script: &str, folder: &Path, env: &Env, output: OwnedFd, input: Option<OwnedFd>) -> io::Result<Pid> {
    let shell = ["/bin/bash", "/usr/bin/bash"].into_iter().find(|shell| Path::new(shell).exists()).unwrap_or("/bin/sh");
    let mut command = Command::new(shell);
    command.args(["-c", "--", script]).current_dir(folder).env_clear().envs(env).process_group(0);
    let child = command
        .stdin(input.map_or_else(Stdio::null, Stdio::from))
        .stdout(output.try_clone()?)
        .stderr(output)
        .spawn()?;
    Ok(Pid::from_child(&child))
}

fn explain(error: &io::Error, folder: &Path) -> String {
    match error.kind() {
        ErrorKind::ArgumentListTooLong => "the command is longer than 128 KiB; send it in parts".into(),
        _ => format!("the shell cannot start in {}: {error}", folder.display()),
    }
}

fn names(processes: &[Process]) -> Vec<String> {
    processes.iter().map(|process| format!("{} (pid {})", process.name, process.pid.as_raw_nonzero())).collect()
}

fn answer<T: Serialize>(mut channel: &UnixStream, answer: Result<T, String>) {
    // The daemon may have stopped listening.
    let _ = serde_json::to_string(&answer).map(|line| channel.write_all(format!("{line}\n").as_bytes()));
}
