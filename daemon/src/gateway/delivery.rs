//! From the work on a reply to an HTTP response: one JSON body, or a stream of events.
//!
//! The work runs inside the response's body. So a client that reads slowly slows its own provider's
//! stream, and one that hangs up closes it.

use std::{convert::Infallible, mem, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::{sync::Notify, time::sleep};

use super::error::ApiError;

/// Clients give up on a silent connection, and a slow model or command may be silent for minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Ends with the whole reply.
pub type Work = BoxFuture<'static, Result<Value, ApiError>>;

pub struct Json(pub Value);

/// The events that have not been sent yet. For a caller that wants no stream, it drops them.
#[derive(Clone)]
pub struct Outbox(Option<Arc<Shared>>);

#[derive(Default)]
struct Shared {
    /// `None` until the stream has started.
    bytes: Mutex<Option<Vec<u8>>>,
    written: Notify,
}

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}

impl Outbox {
    pub fn new(is_streaming: bool) -> Self {
        Self(is_streaming.then(Arc::default))
    }

    pub fn is_streaming(&self) -> bool {
        self.0.is_some()
    }

    /// From then on a failure is an event rather than a status.
    pub fn has_started(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.bytes.lock().is_some())
    }

    /// It is named by its `type`, if it has one.
    pub fn send(&self, event: &Value) {
        self.send_as(event["type"].as_str().filter(|name| !name.contains(['\r', '\n'])), event);
    }

    /// For the events that are too many or too large to build a `Value` of.
    pub fn send_as(&self, name: Option<&str>, event: &impl Serialize) {
        self.write(|bytes| {
            if let Some(name) = name {
                ["event: ", name, "\n"].iter().for_each(|piece| bytes.extend_from_slice(piece.as_bytes()));
            }
            bytes.extend_from_slice(b"data: ");
            let _ = serde_json::to_writer(&mut *bytes, event);
            bytes.extend_from_slice(b"\n\n");
        });
    }

    pub fn send_done(&self) {
        self.write(|bytes| bytes.extend_from_slice(b"data: [DONE]\n\n"));
    }

    /// The status waits for the first event, so that an early failure keeps its own.
    pub async fn deliver(self, work: Work) -> Result<Response, ApiError> {
        let Some(shared) = self.0.clone() else { return Ok(Json(work.await?).into_response()) };
        let mut work = Some(work);
        if let Some(Err(error)) = self.advance(&shared, &mut work).await
            && !self.has_started()
        {
            return Err(error);
        }
        let chunks = stream::unfold((self, shared, work), |(outbox, shared, mut work)| async move {
            loop {
                let bytes = shared.bytes.lock().as_mut().map(mem::take).unwrap_or_default();
                if !bytes.is_empty() {
                    return Some((Bytes::from(bytes), (outbox, shared, work)));
                }
                work.as_ref()?;
                outbox.advance(&shared, &mut work).await;
            }
        });
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response())
    }

    /// Works until there is something to send. Work that has ended is taken, and its result returned.
    async fn advance(&self, shared: &Shared, work: &mut Option<Work>) -> Option<Result<Value, ApiError>> {
        tokio::select! {
            biased;
            result = work.as_mut()? => {
                *work = None;
                return Some(result);
            }
            () = shared.written.notified() => {}
            () = sleep(KEEP_ALIVE) => self.write(|bytes| bytes.extend_from_slice(b": working\n\n")),
        }
        None
    }

    fn write(&self, write: impl FnOnce(&mut Vec<u8>)) {
        if let Some(shared) = &self.0 {
            write(shared.bytes.lock().get_or_insert_default());
            shared.written.notify_one();
        }
    }
}
