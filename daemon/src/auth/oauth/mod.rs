//! OAuth 2 for a public client: finding the server's addresses, and the session that a flow leaves.

mod callback;
mod code;
mod device;

use std::time::Duration;

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use self::code::Authorization;
use super::{
    Attempt, Error, ErrorKind, Grant, Login,
    exchange::Exchange,
    jwt,
    login::{self, Token},
};
use crate::{
    clock,
    config::{Auth, AuthKind, Flow, HttpUrl},
    http::Route,
};

/// The answers that mean that a refresh token will never work again.
const DEAD_TOKEN: [&str; 8] = [
    "invalid_grant",
    "invalid_client",
    "unauthorized_client",
    "invalid_refresh_token",
    "token_expired",
    "refresh_token_expired",
    "refresh_token_invalidated",
    "refresh_token_reused",
];

/// For a renewable token whose server does not say.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    token_url: HttpUrl,
    revoke_url: Option<HttpUrl>,
    pub(super) client_id: String,
    client_secret: Option<String>,
    resource: Option<String>,
    refresh_token: Option<String>,
    earliest_refresh_at: Option<u64>,
}

/// Without a `flow`, the loopback one is taken unless there is no browser and the server has the device one.
pub(super) async fn sign_in(attempt: &Attempt<'_>, auth: &Auth, flow: Option<Flow>) -> Result<Login> {
    let mut auth = discover(&attempt.route, auth).await?;
    // OpenID servers ignore a wish for a refresh token unless they are to ask the user about it.
    if auth.kind == Some(AuthKind::Oauth) && auth.scopes.iter().flatten().any(|scope| scope == "offline_access") {
        auth.params.get_or_insert_default().entry("prompt".into()).or_insert_with(|| "consent".into());
    }
    let prefers_device = auth.device_url.is_some() && !(attempt.request.has_browser && auth.authorize_url.is_some());
    let session = Session::new(&auth)?;
    let answer = match flow.unwrap_or(if prefers_device { Flow::Device } else { Flow::Loopback }) {
        Flow::Device => device::run(attempt, &auth, &session).await?,
        flow => Authorization::get(attempt, &auth, flow).await?.redeem(&attempt.route, &session).await?,
    };
    session.into_login(attempt, &answer)
}

/// Fills in the addresses that the config leaves to the issuer.
async fn discover(route: &Route, auth: &Auth) -> Result<Auth> {
    let mut auth = auth.clone();
    let Some(issuer) = auth.issuer.as_ref().filter(|_| auth.token_url.is_none()) else { return Ok(auth) };
    let mut found = Exchange::get(route, &issuer.join(".well-known/openid-configuration"))?.send().await;
    if found.as_ref().is_err_and(|error| matches!(error.kind, ErrorKind::Refused { .. })) {
        let mut url = issuer.clone();
        url.0.set_path(&format!("/.well-known/oauth-authorization-server{}", issuer.0.path().trim_end_matches('/')));
        found = Exchange::get(route, &url)?.send().await.or(found);
    }
    let found = found.context("cannot read the issuer's settings, so check `auth.issuer`")?;
    if !is_issuer(issuer, &found["issuer"]) {
        bail!(RpcError::invalid(format!(
            "`auth.issuer` is {}, but that server calls itself {}",
            issuer.0, found["issuer"]
        )));
    }
    for (url, key) in [
        (&mut auth.authorize_url, "authorization_endpoint"),
        (&mut auth.token_url, "token_endpoint"),
        (&mut auth.device_url, "device_authorization_endpoint"),
        (&mut auth.revoke_url, "revocation_endpoint"),
    ] {
        *url = url.take().or_else(|| HttpUrl::deserialize(&found[key]).ok());
    }
    Ok(auth)
}

pub(super) fn is_issuer(issuer: &HttpUrl, claimed: &Value) -> bool {
    claimed.as_str().is_some_and(|claimed| claimed.trim_end_matches('/') == issuer.0.as_str().trim_end_matches('/'))
}

fn missing(key: &str) -> RpcError {
    RpcError::invalid(format!("this way to sign in needs `auth.{key}` in the provider's config"))
}

/// Servers write numbers as strings too.
fn seconds(value: &Value) -> Option<Duration> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).map(Duration::from_secs)
}

impl Session {
    pub(super) fn new(auth: &Auth) -> Result<Self, RpcError> {
        Ok(Self {
            token_url: auth.token_url.clone().ok_or_else(|| missing("token_url"))?,
            revoke_url: auth.revoke_url.clone(),
            client_id: auth.client_id.clone().ok_or_else(|| missing("client_id"))?,
            client_secret: auth.client_secret.clone(),
            resource: auth.resource.clone(),
            refresh_token: None,
            earliest_refresh_at: None,
        })
    }

    pub(super) fn into_login(mut self, attempt: &Attempt<'_>, answer: &Value) -> Result<Login> {
        let token = self.accept(answer)?;
        // Only for show, so it needs no check.
        let claims = jwt::unverified_claims(answer["id_token"].as_str().unwrap_or_default());
        let user = ["email", "preferred_username", "sub"].iter().find_map(|claim| claims[claim].as_str());
        Ok(Login { token: Some(token), user: user.map(String::from), ..attempt.login(Grant::Oauth(self)) })
    }

    pub(super) fn can_refresh(&self) -> bool {
        self.refresh_token.is_some()
    }

    pub(super) async fn refresh(&mut self, route: &Route) -> Result<Token, Error> {
        if !self.can_refresh() || self.earliest_refresh_at.is_some_and(|time| time > clock::now()) {
            return Err(Error::new(ErrorKind::NeedsUser, "its token no longer works, and the server renews none now"));
        }
        let fields = [("refresh_token", self.refresh_token.as_deref())];
        match self.request_token(route, "refresh_token", &fields).await {
            Err(error) if DEAD_TOKEN.contains(&error.code()) => Err(error.rejected("")),
            answer => self.accept(&answer?),
        }
    }

    pub(super) async fn revoke(&self, route: &Route, token: &Token) -> Result<(), Error> {
        let url =
            self.revoke_url.as_ref().ok_or_else(|| Error::new(ErrorKind::Lasting, "the provider has no revoke_url"))?;
        let (hint, token) =
            self.refresh_token.as_ref().map_or(("access_token", &token.value), |token| ("refresh_token", token));
        self.post(route, url, &[("token", Some(token)), ("token_type_hint", Some(hint))]).await.map(drop)
    }

    async fn request_token(&self, route: &Route, grant: &str, fields: &[(&str, Option<&str>)]) -> Result<Value, Error> {
        let common = [("grant_type", Some(grant)), ("resource", self.resource.as_deref())];
        self.post(route, &self.token_url, &[&common, fields].concat()).await
    }

    async fn post(&self, route: &Route, url: &HttpUrl, fields: &[(&str, Option<&str>)]) -> Result<Value, Error> {
        let client = [("client_id", Some(self.client_id.as_str())), ("client_secret", self.client_secret.as_deref())];
        Exchange::form(route, url, &[&client, fields].concat())?.send().await
    }

    fn accept(&mut self, answer: &Value) -> Result<Token, Error> {
        let lifetime = seconds(&answer["expires_in"]);
        let mut token =
            Token::new(answer["access_token"].as_str(), login::after(lifetime.unwrap_or(DEFAULT_LIFETIME)))?;
        // A server that does not rotate it sends none.
        let rotated = answer["refresh_token"].as_str().filter(|token| !token.is_empty());
        self.refresh_token = rotated.map(String::from).or(self.refresh_token.take());
        self.earliest_refresh_at =
            answer["earliest_refresh_at"].as_u64().map(|seconds| seconds.saturating_mul(1000)).min(token.expires_at);
        token.renew_at = token.renew_at.max(self.earliest_refresh_at);
        if !self.can_refresh() {
            (token.renew_at, token.expires_at) = (None, lifetime.and(token.expires_at));
        }
        Ok(token)
    }
}
