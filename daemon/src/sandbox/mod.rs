//! The container in which commands run: bubblewrap around a small init of our own.
//!
//! The init is this same program. The daemon hands it a pipe and a socket for each command, so
//! output needs no relay, and a closed socket ends whatever depends on it.

mod environment;
mod folders;
mod hidden;
pub mod init;
mod mounts;
mod processes;

use std::{
    fs::File,
    future::Future,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    pin::pin,
    process::Stdio,
    time::Duration,
};

use agentd_protocol::{entry::SandboxMode, method::Env, paths::Paths};
use anyhow::{Context, Result, anyhow, bail};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixStream, unix::pipe},
    process::{Child, Command},
    time::{sleep, timeout},
};

pub use self::{environment::allowed_variables, folders::Folders, hidden::Hidden, init::Exit};
use self::{init::Request, mounts::Mounts};

/// The client's `PATH` is never searched: a command may have written to a folder on it.
const BUBBLEWRAP_FOLDERS: [&str; 4] = ["/usr/bin", "/usr/local/bin", "/bin", "/run/current-system/sw/bin"];

const START_TIMEOUT: Duration = Duration::from_secs(20);
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// What a turn's commands may see and do.
#[derive(Clone)]
pub struct Policy {
    pub mode: SandboxMode,
    pub workspace: Option<PathBuf>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// The client's variables that commands get.
    pub env: Env,
    pub umask: u32,
    pub bubblewrap: Option<PathBuf>,
    pub folders: Folders,
    pub paths: Paths,
}

pub struct Container {
    child: Child,
    control: UnixStream,
    /// An unconfined container has none.
    mounts: Option<Mounts>,
    workspace: Option<PathBuf>,
}

impl Policy {
    /// Where commands find the conversation's data folder.
    pub fn data_folder(&self) -> PathBuf {
        let usual = Path::new("/mnt/data");
        let mut shared = self.workspace.iter().chain(&self.read).chain(&self.write);
        match self.mode {
            SandboxMode::Off => self.folders.data.clone(),
            _ if shared.any(|path| usual.starts_with(path)) => "/tmp/agentd-data".into(),
            _ => usual.into(),
        }
    }

    pub fn working_folder(&self) -> PathBuf {
        self.workspace.clone().unwrap_or_else(|| self.data_folder())
    }

    /// The user's home folder by its real path. In the sandbox, a private one stands there.
    fn home(&self) -> PathBuf {
        let home = self.paths.user_home.as_ref().and_then(|home| home.canonicalize().ok());
        home.filter(|home| home.parent().is_some()).unwrap_or_else(|| "/home/agentd".into())
    }

    async fn mounts(&self) -> Result<Option<Mounts>> {
        let policy = self.clone();
        let plan = move || (policy.mode != SandboxMode::Off).then(|| Mounts::plan(&policy)).transpose();
        tokio::task::spawn_blocking(plan).await?
    }
}

/// Runs a command in a real sandbox, with no workspace, to see whether one can start here.
pub async fn trial(paths: &Paths, bubblewrap: Option<PathBuf>) -> Result<()> {
    let policy = Policy {
        mode: SandboxMode::Workspace,
        workspace: None,
        read: Vec::new(),
        write: Vec::new(),
        env: allowed_variables(&Env::new()),
        umask: 0o077,
        bubblewrap,
        folders: Folders::new(paths, &format!("trial-{}", fastrand::u64(..)), true),
        paths: paths.clone(),
    };
    let run = async {
        let container = Container::start(&policy).await?;
        let exit = container.run(&policy, "true", |_| {}, sleep(START_TIMEOUT)).await;
        container.stop().await;
        anyhow::ensure!(exit?.code == 0, "the sandbox starts, but no command runs in it");
        Ok(())
    };
    let result = run.await;
    policy.folders.remove()?;
    result
}

impl Container {
    pub async fn start(policy: &Policy) -> Result<Self> {
        policy.folders.create().context("cannot create the conversation's folders")?;
        let mounts = policy.mounts().await?;
        // The init is run through the open file on its stdout, which still works once an upgrade
        // has replaced the program on disk.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = match &mounts {
            Some(mounts) => {
                mounts.clear_the_way()?;
                let mut command = Command::new(find_bubblewrap(policy)?);
                command.args(["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--as-pid-1"]);
                command.args(mounts.arguments()).arg("/proc/self/fd/1");
                // Out of reach of a Ctrl-C meant for a daemon in the foreground.
                command.process_group(0);
                command
            }
            None => Command::new(&program),
        };
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        command.arg(init::SUBCOMMAND).env_clear().current_dir("/");
        command.stdin(OwnedFd::from(theirs)).stdout(File::open(program)?).stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .map_err(|error| refusal(&format!("cannot run {:?}: {error}", command.as_std().get_program())))?;
        drop(command);

        ours.set_nonblocking(true)?;
        let mut control = UnixStream::from_std(ours)?;
        if !matches!(timeout(START_TIMEOUT, control.read_u8()).await, Ok(Ok(_))) {
            let _ = child.start_kill();
            let said = timeout(STOP_TIMEOUT, child.wait_with_output())
                .await
                .ok()
                .and_then(Result::ok)
                .map(|output| output.stderr);
            return Err(refusal(String::from_utf8_lossy(&said.unwrap_or_default()).trim()));
        }
        child.stderr = None;
        Ok(Self { child, control, mounts, workspace: policy.workspace.clone() })
    }

    /// Whether a container started now would see the same files.
    pub async fn suits(&self, policy: &Policy) -> bool {
        self.workspace == policy.workspace && policy.mounts().await.is_ok_and(|mounts| mounts == self.mounts)
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Runs a command until its shell exits. If `stop` resolves first, all its processes are ended.
    pub async fn run(
        &self,
        policy: &Policy,
        script: &str,
        mut on_output: impl FnMut(&[u8]),
        stop: impl Future,
    ) -> Result<Exit> {
        let (reader, writer) = io::pipe()?;
        let mut output = pipe::Receiver::from_owned_fd(reader.into())?;
        let request = Request::Run {
            script: script.to_owned(),
            folder: policy.working_folder(),
            env: environment::for_commands(policy),
            umask: policy.umask,
        };
        let (answers, mut requests) = self.ask(&request, Some(writer.into())).await?.into_split();
        let mut answers = BufReader::new(answers).lines();
        let mut buffer = vec![0; 64 << 10];
        let (mut stop, mut stopping, mut output_open) = (pin!(stop), false, true);
        let answer = loop {
            tokio::select! {
                read = output.read(&mut buffer), if output_open => match read? {
                    0 => output_open = false,
                    count => on_output(&buffer[..count]),
                },
                _ = &mut stop, if !stopping => {
                    stopping = true;
                    let _ = requests.shutdown().await;
                }
                answer = answers.next_line() => break answer.ok().flatten().context("the container stopped")?,
            }
        };

        // Only what is in the pipe by now, since a process in the background may write for ever.
        let mut unread = rustix::io::ioctl_fionread(&output)? as usize;
        while unread > 0
            && let count @ 1.. = output.read(&mut buffer).await?
        {
            on_output(&buffer[..count]);
            unread = unread.saturating_sub(count);
        }
        let exit = serde_json::from_str::<Result<Exit, String>>(&answer)?.map_err(|problem| anyhow!(problem))?;
        if !exit.left_running.is_empty() {
            // A closed pipe would kill those processes. The pause keeps a chatty one cheap.
            tokio::spawn(async move {
                while let Ok(1..) = output.read(&mut buffer).await {
                    sleep(Duration::from_millis(10)).await;
                }
            });
        }
        Ok(exit)
    }

    /// The names of the processes that commands have left running.
    pub async fn processes(&self) -> Vec<String> {
        let list = async {
            let mut answer = Vec::new();
            self.ask(&Request::List, None).await?.read_to_end(&mut answer).await?;
            anyhow::Ok(serde_json::from_slice(&answer)?)
        };
        timeout(STOP_TIMEOUT, list).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Ends the container and every process in it.
    pub async fn stop(self) {
        let Self { mut child, control, .. } = self;
        drop(control);
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }

    /// Sends a request on a socket of its own, on which the answer comes too.
    async fn ask(&self, request: &Request, output: Option<OwnedFd>) -> Result<UnixStream> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let descriptors: Vec<BorrowedFd<'_>> =
            [Some(theirs.as_fd()), output.as_ref().map(AsFd::as_fd)].into_iter().flatten().collect();
        send_descriptors(&self.control, &descriptors).context("the container stopped")?;
        drop((theirs, output));
        ours.set_nonblocking(true)?;
        let mut channel = UnixStream::from_std(ours)?;
        channel
            .write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())
            .await
            .context("the container stopped")?;
        Ok(channel)
    }
}

fn send_descriptors(socket: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty())
}

fn find_bubblewrap(policy: &Policy) -> Result<PathBuf> {
    if !cfg!(target_os = "linux") {
        bail!("the sandbox needs Linux. To run commands unconfined, pass --sandbox off");
    }
    let installed =
        || BUBBLEWRAP_FOLDERS.iter().map(|folder| Path::new(folder).join("bwrap")).find(|path| path.exists());
    policy.bubblewrap.clone().or_else(installed).ok_or_else(|| refusal("bubblewrap is not installed"))
}

fn refusal(cause: &str) -> anyhow::Error {
    let is_about_namespaces =
        ["namespace", "uid map", "RTM_NEWADDR", "Operation not permitted"].iter().any(|sign| cause.contains(sign));
    let fix = if is_about_namespaces {
        "This system restricts user namespaces: allow them for bwrap (an AppArmor profile on Ubuntu, \
         --privileged in Docker)"
    } else {
        "Install the `bubblewrap` package, or name the program with `bubblewrap` under [sandbox]"
    };
    anyhow!(
        "the sandbox cannot start, so no command was run: {cause}. {fix}. To run commands unconfined, pass --sandbox off"
    )
}
