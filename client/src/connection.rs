//! A connection to the daemon. It is blocking, since a runtime would take longer to start than most
//! commands take to run.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use agentd_protocol::{
    PROTOCOL_VERSION,
    method::{Env, Hello, Method},
    paths::Paths,
    rpc::{self, Message},
};
use anyhow::{Context, Result, bail};
use interprocess::local_socket::{GenericFilePath, Stream, prelude::*};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::Mode,
    io::retry_on_intr,
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{launch, terminal};

const BUFFER_BYTES: usize = 64 << 10;

/// The daemon has gone away. What it had acknowledged is safe.
#[derive(Debug, thiserror::Error)]
#[error("the connection to the daemon was lost; `agentctl daemon logs` may say why")]
pub struct Lost;

pub struct Connection {
    stream: BufReader<Stream>,
    last_id: u64,
    /// The last message, from which a result may borrow.
    line: Vec<u8>,
}

#[derive(Deserialize)]
struct Response<T> {
    result: Option<T>,
    error: Option<rpc::RpcError>,
}

impl Connection {
    /// Connects and shakes hands, after starting the daemon if none runs.
    pub fn open(paths: &Paths) -> Result<Self> {
        // A daemon that is stopping may take the connection with it.
        for _ in 0..5 {
            let Some(mut connection) = Self::open_if_running(paths)? else {
                launch::start_daemon(paths)?;
                continue;
            };
            match connection.call(&Hello { protocol: PROTOCOL_VERSION, interactive: terminal::has_person() }) {
                Ok(daemon) if daemon.outdated => terminal::note(
                    "agentd has been replaced on disk, and hands over once it is idle: `agentctl daemon restart` does it now",
                ),
                Ok(_) => {}
                Err(error) if error.is::<Lost>() => continue,
                Err(error) => return Err(error),
            }
            return Ok(connection);
        }
        bail!(Lost)
    }

    /// Connects without the handshake, which only the daemon's own status and stop can do without.
    pub fn open_if_running(paths: &Paths) -> Result<Option<Self>> {
        let stream =
            match paths.with_socket_address(|address| Stream::connect(address.to_fs_name::<GenericFilePath>()?)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    return Ok(None);
                }
                connected => connected.with_context(|| format!("cannot connect to {}", paths.socket().display()))?,
            };
        // Requests carry the environment and keys, so the check goes both ways.
        if stream.peer_creds()?.euid() != Some(rustix::process::geteuid().as_raw()) {
            bail!(
                "the daemon at {} belongs to another user: set AGENTD_HOME to a folder of your own",
                paths.socket().display()
            );
        }
        Ok(Some(Self { stream: BufReader::with_capacity(BUFFER_BYTES, stream), last_id: 0, line: Vec::new() }))
    }

    pub fn call<M: Method>(&mut self, request: &M) -> Result<M::Result> {
        self.call_as(request)
    }

    /// For a caller that wants only part of a large result, and borrows that.
    pub fn call_as<'a, T: Deserialize<'a>>(&'a mut self, request: &impl Method) -> Result<T> {
        self.send(request)?;
        match self.read()? {
            Response { error: Some(error), .. } => Err(error.into()),
            Response { result, .. } => result.context("the daemon's answer has no result"),
        }
    }

    /// The id of the request that was sent last.
    pub fn last_id(&self) -> Value {
        self.last_id.into()
    }

    /// Waits for the daemon or for input, and says whether it was the input that came.
    pub fn wait_beside(&self, input: BorrowedFd<'_>) -> io::Result<bool> {
        if !self.stream.buffer().is_empty() {
            return Ok(false);
        }
        Ok(!wait([self.as_fd(), input], None)?[0])
    }

    /// Whether `receive` has something to read.
    pub fn has_message(&self) -> bool {
        self.has_message_within(Duration::ZERO)
    }

    pub fn has_message_within(&self, patience: Duration) -> bool {
        !self.stream.buffer().is_empty() || wait([self.as_fd()], Some(patience)).map_or(true, |ready| ready[0])
    }

    pub fn send<M: Method>(&mut self, request: &M) -> Result<()> {
        self.last_id += 1;
        let line = rpc::call(Some(&Value::from(self.last_id)), M::NAME, request)?;
        if line.len() > agentd_protocol::MAX_MESSAGE_BYTES {
            bail!(rpc::RpcError::invalid(
                "the request is larger than 64 MiB: put the input in a file, and name that in the prompt"
            ));
        }
        Ok(self.stream.get_mut().write_all(&line).map_err(|_| Lost)?)
    }

    pub fn receive(&mut self) -> Result<Message> {
        self.read()
    }

    fn read<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        self.line.clear();
        self.line.shrink_to(BUFFER_BYTES);
        self.stream.read_until(b'\n', &mut self.line).map_err(|_: io::Error| Lost)?;
        if !self.line.ends_with(b"\n") {
            bail!(Lost);
        }
        // Checking all of it at once is faster than checking each string.
        serde_json::from_str(str::from_utf8(&self.line)?).context("the daemon's message is malformed")
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let Stream::UdSocket(socket) = self.stream.get_ref();
        socket.as_fd()
    }
}

/// Waits until any of the sources can be read, and says which.
pub fn wait<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    patience: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut sources: Vec<_> =
        sources.into_iter().map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
    let patience = patience.and_then(|patience| patience.try_into().ok());
    retry_on_intr(|| poll(&mut sources, patience.as_ref()))?;
    Ok(sources.iter().map(|source| !source.revents().is_empty()).collect())
}

/// Makes one request that is safe to repeat, and repeats it if the daemon restarts meanwhile.
pub fn query<M: Method>(paths: &Paths, request: &M) -> Result<M::Result> {
    match Connection::open(paths)?.call(request) {
        Err(error) if error.is::<Lost>() => Connection::open(paths)?.call(request),
        answer => answer,
    }
}

pub fn result_of<M: Method>(response: Message) -> Result<M::Result> {
    match (response.result, response.error) {
        (_, Some(error)) => Err(error.into()),
        (result, None) => serde_json::from_str(result.as_deref().map_or("null", RawValue::get))
            .context("the daemon's answer is malformed"),
    }
}

pub fn params(message: &Message) -> &str {
    message.params.as_deref().map_or("{}", RawValue::get)
}

/// This process's variables, for the daemon to choose from.
pub fn environment() -> Env {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

/// This process's, for the files that the daemon makes on its behalf.
pub fn umask() -> u32 {
    // It can be read only by setting it.
    let mask = rustix::process::umask(Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.bits() as _
}
