//! One request to a token server, and the ways in which getting a token fails.

use std::time::Duration;

use agentd_protocol::rpc::RpcError;
use reqwest::{Method, RequestBuilder, Url, header};
use serde_json::Value;

use crate::{
    config::{self, HttpUrl},
    http::{self, Route, Unreachable},
    text,
};

pub const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 4 << 20;
const MAX_MESSAGE_CHARS: usize = 400;

/// Local servers are given placeholders such as `x`, which are no secret.
const MIN_SECRET_BYTES: usize = 8;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ErrorKind {
    /// It may work in a moment.
    Passing,
    /// It would fail again, but the credential is not to blame.
    Lasting,
    /// The server said no, in a way that its caller has not read as final.
    Refused { status: u16, code: String },
    /// The user has something to do, after which the same login may work.
    NeedsUser,
    /// The only kind that ends a login.
    Rejected,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The server's own name for its refusal.
    pub(super) fn code(&self) -> &str {
        if let ErrorKind::Refused { code, .. } = &self.kind { code } else { "" }
    }

    /// Whether the server refused the credential by its own protocol, which a proxy on the way does not speak.
    pub(super) fn is_about_credential(&self) -> bool {
        matches!(&self.kind, ErrorKind::Refused { status: 400 | 401, code } if !code.is_empty())
    }

    pub(super) fn rejected(self, advice: &str) -> Self {
        Self::new(ErrorKind::Rejected, self.message + advice)
    }
}

impl From<Unreachable> for Error {
    fn from(Unreachable { message, is_lasting }: Unreachable) -> Self {
        Self::new(if is_lasting { ErrorKind::Lasting } else { ErrorKind::Passing }, message)
    }
}

impl From<RpcError> for Error {
    fn from(error: RpcError) -> Self {
        Self::new(ErrorKind::Lasting, error.message)
    }
}

pub struct Exchange<'a> {
    route: &'a Route,
    url: Url,
    request: RequestBuilder,
    /// Taken out of whatever the server says.
    secrets: Vec<String>,
}

impl<'a> Exchange<'a> {
    pub fn get(route: &'a Route, url: &HttpUrl) -> Result<Self, Error> {
        Self::new(route, Method::GET, url)
    }

    pub fn form(route: &'a Route, url: &HttpUrl, fields: &[(&str, Option<&str>)]) -> Result<Self, Error> {
        const SECRET_FIELDS: [&str; 6] =
            ["client_secret", "code", "code_verifier", "device_code", "refresh_token", "token"];
        let present = fields.iter().filter_map(|(name, value)| Some((*name, (*value)?)));
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(present.clone()).finish();
        let mut exchange = Self::new(route, Method::POST, url)?.body("application/x-www-form-urlencoded", body);
        exchange
            .secrets
            .extend(present.filter(|(name, _)| SECRET_FIELDS.contains(name)).map(|(_, value)| value.into()));
        Ok(exchange)
    }

    /// Posts a JSON object that holds one secret.
    pub fn json(route: &'a Route, url: &HttpUrl, field: &str, secret: &str) -> Result<Self, Error> {
        let body = serde_json::json!({field: secret}).to_string();
        Ok(Self {
            secrets: vec![secret.to_owned()],
            ..Self::new(route, Method::POST, url)?.body("application/json", body)
        })
    }

    pub fn authorization(mut self, scheme: &str, secret: &str) -> Self {
        self.secrets.push(secret.to_owned());
        self.header("authorization", &format!("{scheme} {secret}"))
    }

    pub fn header(self, name: &str, value: &str) -> Self {
        Self { request: self.request.header(name, value), ..self }
    }

    /// The answer's JSON, or null if it has none.
    pub async fn send(self) -> Result<Value, Error> {
        let Self { route, url, request, secrets } = self;
        let mut response = request.send().await.map_err(|error| route.unreachable(&url, error))?;
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = response.chunk().await.map_err(|error| route.unreachable(&url, error))?
        {
            body.extend_from_slice(&chunk);
        }
        let (status, json) = (response.status(), serde_json::from_slice::<Value>(&body).unwrap_or_default());
        // Some servers refuse with a good status.
        if status.is_success() && json["error"].is_null() {
            return Ok(json);
        }

        let code = [&json["error"]["code"], &json["error"], &json["code"]]
            .into_iter()
            .find_map(|code| code.as_str().map(String::from).or(code.as_u64().map(|number| number.to_string())));
        let said = match (http::message_in(&json), &code) {
            (Some(message), Some(code)) if message != code => format!(": {message} ({code})"),
            (Some(message), _) => format!(": {message}"),
            (None, _) => String::new(),
        };
        let said = text::one_line(&redact(&said, secrets.iter().map(String::as_str)), MAX_MESSAGE_CHARS);
        let kind = match status.as_u16() {
            408 | 429 | 500.. => ErrorKind::Passing,
            status => ErrorKind::Refused { status, code: code.unwrap_or_default() },
        };
        Err(Error::new(kind, format!("{} answered HTTP {status}{said}", config::public_url(&url))))
    }

    fn new(route: &'a Route, method: Method, HttpUrl(url): &HttpUrl) -> Result<Self, Error> {
        let request = route.client(url)?.request(method, url.clone()).header(header::ACCEPT, "application/json");
        Ok(Self { route, url: url.clone(), request: request.timeout(TIMEOUT), secrets: Vec::new() })
    }

    fn body(self, content_type: &str, body: String) -> Self {
        Self { request: self.request.body(body), ..self }.header("content-type", content_type)
    }
}

pub fn redact<'a>(text: &str, secrets: impl Iterator<Item = &'a str>) -> String {
    secrets
        .filter(|secret| secret.len() >= MIN_SECRET_BYTES)
        .fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"))
}

/// From the system's generator. Without one, no login can be made safely.
pub fn random_bytes<const COUNT: usize>() -> [u8; COUNT] {
    let mut bytes = [0; COUNT];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random generator");
    bytes
}

pub fn random_uuid() -> uuid::Uuid {
    uuid::Builder::from_random_bytes(random_bytes()).into_uuid()
}
