//! A client of the gateway, which reads a stream an event at a time.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};

use crate::{Api, PATIENCE, Run, World};

/// The dialects that the gateway serves.
pub const INBOUND: [Api; 3] = [Api::Responses, Api::Chat, Api::Messages];

#[derive(Clone)]
pub struct Client {
    /// `127.0.0.1:PORT`
    pub address: String,
    pub key: String,
}

pub struct Answer {
    pub status: u16,
    pub headers: HashMap<String, String>,
    connection: BufReader<TcpStream>,
    unread: Vec<u8>,
    has_ended: bool,
}

impl World {
    /// `arguments` are those of `gateway add`.
    pub fn key(&self, arguments: &[&str]) -> Client {
        let new = self.ctl(&["gateway", "add", "--json"]).args(arguments).run().json();
        let [url, key] = ["url", "key"].map(|field| new[field].as_str().unwrap().to_owned());
        Client { address: url.replace("http://", ""), key }
    }
}

/// The path and the least request of a dialect, with the fields of `more`.
pub fn request(api: Api, text: &str, more: &Value) -> (&'static str, Value) {
    let messages = json!([{"role": "user", "content": text}]);
    let (path, mut body) = match api {
        Api::Responses => ("responses", json!({"model": "m", "input": messages, "store": false})),
        Api::Messages => ("messages", json!({"model": "m", "messages": messages, "max_tokens": 100})),
        _ => ("chat/completions", json!({"model": "m", "messages": messages})),
    };
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    (path, body)
}

impl Client {
    pub fn ask(&self, api: Api, text: &str, more: Value) -> Answer {
        let (path, body) = request(api, text, &more);
        self.post(path, &body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &[], b"")
    }

    pub fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, &[], b"")
    }

    pub fn upload(&self, path: &str, files: &[(&str, &[u8])]) -> Answer {
        let part = |(name, content): &(&str, &[u8])| {
            let head = format!("--cut\r\ncontent-disposition: form-data; name=\"file\"; filename=\"{name}\"\r\n\r\n");
            [head.as_bytes(), content, b"\r\n"].concat()
        };
        let body = [files.iter().flat_map(part).collect(), b"--cut--\r\n".to_vec()].concat();
        self.send("POST", path, &[("content-type", "multipart/form-data; boundary=cut")], &body)
    }

    /// `headers` replace the usual ones.
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        Answer::to(self.connect(), &self.encode(method, path, headers, body))
    }

    pub fn connect(&self) -> BufReader<TcpStream> {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_nodelay(true)).unwrap();
        BufReader::new(stream)
    }

    pub fn encode(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
        let (bearer, length) = (format!("Bearer {}", self.key), body.len().to_string());
        let usual = [
            ("host", &*self.address),
            ("authorization", &bearer),
            ("content-length", &length),
            ("content-type", "application/json"),
        ];
        let all: HashMap<_, _> = usual.iter().chain(headers).copied().collect();
        let head: String = all.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        [format!("{method} /v1/{path} HTTP/1.1\r\n{head}\r\n").as_bytes(), body].concat()
    }
}

impl Answer {
    /// Sends a request, and reads the head of its answer.
    pub fn to(mut connection: BufReader<TcpStream>, request: &[u8]) -> Self {
        // The server may answer before it has read all of it.
        let _ = connection.get_mut().write_all(request);
        let mut lines = (&mut connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = lines.next().unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        let headers =
            lines.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
        Self { status, headers: headers.collect(), connection, unread: Vec::new(), has_ended: false }
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The rest of the body, and the connection for another request.
    pub fn finish(mut self) -> (Vec<u8>, BufReader<TcpStream>) {
        while self.read_more() {}
        (self.unread, self.connection)
    }

    pub fn text(self) -> String {
        String::from_utf8(self.finish().0).unwrap()
    }

    /// Its JSON, after checking its status.
    #[track_caller]
    pub fn with_status(self, expected: u16) -> Value {
        let (status, text) = (self.status, self.text());
        assert_eq!(status, expected, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        self.with_status(200)
    }

    /// The error's message, after checking its status.
    #[track_caller]
    pub fn fails(self, status: u16) -> String {
        self.with_status(status)["error"]["message"].as_str().unwrap().to_owned()
    }

    /// Reads up to the first event that holds `part`.
    #[track_caller]
    pub fn wait_for(&mut self, part: &str) -> Value {
        let found = self.find(|event| event.to_string().contains(part));
        found.unwrap_or_else(|| panic!("the stream ended without {part:?}: {}", String::from_utf8_lossy(&self.unread)))
    }

    fn read_more(&mut self) -> bool {
        if self.has_ended {
            return false;
        }
        let whole = self.headers.get("content-length").map(|length| length.parse().unwrap());
        let length = whole.unwrap_or_else(|| {
            usize::from_str_radix(&(&mut self.connection).lines().next().unwrap().unwrap(), 16).unwrap()
        });
        (&mut self.connection).take(length as u64).read_to_end(&mut self.unread).unwrap();
        if whole.is_none() {
            self.connection.read_exact(&mut [0; 2]).unwrap();
        }
        self.has_ended = whole.is_some() || length == 0;
        true
    }
}

/// The events' data. `[DONE]` comes as a string.
impl Iterator for Answer {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        loop {
            let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') else {
                self.read_more().then_some(())?;
                continue;
            };
            let line = String::from_utf8(self.unread.drain(..=end).collect()).unwrap();
            if let Some(data) = line.trim_end().strip_prefix("data: ") {
                return Some(if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() });
            }
        }
    }
}
