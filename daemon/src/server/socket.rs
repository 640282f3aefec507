//! The listening socket, which admits only this user and comes back if something deletes it.

use std::{
    fs,
    os::{fd::OwnedFd, unix::net::UnixListener},
    time::Duration,
};

use agentd_protocol::paths::Paths;
use anyhow::{Context, Result};
use interprocess::local_socket::{
    GenericFilePath, ListenerOptions,
    tokio::{Listener, Stream, prelude::*},
};
use interprocess::os::unix::uds_local_socket;
use tokio::{io::AsyncReadExt, net::unix::pipe, time::sleep};

use super::instance::{self, Instance};
use crate::files;

/// Lets an `rm -r` finish before anything is put back, and a lack of descriptors pass.
const PAUSE: Duration = Duration::from_millis(200);

pub struct Socket {
    paths: Paths,
    listener: Listener,
    deletions: Deletions,
}

impl Socket {
    pub fn open(paths: &Paths, inherited: Option<UnixListener>) -> Result<Self> {
        let Some(inherited) = inherited else { return Self::bind(paths) };
        let listener = uds_local_socket::tokio::Listener::try_from(OwnedFd::from(inherited))?.into();
        Ok(Self { paths: paths.clone(), listener, deletions: Deletions::watch(paths) })
    }

    /// The caller holds the lock, so any socket that is there is stale.
    fn bind(paths: &Paths) -> Result<Self> {
        instance::make_private(&paths.socket_dir())?;
        files::if_present(fs::remove_file(paths.socket()))?;
        let deletions = Deletions::watch(paths);
        let listener = paths.with_socket_address(|address| {
            ListenerOptions::new().name(address.to_fs_name::<GenericFilePath>()?).reclaim_name(false).create_tokio()
        });
        let listener = listener.with_context(|| format!("cannot listen on {}", paths.socket().display()))?;
        Ok(Self { paths: paths.clone(), listener, deletions })
    }

    /// The next client, or `None` once the state folder is gone.
    pub async fn accept(&mut self, instance: &Instance) -> Option<Stream> {
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok(stream) if is_own_user(&stream) => return Some(stream),
                    Ok(_) => tracing::warn!("refused a connection from another user"),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(PAUSE).await;
                    }
                },
                () = self.deletions.next() => if !self.paths.socket().exists() || !instance.holds_lock() {
                    sleep(PAUSE).await;
                    let bound = instance.holds_lock().then(|| Self::bind(&self.paths))?;
                    *self = bound.inspect_err(|error| tracing::error!("{error:#}")).ok()?;
                },
            }
        }
    }
}

fn is_own_user(stream: &Stream) -> bool {
    stream.peer_creds().ok().and_then(|peer| peer.euid()) == Some(rustix::process::geteuid().as_raw())
}

/// Tells when something in the state folder or the socket's may have gone. Where the system cannot
/// say, that is every two seconds.
struct Deletions(Option<pipe::Receiver>);

impl Deletions {
    #[cfg(target_os = "linux")]
    fn watch(paths: &Paths) -> Self {
        use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
        let watch = || {
            let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            for folder in [&paths.state_dir, &paths.socket_dir()] {
                inotify::add_watch(
                    &events,
                    folder,
                    WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVE_SELF,
                )
                .ok()?;
            }
            // It reads like a pipe.
            pipe::Receiver::from_owned_fd_unchecked(events).ok()
        };
        Self(watch())
    }

    #[cfg(not(target_os = "linux"))]
    fn watch(_: &Paths) -> Self {
        Self(None)
    }

    async fn next(&mut self) {
        match &mut self.0 {
            Some(events) => drop(events.read(&mut [0; 4096]).await),
            None => sleep(Duration::from_secs(2)).await,
        }
    }
}
