//! The HTTP proxy: `CONNECT` for anything, and plain HTTP by absolute address.

use std::{io::Cursor, net::SocketAddr, sync::Arc};

use reqwest::Url;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Gate, Refusal, connect, relay, secrets};
use crate::config::sandbox::Target;

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 128;
const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

struct Request {
    target: Target,
    /// A plain HTTP request's method, address and headers. A tunnel has none.
    plain: Option<(String, Url, Vec<u8>)>,
}

pub async fn serve(mut client: TcpStream, gate: Arc<Gate>) {
    let Some((head, rest)) = read_head(&mut client).await else { return };
    let (status, reason) = match parse(&head) {
        None => ("400 Bad Request", "expected CONNECT HOST:PORT, or a request for an http:// address".to_owned()),
        Some(request) => match join(&mut client, &request, (head, rest), gate).await {
            Ok(()) => return,
            Err(Refusal::Denied(denial)) => ("403 Forbidden", denial.to_string()),
            Err(Refusal::Unreachable(problem)) => {
                ("502 Bad Gateway", format!("cannot reach {}: {problem}", request.target))
            }
        },
    };
    let body = format!("agentd: {reason}\n");
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    let _ = client.write_all(response.as_bytes()).await;
}

/// Serves the connection to its end. `read` is the request's head, and what came after it.
async fn join(
    client: &mut TcpStream,
    request: &Request,
    read: (Vec<u8>, Vec<u8>),
    gate: Arc<Gate>,
) -> Result<(), Refusal> {
    let (head, rest) = read;
    let addresses = gate.admit(&request.target).await?;
    if !gate.secrets_for(&request.target).is_empty() {
        let (unserved, greeting) =
            if request.plain.is_some() { ([head, rest].concat(), &[][..]) } else { (rest, ESTABLISHED) };
        let (reader, mut writer) = client.split();
        if writer.write_all(greeting).await.is_ok() {
            let client = tokio::io::join(Cursor::new(unserved).chain(reader), writer);
            Box::pin(secrets::serve(client, request.target.clone(), addresses, gate)).await;
        }
        return Ok(());
    }
    let (mut server, for_server, for_client) = open(request, &addresses, &gate).await?;
    if server.write_all(&[for_server, rest].concat()).await.is_ok() && client.write_all(&for_client).await.is_ok() {
        relay(client, server).await;
    }
    Ok(())
}

/// The connection, and what the server and the client are sent before they are joined.
async fn open(
    request: &Request,
    addresses: &[SocketAddr],
    gate: &Gate,
) -> Result<(TcpStream, Vec<u8>, Vec<u8>), Refusal> {
    let target = &request.target;
    let upstream = gate.policy.lock().upstream.route(target, request.plain.is_none());
    let Some(upstream) = upstream.transpose().map_err(Refusal::Unreachable)? else {
        let server = connect(addresses).await?;
        return Ok(match &request.plain {
            Some((method, url, headers)) => (server, plain_head(method, path_and_query(url), "", headers), Vec::new()),
            None => (server, Vec::new(), ESTABLISHED.to_vec()),
        });
    };

    let mut server = upstream.connect().await.map_err(Refusal::Unreachable)?;
    if let Some((method, url, headers)) = &request.plain {
        let address = format!("http://{target}{}", path_and_query(url));
        return Ok((server, plain_head(method, &address, &upstream.authorization, headers), Vec::new()));
    }
    let tunnel = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", upstream.authorization);
    let answer =
        async { read_head(server.write_all(tunnel.as_bytes()).await.ok().and(Some(&mut server))?).await }.await;
    match answer.filter(|(head, _)| head.get(9) == Some(&b'2')) {
        Some((_, early)) => Ok((server, Vec::new(), [ESTABLISHED, &early].concat())),
        None => Err(Refusal::Unreachable("your own proxy refused it".into())),
    }
}

fn plain_head(method: &str, address: &str, authorization: &str, headers: &[u8]) -> Vec<u8> {
    [format!("{method} {address} HTTP/1.1\r\n{authorization}").as_bytes(), headers, b"\r\n"].concat()
}

fn path_and_query(url: &Url) -> &str {
    let after_scheme = &url.as_str()["http://".len()..];
    &after_scheme[after_scheme.find('/').unwrap_or(after_scheme.len())..]
}

fn parse(head: &[u8]) -> Option<Request> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok()?;
    let (method, address) = (request.method?, request.path?);
    if method == "CONNECT" {
        return Some(Request { target: Target::parse(address)?, plain: None });
    }
    let url = Url::parse(address).ok().filter(|url| url.scheme() == "http")?;
    // The host that was checked is the one that is named, and the connection serves this request alone.
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let is_upgrade = request.headers.iter().any(|header| header.name.eq_ignore_ascii_case("upgrade"));
    let connection = if is_upgrade { "upgrade, close" } else { "close" };
    let mut lines = format!("Host: {}{port}\r\nConnection: {connection}\r\n", url.host_str()?).into_bytes();
    let is_ours = |name: &str| {
        ["host", "connection", "keep-alive", "proxy-connection", "proxy-authorization"]
            .iter()
            .any(|ours| name.eq_ignore_ascii_case(ours))
    };
    for header in request.headers.iter().filter(|header| !is_ours(header.name)) {
        lines.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
    }
    Some(Request { target: Target::of(&url)?, plain: Some((method.to_owned(), url, lines)) })
}

/// A message's head, and whatever came after it.
async fn read_head(stream: &mut TcpStream) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut head = Vec::with_capacity(4096);
    while head.len() < MAX_HEAD_BYTES {
        let searched = head.len().saturating_sub(3);
        stream.read_buf(&mut head).await.ok().filter(|count| *count > 0)?;
        if let Some(end) = head[searched..].windows(4).position(|window| window == b"\r\n\r\n") {
            let rest = head.split_off(searched + end + 4);
            return Some((head, rest));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_a_damaged_request_says_it_goes_on_with_one_host_and_that_is_the_checked_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let heads = [
            "CONNECT example.org:443 HTTP/1.1\r\nHost: example.org\r\n\r\n",
            "GET http://user@example.org:80/a?b#c HTTP/1.1\r\nHost: other.test\r\nUpgrade: x\r\nA: b\r\n\r\n",
        ];
        let scraps =
            ["\r\n", "\n", "\r", " ", ":", "@", "/", "\\", "[", "]", "%0a", "\0", "я", "Host: ", "other.test", ""];
        let mut forwarded = 0;
        for _ in 0..50_000 {
            let mut head = heads[random.usize(..2)].as_bytes().to_vec();
            for _ in 0..random.u8(1..4) {
                let start = random.usize(..head.len());
                head.splice(
                    start..(start + random.usize(..3)).min(head.len()),
                    scraps[random.usize(..scraps.len())].bytes(),
                );
            }
            let Some(Request { target, plain: Some((method, url, headers)) }) = parse(&head) else { continue };
            let sent = String::from_utf8_lossy(&plain_head(&method, path_and_query(&url), "", &headers)).to_lowercase();
            let hosts: Vec<_> = sent.split(['\r', '\n']).filter_map(|line| line.strip_prefix("host: ")).collect();
            assert!(hosts.len() == 1 && Target::parse(hosts[0]) == Some(target), "{sent:?}");
            forwarded += 1;
        }
        assert!(forwarded > 1000);
    }
}
