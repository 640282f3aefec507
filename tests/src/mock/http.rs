//! Just enough HTTP/1.1, written by hand so that a test controls every byte of a response.

use std::{
    collections::HashMap,
    io::{self, BufRead, Write},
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

pub fn read_request(reader: &mut impl BufRead) -> Option<Http> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let start = lines.next()?;
    let headers: HashMap<_, _> = lines
        .filter_map(|line| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned())))
        .collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let mut words = start.split(' ').map(String::from);
    Some(Http { method: words.next()?, path: words.next()?, headers, body, at: Instant::now() })
}

pub fn write_whole(stream: &mut impl Write, status: u16, headers: &[(String, String)], body: &str) -> io::Result<()> {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let length = body.len();
    stream.write_all(
        format!(
            "HTTP/1.1 {status} X\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
        )
        .as_bytes(),
    )
}

pub const STREAM_START: &[u8] =
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

/// The empty chunk ends the response.
pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}
