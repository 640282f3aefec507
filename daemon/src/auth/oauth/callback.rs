//! The loopback page on which a browser's sign-in ends.

use std::{future, time::Duration};

use agentd_protocol::rpc::RpcError;
use futures_util::{StreamExt, stream::FuturesUnordered};
use reqwest::Url;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::code::{Query, query_of};
use crate::http;

const MAX_REQUEST_BYTES: u64 = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Callback {
    pub uri: String,
    /// Or why there is none, in which case the user can still paste the address.
    pub listener: Result<TcpListener, String>,
}

impl Callback {
    /// An address without a port gets a free one.
    pub async fn bind(redirect_uri: &str) -> Result<Self, RpcError> {
        let uri = Url::parse(redirect_uri).ok().filter(|uri| uri.scheme() == "http" && http::is_loopback(uri));
        let mut uri = uri.ok_or_else(|| {
            RpcError::invalid("the loopback flow needs a redirect_uri such as http://127.0.0.1/callback")
        })?;
        let port = uri.port().unwrap_or(0);
        let host = uri.host_str().unwrap_or_default().replace("localhost", "127.0.0.1");
        let listener = TcpListener::bind(format!("{host}:{port}")).await;
        let uri = match listener.as_ref().map(TcpListener::local_addr) {
            Ok(Ok(address)) if port == 0 && uri.set_port(Some(address.port())).is_ok() => uri.into(),
            // As it was written: parsing adds a slash, and servers compare letter by letter.
            _ => redirect_uri.to_owned(),
        };
        Ok(Self { uri, listener: listener.map_err(|error| format!("Port {port} is taken ({})", error.kind())) })
    }

    /// Anything else that knocks is turned away, and holds up nothing: browsers open spare connections.
    pub async fn wait(&self, state: &str) -> Query {
        let Ok(listener) = &self.listener else { return future::pending().await };
        let mut visits = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => visits.extend(accepted.map(|(stream, _)| timeout(REQUEST_TIMEOUT, visit(stream, state)))),
                Some(visited) = visits.next() => if let Ok(Some(query)) = visited {
                    return query;
                },
            }
        }
    }
}

async fn visit(mut stream: TcpStream, state: &str) -> Option<Query> {
    let (mut head, mut reader) = (Vec::new(), (&mut stream).take(MAX_REQUEST_BYTES));
    let query = loop {
        reader.read_buf(&mut head).await.ok().filter(|count| *count > 0)?;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head).ok()?.is_complete() {
            break query_of(request.path?, state);
        }
    };
    let (status, page) = match &query {
        Some(query) if query.contains_key("code") => ("200 OK", "agentd has your answer. Go back to the terminal."),
        Some(_) => ("200 OK", "The sign-in was refused. The terminal says why."),
        None => ("400 Bad Request", "This is not the sign-in that agentd is waiting for."),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\ncontent-type: text/plain\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{page}",
        page.len()
    );
    let _ = stream.write_all(response.as_bytes()).await;
    query
}
