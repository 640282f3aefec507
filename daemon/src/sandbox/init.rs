//! The first process in a container. It starts commands, reaps them and ends them on request.
//!
//! When its stdin closes, because the daemon stops the container or dies, it ends everything.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::method::Env;
use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::Mode,
    io::{Errno, FdFlags},
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags},
    process::{self, Pid, Signal, WaitOptions},
};
use serde::{Deserialize, Serialize};

use super::processes::{self, Process};

pub const SUBCOMMAND: &str = "container-init";

/// Between SIGTERM and SIGKILL, so that git and its like can remove their lock files.
const GRACE: Duration = Duration::from_millis(500);

/// Only the exit of a child is signalled, so the rest of a stopped command is looked for this often.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with `Result<Exit, String>`. Closing the socket stops the command.
    Run { script: String, folder: PathBuf, env: Env, umask: u32 },
    /// Answered with the names of all processes.
    List,
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    /// 128 plus its number, after a signal.
    pub code: i32,
    pub left_running: Vec<String>,
}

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
            match poll(&mut watched, is_stopping.then_some(&RECHECK)) {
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
            self.settle();
            if ready[0] {
                let mut descriptors = receive_descriptors(control)?.into_iter();
                let Some(channel) = descriptors.next() else { return Ok(()) };
                // A request that the daemon abandoned half way costs nothing else.
                let _ = self.accept(channel.into(), descriptors.next());
            }
        }
    }

    fn accept(&mut self, channel: UnixStream, output: Option<OwnedFd>) -> Result<()> {
        let mut line = String::new();
        BufReader::new(&channel).read_line(&mut line)?;
        match serde_json::from_str(&line)? {
            Request::List => answer(&channel, &names(&self.descendants())),
            Request::Run { script, folder, env, umask } => {
                process::umask(Mode::from_raw_mode(umask as _));
                match spawn(&script, &folder, &env, output.context("no pipe")?) {
                    Ok(shell) => self.jobs.push(Job { shell, channel, code: None, kill_at: None }),
                    Err(error) => answer(&channel, &Err::<Exit, _>(explain(&error, &folder))),
                }
            }
        }
        Ok(())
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
                answer(&self.jobs.remove(index).channel, &Ok::<_, String>(Exit { code, left_running: names(&family) }));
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
fn spawn(script: &str, folder: &Path, env: &Env, output: OwnedFd) -> io::Result<Pid> {
    let shell = ["/bin/bash", "/usr/bin/bash"].into_iter().find(|shell| Path::new(shell).exists()).unwrap_or("/bin/sh");
    let mut command = Command::new(shell);
    command.args(["-c", "--", script]).current_dir(folder).env_clear().envs(env).process_group(0);
    let child = command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).spawn()?;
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

fn answer(mut channel: &UnixStream, answer: &impl Serialize) {
    // The daemon may have stopped listening.
    let _ = serde_json::to_string(answer).map(|line| channel.write_all(format!("{line}\n").as_bytes()));
}

/// Empty once the daemon has closed the socket.
fn receive_descriptors(control: &UnixStream) -> Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(control, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = ancillary.drain().next() else { return Ok(Vec::new()) };
    descriptors
        .map(|descriptor| Ok(rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map(|()| descriptor)?))
        .collect()
}
