//! GigaChat: an authorization key buys a token for half an hour.

use agentd_protocol::rpc::RpcError;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    Error,
    exchange::{self, Exchange},
    key,
    login::Token,
};
use crate::{
    config::{Auth, HttpUrl},
    http::Route,
};

/// The first is the default.
pub const SCOPES: [(&str, &str); 3] = [
    ("GIGACHAT_API_PERS", "a person"),
    ("GIGACHAT_API_B2B", "a company, prepaid"),
    ("GIGACHAT_API_CORP", "a company, postpaid"),
];

/// An expiry below this is in seconds, as in Sber's reference, and not in milliseconds.
const FIRST_MILLISECOND: u64 = 100_000_000_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    key: String,
    pub(super) scope: String,
    token_url: HttpUrl,
}

impl Key {
    /// From the authorization key, or from `CLIENT_ID:CLIENT_SECRET`, which is what that encodes.
    pub(super) fn new(auth: &Auth, pasted: &str) -> Result<Self, RpcError> {
        let pasted = key::clean(pasted)?;
        let key = match &auth.client_id {
            _ if pasted.contains(':') => BASE64_STANDARD.encode(pasted),
            _ if is_authorization_key(pasted) => pasted.to_owned(),
            Some(client_id) => BASE64_STANDARD.encode(format!("{client_id}:{pasted}")),
            None => {
                return Err(RpcError::invalid(
                    "that is not an authorization key. If it is the client secret, give CLIENT_ID:CLIENT_SECRET",
                ));
            }
        };
        let token_url = auth.token_url.clone().ok_or_else(|| RpcError::invalid("`auth.token_url` is missing"))?;
        Ok(Self { key, scope: auth.scope().unwrap_or_else(|| SCOPES[0].0.into()), token_url })
    }

    pub(super) async fn exchange(&self, route: &Route) -> Result<Token, Error> {
        let request = Exchange::form(route, &self.token_url, &[("scope", Some(&self.scope))])?
            .authorization("Basic", &self.key)
            .header("RqUID", &exchange::random_uuid().to_string());
        let answer = request.send().await.map_err(|error| match error.code() {
            "7" => {
                error.rejected(&format!("; the key is not for {}: pass its --scope (PERS, B2B or CORP)", self.scope))
            }
            _ if error.is_about_credential() => error.rejected("; check the authorization key"),
            _ => error,
        })?;
        let expires_at = answer["expires_at"].as_u64().or(answer["exp"].as_u64()).unwrap_or(0);
        let expires_at = if expires_at < FIRST_MILLISECOND { expires_at * 1000 } else { expires_at };
        Token::new(answer["access_token"].as_str().or(answer["tok"].as_str()), expires_at)
    }
}

fn is_authorization_key(text: &str) -> bool {
    BASE64_STANDARD.decode(text).is_ok_and(|pair| pair.is_ascii() && pair.contains(&b':'))
}
