//! Just enough HTTP/1.1, written by hand so that a test controls every byte of a response.

use std::{
    collections::HashMap,
    io::{self, BufRead, Write},
    net::TcpStream,
    time::Instant,
};

pub struct Http {
    pub method: String,
    pub path: String,
    /// With lower-case names.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
    /// When its last byte came.
    pub at: Instant,
}

impl Http {
    /// The path alone, without a query or the host that a proxy is told.
    pub fn route(&self) -> &str {
        let path =
            self.path.strip_prefix("http://").map_or(self.path.as_str(), |rest| &rest[rest.find('/').unwrap()..]);
        path.split('?').next().unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn bearer(&self) -> &str {
        self.header("authorization").strip_prefix("Bearer ").unwrap_or_default()
    }

    pub fn form(&self) -> HashMap<String, String> {
        assert_eq!(self.header("content-type"), "application/x-www-form-urlencoded");
        form_urlencoded::parse(&self.body).into_owned().collect()
    }

    pub fn parsed(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn read_request(reader: &mut impl BufRead) -> Option<Http> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let start = lines.next()?;
    let headers: HashMap<_, _> = lines
        .filter_map(|line| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())))
        .collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    while headers.contains_key("transfer-encoding") {
        let length = usize::from_str_radix(&reader.lines().next()?.ok()?, 16).unwrap();
        let mut chunk = vec![0; length + 2];
        reader.read_exact(&mut chunk).ok()?;
        body.extend(&chunk[..length]);
        if length == 0 {
            break;
        }
    }
    let mut words = start.split(' ').map(String::from);
    Some(Http { method: words.next()?, path: words.next()?, headers, body, at: Instant::now() })
}

pub fn write_whole(stream: &mut impl Write, status: u16, headers: &[(String, String)], body: &[u8]) -> io::Result<()> {
    stream.write_all(&[head(status, headers, body.len()).as_bytes(), body].concat())
}

pub fn head(status: u16, headers: &[(String, String)], length: usize) -> String {
    let kind =
        if headers.iter().any(|(name, _)| name == "content-type") { "" } else { "content-type: application/json\r\n" };
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("HTTP/1.1 {status} X\r\n{kind}content-length: {length}\r\n{headers}\r\n")
}

/// The status of a GET to a server on loopback.
pub fn visit(url: &str, bearer: Option<&str>) -> u16 {
    let (host, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let authorization = bearer.map(|token| format!("authorization: Bearer {token}\r\n")).unwrap_or_default();
    let mut stream = TcpStream::connect(host).unwrap();
    stream.write_all(format!("GET /{path} HTTP/1.0\r\nhost: {host}\r\n{authorization}\r\n").as_bytes()).unwrap();
    io::read_to_string(stream).unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

pub fn query_of(url: &str) -> HashMap<String, String> {
    form_urlencoded::parse(url.split_once('?').map_or("", |(_, query)| query).as_bytes()).into_owned().collect()
}

pub const STREAM_START: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

/// The empty chunk ends the response.
pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}
