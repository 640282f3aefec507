//! The device flow of RFC 8628, which needs no browser on this machine.

use std::time::Duration;

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;

use super::{Session, missing, seconds};
use crate::{
    auth::{Attempt, ErrorKind, login},
    clock,
    config::{Auth, HttpUrl},
};

const GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(5);
const DEFAULT_LIFETIME: Duration = Duration::from_secs(600);

pub async fn run(attempt: &Attempt<'_>, auth: &Auth, session: &Session) -> Result<Value> {
    let (route, scope) = (&attempt.route, auth.scope());
    let url = auth.device_url.as_ref().ok_or_else(|| missing("device_url"))?;
    let mut fields = vec![("scope", scope.as_deref()), ("resource", auth.resource.as_deref())];
    fields.extend(auth.params.iter().flatten().map(|(name, value)| (name.as_str(), Some(value.as_str()))));
    let started = session.post(route, url, &fields).await?;

    let page = ["verification_uri_complete", "verification_uri", "verification_url"]
        .iter()
        .find_map(|key| HttpUrl::deserialize(&started[key]).ok());
    let (page, code) = page.zip(started["user_code"].as_str()).context("the server's answer holds no code and page")?;
    attempt.dialog.open(&page.0).await;
    attempt.dialog.say(format!("The code is {code}. Waiting for you to confirm it, on any device.")).await;

    let deadline = login::after(seconds(&started["expires_in"]).unwrap_or(DEFAULT_LIFETIME));
    let mut interval = seconds(&started["interval"]).unwrap_or(DEFAULT_INTERVAL).max(Duration::from_secs(1));
    while clock::now() < deadline {
        sleep(interval).await;
        let error = match session.request_token(route, GRANT, &[("device_code", started["device_code"].as_str())]).await
        {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        match error.code() {
            "authorization_pending" => {}
            "expired_token" => break,
            "slow_down" => interval += DEFAULT_INTERVAL,
            _ if error.kind == ErrorKind::Passing => interval += DEFAULT_INTERVAL,
            _ => bail!(error.rejected("")),
        }
    }
    bail!(RpcError::login_needed("the code expired before it was confirmed"))
}
