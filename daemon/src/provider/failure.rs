//! One classification for every way in which a request fails, before or in the middle of its stream.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use agentd_protocol::{entry::Status, rpc::RpcError};
use regex_lite::Regex;
use reqwest::{StatusCode, header::HeaderMap};
use serde_json::Value;

use crate::{
    auth::{self, ErrorKind},
    http::{Unreachable, message_in},
    text,
};

/// A provider that asks for a longer wait is treated as out of quota.
const MAX_WAIT: Duration = Duration::from_secs(120);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const MAX_MESSAGE_CHARS: usize = 600;

const OVERFLOW: &[&str] = &[
    "context_length_exceeded",
    "context_window_exceeded",
    "exceed_context_size",
    "maximum context length",
    "maximum prompt length",
    "exceeds the context",
    "exceeds the available context",
    "than the context length",
    "context window exceeds",
    "exceeds the maximum number of tokens",
    "exceeded model token limit",
    "prompt is too long",
    "input is too long",
    "reduce the length of the messages",
    "input tokens must be no more than",
    "which is outside the range",
];
const QUOTA: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "spend_limit_exceeded",
    "billing_not_active",
    "credit balance is too low",
    "usage_limit_exceeded",
    "usage_not_included",
];
const FILTER: &[&str] =
    &["content_filter", "content_policy", "invalid_prompt", "cyber_policy", "bio_policy", "policy_violation"];
const NOT_ON_THIS_PLAN: &[&str] = &["user_not_eligible", "unsupported_capability", "route_not_supported"];
const STALE_STATE: &[&str] = &[
    "invalid_encrypted_content",
    "items are not persisted",
    "was provided without its required",
    "bound to a different conversation",
    "signature` in `thinking",
];

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
    /// Where the provider answered with a bad status.
    pub upstream: Option<Box<Upstream>>,
    /// The server worked, but the reply held neither text nor a call.
    pub is_empty_reply: bool,
}

#[derive(Clone, Debug)]
pub struct Upstream {
    pub status: u16,
    /// Without the login's token.
    pub body: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The same request may work in a moment.
    Transient {
        wait: Option<Duration>,
    },
    RateLimit {
        wait: Option<Duration>,
    },
    /// The request is larger than the model's window, whose size the provider may have named.
    Overflow {
        window: Option<u64>,
    },
    /// The provider cannot read the opaque state that was sent back to it.
    StaleState,
    Login,
    Quota,
    Filter,
    /// The same request would fail again.
    Rejected,
}

impl Failure {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), upstream: None, is_empty_reply: false }
    }

    pub(super) fn transient(message: impl Into<String>) -> Self {
        Self::new(Kind::Transient { wait: None }, message)
    }

    pub(super) fn filtered() -> Self {
        Self::new(Kind::Filter, "the content filter stopped the reply")
    }

    pub(super) fn window_exceeded() -> Self {
        Self::new(Kind::Overflow { window: None }, "the context window was exceeded")
    }

    pub(super) fn no_call() -> Self {
        Self { is_empty_reply: true, ..Self::transient("the model announced a tool call and sent none") }
    }

    pub(super) fn empty_reply() -> Self {
        Self { is_empty_reply: true, ..Self::transient("the model's reply was empty") }
    }

    pub(super) fn unfinished() -> Self {
        Self::transient("the connection closed before the reply was complete")
    }

    /// A good status with something other than what is `expected` behind it.
    pub(super) fn unexpected(expected: &str, body: &str) -> Self {
        match serde_json::from_str::<Value>(body) {
            Ok(json) if !json["error"].is_null() => Self::from_event(&json),
            _ => Self::new(
                Kind::Rejected,
                format!("the answer is not {expected}, so check base_url and api: {}", text::one_line(body, 200)),
            ),
        }
    }

    pub(super) fn from_response(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let json = serde_json::from_str(body).unwrap_or_default();
        let message = match (message_in(&json).unwrap_or(body).trim(), status.as_u16()) {
            (message, 300..400 | 404 | 405) => {
                format!("HTTP {status}: {message} (check base_url, api and the model's name)")
            }
            ("", _) => format!("HTTP {status}"),
            (message, _) => format!("HTTP {status}: {message}"),
        };
        let (status, wait) = (status.as_u16(), wait_in_headers(headers));
        let upstream = Upstream { status, body: body.to_owned(), retry_after: wait.or_else(|| wait_in_text(body)) };
        Self { upstream: Some(upstream.into()), ..classify(Some(status), body, &message, wait) }
    }

    /// An error that arrives inside a stream.
    pub(super) fn from_event(error: &Value) -> Self {
        let body = error.to_string();
        let codes = [&error["error"]["code"], &error["error"]["httpCode"], &error["code"]];
        let status = codes.into_iter().filter_map(Value::as_u64).find(|code| (400..600).contains(code));
        classify(status.map(|code| code as u16), &body, message_in(error).unwrap_or(&body), None)
    }

    /// How long to wait before the next attempt, if there should be one.
    pub(super) fn retry_delay(&self, retries: u32) -> Option<Duration> {
        let (Kind::Transient { wait } | Kind::RateLimit { wait }) = self.kind else { return None };
        let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(retries)).min(MAX_BACKOFF);
        // The jitter keeps turns that failed together from coming back together.
        Some(wait.unwrap_or_else(|| backoff.mul_f64(0.75 + fastrand::f64() / 4.0)))
    }

    pub fn status(&self) -> Status {
        match self.kind {
            Kind::Login => Status::LoginNeeded,
            Kind::Quota | Kind::RateLimit { .. } => Status::Quota,
            Kind::Filter => Status::ContentFilter,
            Kind::Overflow { .. } => Status::ContextLimit,
            Kind::Transient { .. } | Kind::StaleState | Kind::Rejected => Status::Failed,
        }
    }
}

impl From<Unreachable> for Failure {
    fn from(unreachable: Unreachable) -> Self {
        auth::Error::from(unreachable).into()
    }
}

impl From<auth::Error> for Failure {
    fn from(error: auth::Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Passing => Kind::Transient { wait: None },
            ErrorKind::Lasting | ErrorKind::Refused { .. } => Kind::Rejected,
            ErrorKind::NeedsUser | ErrorKind::Rejected => Kind::Login,
        };
        Self::new(kind, error.message)
    }
}

impl From<Failure> for RpcError {
    fn from(failure: Failure) -> Self {
        let code = match failure.status() {
            Status::LoginNeeded => Self::LOGIN_NEEDED,
            Status::Quota | Status::ContentFilter => Self::REFUSED,
            _ => Self::FAILED,
        };
        Self::new(code, failure.message)
    }
}

/// Providers agree on neither status nor code, so the whole body is searched for known phrases.
fn classify(status: Option<u16>, body: &str, message: &str, wait: Option<Duration>) -> Failure {
    let body = body.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| body.contains(phrase));
    let wait = wait.or_else(|| wait_in_text(&body));
    let mut message = text::one_line(message, MAX_MESSAGE_CHARS);
    let kind = match status {
        Some(401) => Kind::Login,
        _ if says(QUOTA) || status == Some(402) => Kind::Quota,
        Some(429) => Kind::RateLimit { wait },
        _ if says(OVERFLOW) || status == Some(413) => Kind::Overflow { window: window_in_text(&body) },
        _ if says(STALE_STATE) => Kind::StaleState,
        _ if says(FILTER) => Kind::Filter,
        _ if says(&["invalid_api_key", "api key not valid", "valid api key", "sharing_invalid_user"]) => Kind::Login,
        _ if says(NOT_ON_THIS_PLAN) => Kind::Rejected,
        None if says(&["rate_limit", "slow_down"]) => Kind::RateLimit { wait },
        None if says(&["invalid_request_error"]) => Kind::Rejected,
        None | Some(408 | 409 | 500 | 502..) => Kind::Transient { wait },
        Some(_) => Kind::Rejected,
    };
    let Some(wait) = wait.filter(|wait| *wait > MAX_WAIT) else { return Failure::new(kind, message) };
    message += &format!(" (try again after {})", httpdate::fmt_http_date(SystemTime::now() + wait));
    let kind = match kind {
        Kind::RateLimit { .. } => Kind::Quota,
        Kind::Transient { .. } => Kind::Rejected,
        other => other,
    };
    Failure::new(kind, message)
}

fn wait_in_headers(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).map(str::trim);
    if let Some(milliseconds) = header("retry-after-ms").and_then(|value| value.parse::<f64>().ok()) {
        return seconds(milliseconds / 1000.0);
    }
    let value = header("retry-after")?;
    let until = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().and_then(seconds).or_else(until)
}

fn wait_in_text(body: &str) -> Option<Duration> {
    static WAIT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)try again in (?:(\d+)h)?(?:(\d+)m)??([\d.]+) ?(ms|s)").expect("the pattern is valid")
    });
    let found = WAIT.captures(body)?;
    let number = |group| found.get(group).and_then(|digits| digits.as_str().parse().ok()).unwrap_or(0.0);
    seconds(
        number(1) * 3600.0
            + number(2) * 60.0
            + number(3) / if found[4].eq_ignore_ascii_case("ms") { 1000.0 } else { 1.0 },
    )
}

/// Capped at a year, so that the date of its end can be written.
fn seconds(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds.min(365.0 * 86_400.0)).ok()
}

fn window_in_text(body: &str) -> Option<u64> {
    static WINDOW: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?:(?:context|prompt) length is|context size \(|tokens allowed \(|tokens >|no more than|model with|token limit:|\(max|n_ctx\W+) ?(\d{4,9})\b",
        )
        .expect("the pattern is valid")
    });
    WINDOW.captures(body)?[1].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_classified_by_status_and_body() {
        let overflow = |window| Kind::Overflow { window };
        let wait = |milliseconds| Some(Duration::from_millis(milliseconds));
        let cases = [
            (Some(400), r#"{"error":{"code":"context_length_exceeded"}}"#, overflow(None)),
            (
                Some(400),
                "This model's maximum context length is 8192 tokens. However, you requested 9000",
                overflow(Some(8192)),
            ),
            (Some(400), "request (5010 tokens) exceeds the available context size (4096 tokens)", overflow(Some(4096))),
            (Some(400), "prompt is too long: 210000 tokens > 200000 maximum", overflow(Some(200_000))),
            (
                Some(400),
                "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)",
                overflow(Some(1_048_576)),
            ),
            (None, "Number of input tokens must be no more than 32768, got 40112", overflow(Some(32_768))),
            (Some(400), "text length is 131500, which is outside the range", overflow(None)),
            (Some(413), "", overflow(None)),
            (Some(401), "no", Kind::Login),
            (Some(429), r#"{"error":{"type":"insufficient_quota"}}"#, Kind::Quota),
            (Some(429), "gauge quota limit exceed: allowed 10 requests", Kind::RateLimit { wait: None }),
            (Some(429), "Please try again in 7h12m3.5s", Kind::Quota),
            (None, "rate_limit_exceeded: try again in 1.2s", Kind::RateLimit { wait: wait(1200) }),
            (None, "rate_limit_exceeded: try again in 350ms", Kind::RateLimit { wait: wait(350) }),
            (None, "something new", Kind::Transient { wait: None }),
            (Some(503), "Loading model", Kind::Transient { wait: None }),
            (Some(400), "invalid_encrypted_content", Kind::StaleState),
            (Some(400), "cyber_policy", Kind::Filter),
            (None, "subscription_sharing_usage_limit_exceeded", Kind::Quota),
            (None, "subscription_sharing_user_not_eligible", Kind::Rejected),
            (None, "subscription_sharing_invalid_user", Kind::Login),
            (None, "subscription_sharing_usage_unavailable", Kind::Transient { wait: None }),
            (Some(400), "unknown parameter", Kind::Rejected),
        ];
        for (status, body, kind) in cases {
            assert_eq!(classify(status, body, body, None).kind, kind, "{body}");
        }
    }
}
