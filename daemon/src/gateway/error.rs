//! Why a request failed, and how each family of APIs says so.

use agentd_protocol::rpc::RpcError;
use axum::{
    Extension,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Map, Value, json};

use super::delivery::Json;
use crate::provider::{Failure, Kind};

/// Boxed, since it travels in every `Result`.
#[derive(Clone, Debug)]
pub struct ApiError(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    status: StatusCode,
    /// OpenAI's name for it. Without one, the provider's own stands.
    code: Option<&'static str>,
    message: String,
    param: Option<String>,
    retry_after_secs: Option<u64>,
    /// The provider's own error object.
    upstream: Map<String, Value>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: impl Into<Option<&'static str>>, message: impl Into<String>) -> Self {
        let (code, message) = (code.into(), message.into());
        Self(Box::new(Details { status, code, message, param: None, retry_after_secs: None, upstream: Map::new() }))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// Content or a constraint that would be lost on the way.
    pub fn unsupported(what: &str) -> Self {
        let message = format!("{what} cannot be carried over to this model: leave it out, or use another model");
        Self::new(StatusCode::BAD_REQUEST, "unsupported_parameter", message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "permission_denied", message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn too_large(max_bytes: usize) -> Self {
        let message = format!("the request may be {} MiB at most", max_bytes >> 20);
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    /// Names the field at fault, from the inside out.
    pub fn at(mut self, name: &str) -> Self {
        self.0.param = Some(self.0.param.map_or_else(|| name.to_owned(), |inner| format!("{name}.{inner}")));
        self
    }

    pub fn status(&self) -> StatusCode {
        self.0.status
    }

    pub fn message(&self) -> String {
        let Details { message, param, .. } = &*self.0;
        param.as_ref().map_or_else(|| message.clone(), |param| format!("`{param}`: {message}"))
    }

    pub fn for_openai(&self) -> Value {
        let Details { status, code, param, upstream, .. } = &*self.0;
        let kind = match status.as_u16() {
            429 if *code == Some("insufficient_quota") => "insufficient_quota",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let theirs = |name| upstream.get(name).and_then(Value::as_str);
        let mut error = Value::Object(upstream.clone());
        error["message"] = self.message().into();
        error["type"] = theirs("type").unwrap_or(kind).into();
        error["code"] = code.or(theirs("code")).or((status.as_u16() == 429).then_some("rate_limit_exceeded")).into();
        error["param"] = param.as_deref().or(theirs("param")).into();
        json!({"error": error})
    }

    pub fn for_anthropic(&self) -> Value {
        let kind = match self.0.status.as_u16() {
            401 => "authentication_error",
            402 => "billing_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 | 529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let mut message = self.message();
        // The words are all that tells a client to compact.
        if self.0.code == Some("context_length_exceeded") && !message.starts_with("prompt is too long") {
            message.insert_str(0, "prompt is too long: ");
        }
        let mut error = Value::Object(self.0.upstream.clone());
        (error["type"], error["message"]) = (kind.into(), message.into());
        json!({"type": "error", "error": error})
    }

    pub fn render(&self, is_anthropic: bool) -> Response {
        let body = if is_anthropic { self.for_anthropic() } else { self.for_openai() };
        let mut response = (self.0.status, Json(body)).into_response();
        let headers = response.headers_mut();
        headers.extend(self.0.retry_after_secs.map(|secs| (header::RETRY_AFTER, secs.into())));
        if self.0.code == Some("insufficient_quota") {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

/// Only the server's outer layer knows the caller's dialect, so it renders the error.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

impl From<Failure> for ApiError {
    fn from(Failure { kind, message, upstream, .. }: Failure) -> Self {
        let (status, code) = match kind {
            Kind::Transient { .. } => (502, None),
            Kind::RateLimit { .. } => (429, None),
            Kind::Overflow { .. } => (400, Some("context_length_exceeded")),
            Kind::Login => (401, Some("login_needed")),
            Kind::Quota => (429, Some("insufficient_quota")),
            Kind::Filter => (400, Some("content_filter")),
            Kind::StaleState | Kind::Rejected => (400, None),
        };
        let is_ours = matches!(kind, Kind::Login | Kind::Overflow { .. });
        let theirs = upstream.as_ref().map(|upstream| upstream.status).filter(|status| *status >= 400 && !is_ours);
        let status = StatusCode::from_u16(theirs.unwrap_or(status)).unwrap_or(StatusCode::BAD_GATEWAY);
        let mut error = Self::new(status, code, message);
        let wait = if let Kind::Transient { wait } | Kind::RateLimit { wait } = kind { wait } else { None };
        let wait = upstream.as_ref().and_then(|upstream| upstream.retry_after).or(wait);
        error.0.retry_after_secs = wait.map(|wait| wait.as_secs_f64().ceil() as u64);

        // A refused login is the daemon's business, and the provider's words about it may quote part of the key.
        let body = upstream.filter(|_| kind != Kind::Login).and_then(|it| serde_json::from_str::<Value>(&it.body).ok());
        if let Some(theirs) = body.as_ref().and_then(|body| body["error"].as_object())
            && let Some(message) = theirs.get("message").and_then(Value::as_str)
        {
            (error.0.message, error.0.upstream) = (message.to_owned(), theirs.clone());
        }
        error
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let error = match error.downcast::<Failure>() {
            Ok(failure) => return failure.into(),
            Err(error) => error,
        };
        let message = format!("{error:#}");
        match error.chain().find_map(|cause| cause.downcast_ref::<RpcError>()).map(|cause| cause.code) {
            Some(RpcError::INVALID) => Self::invalid(message),
            Some(RpcError::LOGIN_NEEDED) => Self::new(StatusCode::UNAUTHORIZED, "login_needed", message),
            _ => {
                tracing::error!("gateway: {message}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
            }
        }
    }
}

impl From<RpcError> for ApiError {
    fn from(error: RpcError) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<std::io::Error> for ApiError {
    fn from(error: std::io::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}
