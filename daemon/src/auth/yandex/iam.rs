//! The identities that Yandex Cloud exchanges for an IAM token.

use std::time::Duration;

use agentd_protocol::rpc::RpcError;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Way, address, other_ways};
use crate::{
    auth::{
        Error, ErrorKind,
        exchange::Exchange,
        jwt, key,
        login::{self, Token},
    },
    clock,
    config::{Auth, HttpUrl},
    http::Route,
};

const IAM_URL: &str = "https://iam.api.cloud.yandex.net/iam/v1/tokens";
const JWT_LIFETIME_SECS: u64 = 3600;

/// As Yandex advises, although a token may last twelve.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    iam_url: HttpUrl,
    proof: Proof,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Proof {
    ServiceAccount(KeyFile),
    YandexId(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct KeyFile {
    id: String,
    service_account_id: String,
    private_key: String,
}

impl Identity {
    pub(super) fn service_account(auth: &Auth, file: &str) -> Result<Self, RpcError> {
        // serde's message could quote the key.
        let file = serde_json::from_str(key::trim(file)).map_err(|_| {
            RpcError::invalid(
                "that is not a service account's key file, as `yc iam key create --output key.json` writes it",
            )
        })?;
        Ok(Self { iam_url: address(auth.iam_url.as_ref(), IAM_URL), proof: Proof::ServiceAccount(file) })
    }

    pub(super) fn person(auth: &Auth, oauth_token: String) -> Self {
        Self { iam_url: address(auth.iam_url.as_ref(), IAM_URL), proof: Proof::YandexId(oauth_token) }
    }

    pub(in crate::auth) fn describe(&self) -> String {
        match &self.proof {
            Proof::ServiceAccount(file) => format!("service account {}", file.service_account_id),
            Proof::YandexId(_) => "Yandex ID".into(),
        }
    }

    pub(in crate::auth) async fn exchange(&self, route: &Route) -> Result<Token, Error> {
        let request = match &self.proof {
            Proof::YandexId(token) => Exchange::json(route, &self.iam_url, "yandexPassportOauthToken", token)?,
            Proof::ServiceAccount(file) => Exchange::json(route, &self.iam_url, "jwt", &self.assertion(file)?)?,
        };
        let answer = request.send().await.map_err(|error| match &self.proof {
            _ if error.message.contains("is not supported for IAM token exchange") => {
                error.rejected(&format!("; Yandex takes no new Yandex ID tokens, so {}", other_ways(Way::YandexId)))
            }
            _ if !error.is_about_credential() => error,
            Proof::YandexId(_) => error.rejected(""),
            // A wrong clock gets the same answer as a deleted key, and passes.
            Proof::ServiceAccount(_) => {
                Error::new(ErrorKind::NeedsUser, format!("{error}; check the key and this machine's clock"))
            }
        })?;
        let expires_at = answer["expiresAt"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
        let mut token = Token::new(answer["iamToken"].as_str(), expires_at.map_or(0, clock::unix_millis))?;
        token.renew_at = token.renew_at.min(Some(login::after(RENEWAL_INTERVAL)));
        Ok(token)
    }

    pub(in crate::auth) async fn revoke(&self, route: &Route, token: &Token) -> Result<(), Error> {
        let mut url = self.iam_url.clone();
        url.0.set_path(&format!("{}:revoke", self.iam_url.0.path()));
        Exchange::json(route, &url, "iamToken", &token.value)?
            .authorization("Bearer", &token.value)
            .send()
            .await
            .map(drop)
    }

    fn assertion(&self, file: &KeyFile) -> Result<String, Error> {
        let now = clock::now() / 1000;
        let claims =
            json!({"iss": file.service_account_id, "aud": self.iam_url, "iat": now, "exp": now + JWT_LIFETIME_SECS});
        jwt::sign_ps256(&file.id, &file.private_key, &claims)
            .map_err(|error| Error::new(ErrorKind::Rejected, format!("the key file is of no use: {error}")))
    }
}
