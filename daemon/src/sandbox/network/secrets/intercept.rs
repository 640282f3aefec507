//! The daemon as the server of a secret's host, and as that host's client.

use std::{collections::HashMap, convert::Infallible, io::Write, mem, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Method, Request, Response, StatusCode,
    body::{Body, Frame, Incoming},
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};

use super::{
    authority,
    substitute::{Injector, Scrubber},
};
use crate::{
    config::sandbox::Target,
    http,
    sandbox::{network::Gate, own_roots},
};

const TLS_HANDSHAKE: u8 = 0x16;

/// Of a compressed reply at a time, since it may grow a thousandfold.
const COMPRESSED_BYTES: usize = 4 << 10;

/// They concern one connection.
const HOP_HEADERS: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The host is the one that was checked, and a reply in ranges could carry a value past the scrubber in pieces.
const DROPPED_FROM_REQUESTS: &[&str] = &["host", "expect", "range", "if-range"];

type Reply = Response<UnsyncBoxBody<Bytes, anyhow::Error>>;

/// By origin and checked addresses, so that a turn's commands share connections and load the roots once.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<(String, Vec<SocketAddr>), Client>>);

struct Link {
    gate: Arc<Gate>,
    target: Target,
    addresses: Vec<SocketAddr>,
    uses_tls: bool,
}

enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
}

impl Clients {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// Serves a connection to a target that has been admitted, with or without TLS as the command chooses.
pub async fn serve(
    client: impl AsyncRead + AsyncWrite + Unpin + Send,
    target: Target,
    addresses: Vec<SocketAddr>,
    gate: Arc<Gate>,
) {
    let mut client = BufReader::new(client);
    let uses_tls = client.fill_buf().await.is_ok_and(|start| start.first() == Some(&TLS_HANDSHAKE));
    let link = Arc::new(Link { gate, target, addresses, uses_tls });
    if !uses_tls {
        return link.serve(client).await;
    }
    match authority::acceptor(&link.target.host) {
        // A command that does not trust us says so itself.
        Ok(acceptor) => {
            if let Ok(client) = acceptor.accept(client).await {
                link.serve(client).await;
            }
        }
        Err(error) => tracing::warn!("cannot make a certificate for {}: {error:#}", link.target),
    }
}

impl Link {
    async fn serve(self: Arc<Self>, client: impl AsyncRead + AsyncWrite + Unpin + Send) {
        let answer = |request| {
            let link = self.clone();
            async move { Ok::<_, Infallible>(link.forward(request).await.unwrap_or_else(|error| refusal(&error))) }
        };
        // The command may hang up at any time.
        let _ = http1::Builder::new().half_close(true).serve_connection(TokioIo::new(client), service_fn(answer)).await;
    }

    async fn forward(&self, request: Request<Incoming>) -> Result<Reply> {
        let secrets = self.gate.secrets_for(&self.target);
        ensure!(!secrets.is_empty(), "the turn that had the secret for {} has ended", self.target);
        let (head, body) = request.into_parts();
        let url = self.url(&head)?;

        let mut injector = Injector::new(&secrets);
        let mut headers = without(head.headers, [HOP_HEADERS, DROPPED_FROM_REQUESTS].concat());
        for value in headers.values_mut() {
            if let Some(filled) = str::from_utf8(value.as_bytes()).ok().and_then(|text| injector.inject(text)) {
                ensure!(self.uses_tls || http::is_loopback(&url), "a secret is sent only over https://");
                *value = HeaderValue::try_from(filled)?;
                value.set_sensitive(true);
            }
        }
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));

        let mut request = self.client(&url)?.request(head.method.clone(), url).headers(headers);
        if !body.is_end_stream() {
            request = request.body(reqwest::Body::wrap(body));
        }
        let reply = request.send().await.map_err(|error| {
            let cause = http::root_cause(&error);
            let advice =
                if cause.contains("certificate") { "; for a private CA, the user sets SSL_CERT_FILE" } else { "" };
            anyhow!("cannot reach {}: {cause}{advice}", self.target)
        })?;
        scrub(reply, injector.into_scrubber()?, &head.method)
    }

    /// On the target, whatever the request names. Only its spelling is taken from the request.
    fn url(&self, head: &hyper::http::request::Parts) -> Result<Url> {
        let scheme = if self.uses_tls { "https" } else { "http" };
        let path = head.uri.path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
        let at = |host: &str| {
            let url = Url::parse(&format!("{scheme}://{host}{}", path?)).ok()?;
            (Target::of(&url).as_ref() == Some(&self.target)).then_some(url)
        };
        let named = head.headers.get(header::HOST).and_then(|host| at(host.to_str().ok()?));
        named.or_else(|| at(&self.target.to_string())).context("the request names no path")
    }

    fn client(&self, url: &Url) -> Result<Client> {
        let key = (url.origin().ascii_serialization(), self.addresses.clone());
        if let Some(client) = self.gate.clients.0.lock().get(&key) {
            return Ok(client.clone());
        }
        let policy = self.gate.policy.lock().clone();
        let builder = policy.upstream.client(url, own_roots(&policy.env))?;
        let client = builder.resolve_to_addrs(url.host_str().unwrap_or_default(), &self.addresses).build()?;
        self.gate.clients.0.lock().insert(key, client.clone());
        Ok(client)
    }
}

fn scrub(reply: reqwest::Response, scrubber: Scrubber, method: &Method) -> Result<Reply> {
    let has_body = method != Method::HEAD && ![204, 304].contains(&reply.status().as_u16());
    let decoder = if has_body { Decoder::of(reply.headers())? } else { None };
    let stale: &[_] = if has_body { &["content-length", "content-encoding"] } else { &[] };
    let mut headers = without(reply.headers().clone(), [HOP_HEADERS, stale].concat());
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&scrubber.whole(value.as_bytes()))?;
    }
    let status = reply.status();
    let mut reply = Response::new(StreamBody::new(body(reply, decoder, scrubber).map_ok(Frame::data)).boxed_unsync());
    (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
    Ok(reply)
}

fn body(reply: reqwest::Response, decoder: Option<Decoder>, scrubber: Scrubber) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(Some((reply, decoder, scrubber, Bytes::new())), |state| async {
        let Some((mut reply, mut decoder, mut scrubber, mut unread)) = state else { return Ok(None) };
        if unread.is_empty() {
            let Some(chunk) = reply.chunk().await? else {
                let rest = decoder.map(Decoder::finish).transpose()?.unwrap_or_default();
                return Ok(Some(([scrubber.push(&rest), scrubber.finish()].concat().into(), None)));
            };
            unread = chunk;
        }
        let piece = match &mut decoder {
            Some(decoder) => decoder.push(&unread.split_to(unread.len().min(COMPRESSED_BYTES)))?.into(),
            None => mem::take(&mut unread),
        };
        Ok(Some((scrubber.push(&piece).into(), Some((reply, decoder, scrubber, unread)))))
    })
}

impl Decoder {
    /// Some servers compress although they are asked not to.
    fn of(headers: &HeaderMap) -> Result<Option<Self>> {
        let lists = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].map(|name| headers.get_all(name));
        let lists: Vec<_> = lists.iter().flatten().map(|list| list.to_str()).collect::<Result<_, _>>()?;
        let lists = lists.join(",").to_lowercase();
        let codings = lists.split(',').map(str::trim).filter(|name| !["", "identity", "chunked"].contains(name));
        match codings.collect::<Vec<_>>()[..] {
            [] => Ok(None),
            ["gzip" | "x-gzip"] => Ok(Some(Self::Gzip(MultiGzDecoder::new(Vec::new())))),
            ["deflate"] => Ok(Some(Self::Deflate(ZlibDecoder::new(Vec::new())))),
            _ => bail!("the reply is withheld: its compression is neither gzip nor deflate, so it may hide a secret"),
        }
    }

    fn push(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let decoder: &mut dyn Write = match self {
            Self::Gzip(decoder) => decoder,
            Self::Deflate(decoder) => decoder,
        };
        decoder.write_all(bytes)?;
        decoder.flush()?;
        Ok(mem::take(match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Deflate(decoder) => decoder.get_mut(),
        }))
    }

    fn finish(self) -> std::io::Result<Vec<u8>> {
        match self {
            Self::Gzip(decoder) => decoder.finish(),
            Self::Deflate(decoder) => decoder.finish(),
        }
    }
}

fn without(mut headers: HeaderMap, names: Vec<&str>) -> HeaderMap {
    names.into_iter().for_each(|name| drop(headers.remove(name)));
    headers
}

fn refusal(error: &anyhow::Error) -> Reply {
    let text = Full::from(format!("agentd: {error:#}\n"));
    let mut reply = Response::new(text.map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = StatusCode::BAD_GATEWAY;
    reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    reply
}
