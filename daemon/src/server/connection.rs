//! One client's connection: lines in, responses and events out.

use std::{collections::HashSet, future::Future, sync::Arc};

use agentd_protocol::{
    MAX_MESSAGE_BYTES, PROTOCOL_VERSION,
    method::{DaemonStatus, Event, Hello, LoginAnswer, Method, Stop, notification},
    rpc::{self, Message, RpcError},
};
use anyhow::Result;
use futures_util::StreamExt;
use interprocess::local_socket::tokio::Stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    sync::{Semaphore, mpsc, watch},
};
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    sync::CancellationToken,
};

use super::dispatch::{self, Api, Call};
use crate::{
    conversation::{Follower, Update},
    dialog::Dialog,
};

/// A client that does not read is not read from either, once this many requests wait on it.
const MAX_REQUESTS: usize = 64;

/// Events are gathered into one write up to this size.
const WRITE_BYTES: usize = 64 << 10;

/// The client, as a request's handler sees it.
#[derive(Clone)]
pub struct Client {
    pub is_person: bool,
    pub hung_up: CancellationToken,
    /// Its latest answer to a login's question.
    pub login_answers: watch::Sender<Option<LoginAnswer>>,
    lines: mpsc::Sender<Vec<u8>>,
}

pub async fn serve(stream: Stream, api: Arc<Api>) {
    let (reader, mut writer) = (&stream, &stream);
    let (lines, mut outbox) = mpsc::channel::<Vec<u8>>(4);
    let client =
        Client { is_person: false, lines, hung_up: CancellationToken::new(), login_answers: watch::Sender::new(None) };
    let write = async move {
        while let Some(lines) = outbox.recv().await
            && writer.write_all(&lines).await.is_ok()
        {}
    };
    tokio::join!(write, api.closing.run_until_cancelled(read_requests(reader, client, &api)));
}

async fn read_requests(reader: impl AsyncRead + Unpin, mut client: Client, api: &Arc<Api>) {
    let mut lines = FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_MESSAGE_BYTES));
    let slots = Arc::new(Semaphore::new(MAX_REQUESTS));
    let followed = Arc::new(Mutex::new(HashSet::new()));
    let mut is_greeted = false;
    while let Some(line) = lines.next().await {
        let (id, method, params) = match parse(line) {
            Ok(Some(request)) => request,
            Ok(None) => continue,
            Err(error) => {
                client.respond::<()>(&Value::Null, &Err(error)).await;
                break;
            }
        };
        if method == Hello::NAME {
            let info = api.info();
            if api.hands_over(&info) {
                // The client is left waiting until the socket is gone, and then starts the next daemon.
                return api.closing.cancelled().await;
            }
            let hello = dispatch::parse_params(params.as_deref()).and_then(check_version);
            (is_greeted, client.is_person) = (hello.is_ok(), hello.as_ref().is_ok_and(|hello| hello.interactive));
            client.respond(&id, &hello.map(|_| info)).await;
        } else if is_greeted || [DaemonStatus::NAME, Stop::NAME].contains(&method.as_str()) {
            let Ok(slot) = slots.clone().acquire_owned().await else { break };
            let request = api.requests.token();
            let (api, client, followed) = (api.clone(), client.clone(), followed.clone());
            // A task of its own, so that a client that hangs up never leaves a request half done.
            tokio::spawn(async move {
                let following = api.handle(Call { client: &client, id: &id, method: Some(&method), params }).await;
                drop((slot, request));
                // A second follower on one connection would send each entry twice.
                if let Some((name, follower)) = following.filter(|(name, _)| followed.lock().insert(name.clone())) {
                    client.hung_up.run_until_cancelled(client.forward(&name, follower, &api)).await;
                    followed.lock().remove(&name);
                }
            });
        } else {
            let error = RpcError::new(
                RpcError::INVALID_REQUEST,
                format!("call `hello` first, with protocol {PROTOCOL_VERSION}"),
            );
            client.respond::<()>(&id, &Err(error)).await;
        }
    }
    client.hung_up.cancel();
}

type Request = (Value, String, Option<Box<serde_json::value::RawValue>>);

/// `None` for a blank line or a notification, of which the daemon takes none.
fn parse(line: Result<String, LinesCodecError>) -> Result<Option<Request>, RpcError> {
    let line = line.map_err(|error| match error {
        LinesCodecError::MaxLineLengthExceeded => RpcError::new(
            RpcError::INVALID_REQUEST,
            format!("a message may be {} MiB at most", MAX_MESSAGE_BYTES >> 20),
        ),
        LinesCodecError::Io(error) => RpcError::new(RpcError::PARSE, error.to_string()),
    })?;
    if line.trim().is_empty() {
        return Ok(None);
    }
    let message: Message = serde_json::from_str(&line)
        .map_err(|error| RpcError::new(RpcError::PARSE, format!("expected one JSON-RPC request a line: {error}")))?;
    let method =
        message.method.ok_or_else(|| RpcError::new(RpcError::INVALID_REQUEST, "the request has no `method`"))?;
    Ok(message.id.map(|id| (id, method, message.params)))
}

fn check_version(hello: Hello) -> Result<Hello, RpcError> {
    if hello.protocol == PROTOCOL_VERSION {
        return Ok(hello);
    }
    Err(RpcError::new(
        RpcError::VERSION_MISMATCH,
        format!(
            "the client speaks protocol {} and the running daemon protocol {PROTOCOL_VERSION}: after an upgrade, run `agentctl daemon restart`",
            hello.protocol
        ),
    ))
}

impl Client {
    pub fn dialog(&self) -> Dialog {
        Dialog { is_person: self.is_person, lines: self.lines.clone(), answers: self.login_answers.subscribe() }
    }

    pub fn respond<T: Serialize>(
        &self,
        id: &Value,
        result: &Result<T, RpcError>,
    ) -> impl Future<Output = ()> + use<'_, T> {
        let line = rpc::response(id, result)
            .or_else(|error| rpc::response::<()>(id, &Err(RpcError::new(RpcError::FAILED, error.to_string()))));
        async { drop(self.lines.send(line.unwrap_or_default()).await) }
    }

    /// Sends a conversation's events, and says why if they end before the daemon does.
    async fn forward(&self, name: &str, mut follower: Follower, api: &Api) {
        let forward = async {
            loop {
                let is_last_round = api.closing.is_cancelled();
                loop {
                    let lines = encode_ready(name, &mut follower)?;
                    let is_all = lines.len() < WRITE_BYTES;
                    if (!lines.is_empty() && self.lines.send(lines).await.is_err()) || is_all {
                        break;
                    }
                }
                if is_last_round {
                    return api.store.check();
                }
                api.closing.run_until_cancelled(follower.changed()).await.transpose()?;
            }
        };
        if let Err(error) = forward.await {
            let event = Event { conversation: name.to_owned(), inner: dispatch::to_rpc_error(&error) };
            let _ = self.lines.send(rpc::call(None, notification::CLOSED, &event).unwrap_or_default()).await;
        }
    }
}

fn encode_ready(name: &str, follower: &mut Follower) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    loop {
        let mut has_entry = false;
        let updates = match follower.ready() {
            // The entries before a damaged one go out first. It fails again next time.
            Err(_) if !lines.is_empty() => break,
            updates => updates?,
        };
        for update in updates {
            match update {
                Update::Delta(inner) => {
                    lines.extend(rpc::call(None, notification::DELTA, &Event { conversation: name.to_owned(), inner })?)
                }
                Update::Entry(json) => {
                    // The stored object goes out unparsed, with the name put in front.
                    let (method, name) = (notification::ENTRY, serde_json::to_string(name)?);
                    let start = format!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{{"conversation":{name},"#);
                    [start.as_bytes(), &json[1..], b"}\n"].iter().for_each(|piece| lines.extend_from_slice(piece));
                    has_entry = true;
                }
            }
        }
        if !has_entry || lines.len() >= WRITE_BYTES {
            break;
        }
    }
    Ok(lines)
}
