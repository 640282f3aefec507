//! Being the one daemon of a state folder, whoever started it and however.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::Write,
    net::TcpListener,
    os::fd::{AsRawFd, RawFd},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use agentd_protocol::paths::Paths;
use anyhow::{Context, Result, bail};
use rustix::{
    fs::Mode,
    process::{self, Resource, Rlimit},
};

/// Longer than a daemon takes to stop.
const LOCK_WAIT: Duration = Duration::from_secs(45);

/// A turn or a stream takes at least two, and the usual limit is 1024.
const OPEN_FILES: u64 = 16_384;

#[derive(Clone, Copy, PartialEq)]
pub enum Launch {
    Foreground,
    /// By a client, which reads stderr to its end: an error, or nothing once the socket is ready.
    Background,
    /// By systemd, whose socket takes connections whether or not a daemon runs.
    Activated,
}

/// The listeners that systemd hands over, in the order of the socket unit.
pub struct Inherited {
    pub socket: Option<UnixListener>,
    pub gateway: Option<TcpListener>,
}

pub struct Instance {
    launch: Launch,
    lock: File,
    lock_path: PathBuf,
    /// Present unless the last daemon ended its turns on purpose. Deleting a file works on a full disk.
    resume_marker: PathBuf,
}

impl Inherited {
    /// Closes every other descriptor, so it has to be the first thing that the process does.
    pub fn take() -> Result<Self> {
        let mut passed = listenfd::ListenFd::from_env();
        let (socket, gateway) = (passed.take_unix_listener(0)?, passed.take_tcp_listener(1)?);
        close_files_but([socket.as_ref().map(AsRawFd::as_raw_fd), gateway.as_ref().map(AsRawFd::as_raw_fd)]);
        Ok(Self { socket, gateway })
    }
}

impl Instance {
    /// Takes the lock. A background launch gets `None` where another daemon answers already.
    pub fn claim(paths: &Paths, launch: Launch) -> Result<Option<Self>> {
        let Rlimit { current, maximum } = process::getrlimit(Resource::Nofile);
        let current = current.map(|now| now.max(maximum.map_or(OPEN_FILES, |most| most.min(OPEN_FILES))));
        let _ = process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
        process::umask(Mode::from_raw_mode(0o077));
        if launch == Launch::Background {
            // Fails only for the leader of a group, which a client's child is not.
            let _ = process::setsid();
        }
        // The config folder has to exist for the sandbox to cover it.
        fs::create_dir_all(&paths.config_dir)
            .with_context(|| format!("cannot create {}", paths.config_dir.display()))?;
        make_private(&paths.state_dir)?;

        let lock_path = paths.lock_file();
        let opened = File::options().write(true).create(true).truncate(false).open(&lock_path);
        let mut lock = opened.with_context(|| format!("cannot open {}", lock_path.display()))?;
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let deadline = Instant::now() + LOCK_WAIT;
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => {
                    bail!("cannot lock {}: {error}. Set AGENTD_HOME to a folder on a local disk", lock_path.display())
                }
            }
            let holder = fs::read_to_string(&lock_path).unwrap_or_default();
            let (pid, holder_host) = holder.trim().split_once(' ').unwrap_or(("unknown", &host));
            let answers = || paths.with_socket_address(|address| UnixStream::connect(address)).is_ok();
            match launch {
                Launch::Background if answers() => return Ok(None),
                Launch::Foreground if answers() => bail!("agentd is running already, with pid {pid}"),
                _ => {}
            }
            // A daemon that has just taken the lock may not have written its name yet.
            let has_waited = deadline - Instant::now() < LOCK_WAIT - Duration::from_secs(1);
            if holder_host != host && has_waited {
                bail!(
                    "{} is in use by agentd on the host {holder_host}: give each host its own AGENTD_HOME",
                    paths.state_dir.display()
                );
            }
            if Instant::now() > deadline {
                bail!("agentd with pid {pid} holds {} and does not answer: end that process", lock_path.display());
            }
            thread::sleep(Duration::from_millis(10));
        }
        let holder = format!("{} {host}\n", std::process::id());
        let written = lock.write_all(holder.as_bytes()).and_then(|()| lock.set_len(holder.len() as u64));
        written.with_context(|| format!("cannot write {}", lock_path.display()))?;
        Ok(Some(Self { launch, lock, lock_path, resume_marker: paths.state_dir.join("resume") }))
    }

    /// False once the state folder has been deleted or replaced.
    pub fn holds_lock(&self) -> bool {
        matches!((self.lock.metadata(), self.lock_path.metadata()), (Ok(held), Ok(named)) if held.ino() == named.ino())
    }

    /// Lets the next daemon go on with the turns that this one leaves. Returns whether the last one did.
    pub fn allow_resuming(&self) -> Result<bool> {
        let was_allowed = self.resume_marker.exists();
        File::create(&self.resume_marker).with_context(|| format!("cannot write {}", self.resume_marker.display()))?;
        Ok(was_allowed)
    }

    pub fn forbid_resuming(&self) {
        if self.holds_lock() {
            let _ = fs::remove_file(&self.resume_marker);
        }
    }

    pub fn announce_ready(&self) -> Result<()> {
        if self.launch == Launch::Background {
            rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
        }
        Ok(())
    }
}

pub fn make_private(folder: &Path) -> Result<()> {
    let metadata = fs::create_dir_all(folder)
        .and_then(|()| folder.metadata())
        .with_context(|| format!("cannot create {}", folder.display()))?;
    if metadata.uid() != process::geteuid().as_raw() {
        bail!(
            "{} belongs to another user (uid {}): change its owner, or set AGENTD_HOME",
            folder.display(),
            metadata.uid()
        );
    }
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o700))?)
}

/// A script's pipe or lock would otherwise stay open for the daemon's life, and reach its commands.
#[allow(unsafe_code)]
fn close_files_but(kept: [Option<RawFd>; 2]) {
    let names = fs::read_dir("/dev/fd").into_iter().flatten().flatten().map(|file| file.file_name());
    let descriptors: Vec<i32> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .filter(|descriptor| *descriptor > 2 && !kept.contains(&Some(*descriptor)))
        .collect();
    for descriptor in descriptors {
        // SAFETY: this runs first, on the only thread, so nothing in the process owns one of these.
        // The listing's own is closed already, and closing it again only fails.
        unsafe { libc::close(descriptor) };
    }
}
