//! Starting and stopping a container, and asking its init for things.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpListener, UnixStream, unix::pipe},
    process::{Child, Command},
    time::timeout,
};

use super::{
    Policy, Process, environment, init,
    mounts::{Mounts, Prepared},
    network::Network,
    wire::{self, Edit, Edited, Glance, Request},
};
use crate::{approval::Approvals, files, tables};

/// The client's `PATH` is never searched: a command may have written to a folder on it.
const BUBBLEWRAP_FOLDERS: [&str; 4] = ["/usr/bin", "/usr/local/bin", "/bin", "/run/current-system/sw/bin"];

pub(super) const START_TIMEOUT: Duration = Duration::from_secs(20);
/// Files are named near the start of a message. The rest is pasted text.
const MAX_GLANCED_CHARS: usize = 2000;

const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// Cleared once a container has started only without overlays: bubblewrap before 0.11 has none.
static HAS_OVERLAYS: AtomicBool = AtomicBool::new(true);

pub struct Container {
    child: Child,
    control: UnixStream,
    workspace: Option<PathBuf>,
    /// An unconfined container has neither.
    mounts: Option<(Mounts, Prepared)>,
    pub network: Option<Network>,
}

impl Container {
    /// Without `approvals`, a sandboxed container has no network at all.
    pub async fn start(policy: &Policy, approvals: Option<&Arc<Approvals>>) -> Result<Self> {
        policy.folders.create().context("cannot create the conversation's folders")?;
        let mounts = policy.mounts().await?;
        let may_overlay = HAS_OVERLAYS.load(Ordering::Relaxed) && mounts.as_ref().is_some_and(Mounts::has_overlays);
        let mut container = match Self::launch(policy, mounts.clone(), may_overlay).await {
            Err(_) if may_overlay => {
                Self::launch(policy, mounts, false).await.inspect(|_| HAS_OVERLAYS.store(false, Ordering::Relaxed))?
            }
            launched => launched?,
        };
        if let Some(approvals) = approvals.filter(|_| container.mounts.is_some()) {
            container.network = Some(Network::new(container.listen(0).await?, policy, approvals.clone())?);
        }
        Ok(container)
    }

    async fn launch(policy: &Policy, mounts: Option<Mounts>, may_overlay: bool) -> Result<Self> {
        // The init is run through the open file on its stdout, which still works once an upgrade
        // has replaced the program on disk.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let (mut command, mounts) = match mounts {
            Some(mounts) => {
                let mut command = Command::new(find_bubblewrap(policy)?);
                let folders = policy.folders.clone();
                let prepare = move || mounts.prepare(&folders, may_overlay).map(|prepared| (mounts, prepared));
                let (mounts, prepared) =
                    tokio::task::spawn_blocking(prepare).await?.context("cannot prepare the sandbox's folders")?;
                command.args(["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--as-pid-1"]);
                command.args(&prepared.arguments).arg("/proc/self/fd/1");
                // Out of reach of a Ctrl-C meant for a daemon in the foreground.
                command.process_group(0);
                (command, Some((mounts, prepared)))
            }
            None => {
                link_helper(policy).context("cannot prepare the conversation's folders")?;
                (Command::new(&program), None)
            }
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
        Ok(Self { child, control, workspace: policy.workspace.clone(), mounts, network: None })
    }

    /// Whether a container started now would see the same files.
    pub async fn suits(&self, policy: &Policy) -> bool {
        let mounts = self.mounts.as_ref().map(|(mounts, _)| mounts);
        self.workspace == policy.workspace && policy.mounts().await.is_ok_and(|wanted| wanted.as_ref() == mounts)
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Opens the ports of the host's loopback that are allowed by now, and returns those that it could not.
    pub async fn bridge_ports(&mut self) -> Vec<u16> {
        let mut failed = Vec::new();
        for port in self.network.iter().flat_map(Network::unbridged).collect::<Vec<_>>() {
            match (self.listen(port).await, &mut self.network) {
                (Ok(listener), Some(network)) => network.bridge(port, listener),
                _ => failed.push(port),
            }
        }
        failed
    }

    /// Sets aside the files by which a command with git writes could run code on the host, and names them.
    pub fn guard_repository(&self) -> Vec<PathBuf> {
        self.mounts.as_ref().map(|(mounts, _)| mounts.guard.enforce()).unwrap_or_default()
    }

    /// Without `has_input`, the command reads from `/dev/null`.
    pub async fn spawn(&self, policy: &Policy, script: &str, has_input: bool) -> Result<Process> {
        let (output, their_output) = io::pipe()?;
        let (their_input, input) = has_input.then(io::pipe).transpose()?.unzip();
        let request = Request::Run {
            script: script.to_owned(),
            folder: policy.working_folder(),
            env: environment::for_commands(policy, self.network.as_ref().map(|network| network.proxy_port)),
            umask: policy.umask,
            limits: policy.limits,
        };
        let channel =
            self.send(&request, [their_output.into()].into_iter().chain(their_input.map(Into::into)).collect()).await?;
        let input = input.map(|input| pipe::Sender::from_owned_fd(input.into())).transpose()?;
        Ok(Process::new(channel, pipe::Receiver::from_owned_fd(output.into())?, input))
    }

    pub async fn edit(&self, policy: &Policy, edits: Vec<Edit>) -> Result<Vec<Edited>> {
        self.ask(&Request::Edit { edits, folder: policy.working_folder(), umask: policy.umask }).await
    }

    /// What a small model is told of the working folder, before it reads `message`.
    pub async fn glance(&self, policy: &Policy, message: &str) -> Result<Glance> {
        let message = crate::text::head(message, MAX_GLANCED_CHARS).to_owned();
        let hidden = super::Hidden::new(&policy.paths).paths().cloned().collect();
        self.ask(&Request::Glance { folder: policy.working_folder(), message, hidden }).await
    }

    /// The names of the processes that commands have left running.
    pub async fn processes(&self) -> Vec<String> {
        timeout(STOP_TIMEOUT, self.ask(&Request::List)).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Ends the container and every process in it.
    pub async fn stop(self) {
        let Self { mut child, control, network, mounts, .. } = self;
        drop(control);
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
        mounts.inspect(|(mounts, _)| drop(mounts.guard.enforce()));
        if let Some(network) = network {
            network.close().await;
        }
    }

    async fn listen(&self, port: u16) -> Result<TcpListener> {
        let channel = self.send(&Request::Listen { port }, Vec::new()).await?;
        let socket = channel.async_io(Interest::READABLE, || wire::receive_descriptors(&channel)).await?.pop();
        let listener = std::net::TcpListener::from(socket.context("cannot listen in the container")?);
        listener.set_nonblocking(true)?;
        Ok(TcpListener::from_std(listener)?)
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut answer = Vec::new();
        self.send(request, Vec::new()).await?.read_to_end(&mut answer).await?;
        serde_json::from_slice::<Result<T, String>>(&answer)
            .context("the container stopped")?
            .map_err(|problem| anyhow!(problem))
    }

    async fn send(&self, request: &Request, pipes: Vec<OwnedFd>) -> Result<UnixStream> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let descriptors: Vec<_> = [theirs.as_fd()].into_iter().chain(pipes.iter().map(AsFd::as_fd)).collect();
        wire::send_descriptors(&self.control, &descriptors).context("the container stopped")?;
        drop((theirs, pipes));
        ours.set_nonblocking(true)?;
        let mut channel = UnixStream::from_std(ours)?;
        channel
            .write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())
            .await
            .context("the container stopped")?;
        Ok(channel)
    }
}

fn link_helper(policy: &Policy) -> io::Result<()> {
    let link = policy.helper_folder().join(tables::PROGRAM);
    fs::create_dir_all(policy.helper_folder())?;
    files::if_present(fs::remove_file(&link))?;
    super::helper().map_or(Ok(()), |program| std::os::unix::fs::symlink(program, link))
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
