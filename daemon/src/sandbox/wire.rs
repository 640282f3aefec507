//! What the daemon and a container's init say to each other.
//!
//! For each request the daemon passes a socket of its own, with any pipes. The request and its
//! answer, a `Result` with a message for the model, are a line of JSON each on that socket.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use agentd_protocol::method::Env;
use rustix::{
    io::FdFlags,
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Comes with a pipe for output, and may come with one for input. Answered with an [`Exit`].
    /// Closing the socket stops the command.
    Run { script: String, folder: PathBuf, env: Env, umask: u32, limits: Limits },
    /// Answered with an [`Edited`] for each file.
    Edit { edits: Vec<Edit>, folder: PathBuf, umask: u32 },
    /// Answered with a [`Glance`].
    Glance { folder: PathBuf, message: String, hidden: Vec<PathBuf> },
    /// Answered with the names of all processes.
    List,
    /// Answered with a socket that listens on the container's loopback, or with none.
    Listen { port: u16 },
}

/// For all of a container's processes together.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Limits {
    pub processes: Option<u32>,
    pub memory_mib: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    /// 128 plus its number, after a signal.
    pub code: i32,
    pub left_running: Vec<String>,
    /// Names the limit for which processes were killed since the last exit.
    pub limit: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Edit {
    pub path: PathBuf,
    /// Without it, the whole file is written.
    pub old: Option<String>,
    pub new: String,
    pub all: Option<bool>,
    /// It comes from a small model, so it is read for what it means.
    #[serde(default)]
    pub is_lean: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Glance {
    pub text: String,
    /// Whether the message names a file in the folder.
    pub has_named_file: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Edited {
    pub summary: String,
    pub diff: String,
}

pub fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty()).map(drop)?)
}

/// Empty once the other side has closed the socket.
pub fn receive_descriptors(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    // Where the flag exists, no program that another thread starts meanwhile can inherit them.
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)?;
    let Some(RecvAncillaryMessage::ScmRights(descriptors)) = ancillary.drain().next() else { return Ok(Vec::new()) };
    descriptors
        .map(|descriptor| Ok(rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map(|()| descriptor)?))
        .collect()
}
