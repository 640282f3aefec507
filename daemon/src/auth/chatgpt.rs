//! Sign in with ChatGPT, by OpenAI's route for open-source apps: each installation is issued a client id.

use std::{fs, path::Path};

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{
    Attempt, Login,
    exchange::{self, Exchange},
    jwt,
    oauth::{self, Authorization, Session},
};
use crate::{
    clock,
    config::{Flow, HttpUrl},
    files,
};

/// Asks the server to issue a client id.
const NEW_CLIENT: &str = "dynamic_agent_client";
const PLAN_SCOPE: &str = "chatgpt.tokens.use.direct";
const CLOCK_TOLERANCE_SECS: u64 = 300;

pub async fn sign_in(attempt: &Attempt<'_>) -> Result<Login> {
    let mut auth = (*attempt.auth).clone();
    let issuer = auth.issuer.clone().ok_or_else(|| RpcError::invalid("`auth.issuer` is missing"))?;
    auth.authorize_url.get_or_insert_with(|| issuer.join("api/accounts/authorize"));
    auth.token_url.get_or_insert_with(|| issuer.join("api/accounts/oauth/token"));
    auth.revoke_url.get_or_insert_with(|| issuer.join("api/accounts/oauth/revoke"));

    // Both ids outlast a logout, so that OpenAI lists this machine once.
    let (host_file, client_file) =
        (attempt.folder.join("host-id"), attempt.folder.join(format!("{}.client-id", attempt.provider.name)));
    let host_id = recall(&host_file).map_or_else(|| keep(&host_file, exchange::random_uuid().urn().to_string()), Ok)?;
    let known_client = auth.client_id.take().or_else(|| recall(&client_file));
    let params = auth.params.get_or_insert_default();
    params.insert("ext_agent_host_id".into(), host_id);
    params.extend(known_client.is_none().then(|| ("agent_name_hint".into(), "agentd".into())));
    auth.client_id = Some(known_client.clone().unwrap_or_else(|| NEW_CLIENT.into()));

    let authorization = Authorization::get(attempt, &auth, Flow::Loopback).await?;
    auth.client_id = Some(match authorization.query.get("client_id") {
        Some(issued) => keep(&client_file, issued.clone())?,
        None => known_client.context("no client id came back: paste the whole address, not just the code")?,
    });
    let session = Session::new(&auth)?;
    let answer = authorization.redeem(&attempt.route, &session).await;
    let answer = answer.context("OpenAI gave no token, as happens for a plan other than Plus or Pro")?;

    let keys = Exchange::get(&attempt.route, &issuer.join(".well-known/jwks.json"))?.send().await?;
    check_id_token(&answer, &keys, &issuer, &session.client_id, &authorization.nonce)
        .context("OpenAI's ID token is not valid")?;
    if answer["scope"].as_str().is_some_and(|granted| !granted.split(' ').any(|scope| scope == PLAN_SCOPE)) {
        bail!(RpcError::login_needed("the use of your ChatGPT plan was not granted: sign in again, and allow it"));
    }
    session.into_login(attempt, &answer)
}

fn check_id_token(answer: &Value, keys: &Value, issuer: &HttpUrl, client_id: &str, nonce: &str) -> Result<()> {
    let claims = jwt::verify_rs256(answer["id_token"].as_str().unwrap_or_default(), keys)?;
    let audience = claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), Vec::as_slice);
    ensure!(oauth::is_issuer(issuer, &claims["iss"]), "it is from another issuer");
    ensure!(audience.iter().any(|client| client == client_id), "it is for another client");
    ensure!(claims["nonce"] == nonce, "it is from another sign-in");
    let is_current = claims["exp"].as_u64().is_some_and(|expiry| expiry > clock::now() / 1000 - CLOCK_TOLERANCE_SECS);
    ensure!(is_current, "it has expired, so check this machine's clock");
    Ok(())
}

fn recall(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().filter(|id| !id.is_empty())
}

fn keep(file: &Path, id: String) -> Result<String> {
    files::replace_durably(file, id.as_bytes()).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(id)
}
