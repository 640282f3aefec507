//! The authorization code flow with PKCE. The code comes back by a loopback callback, or is pasted.

use std::{collections::HashMap, future, time::Duration};

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::Value;
use tokio::time::timeout;

use super::{Session, callback::Callback, missing};
use crate::{
    auth::{Attempt, Error, exchange, key},
    config::{Auth, Flow},
    dialog::Dialog,
    http::Route,
    text,
};

const PATIENCE: Duration = Duration::from_secs(15 * 60);
const DEFAULT_REDIRECT: &str = "http://127.0.0.1/callback";

pub type Query = HashMap<String, String>;

/// The user's consent, which has yet to be exchanged for tokens.
pub struct Authorization {
    /// What the server sent back, the code among it.
    pub query: Query,
    pub nonce: String,
    verifier: String,
    redirect_uri: Option<String>,
}

impl Authorization {
    pub async fn get(attempt: &Attempt<'_>, auth: &Auth, flow: Flow) -> Result<Self> {
        let dialog = attempt.dialog;
        let callback = match flow {
            Flow::Loopback => Some(Callback::bind(auth.redirect_uri.as_deref().unwrap_or(DEFAULT_REDIRECT)).await?),
            _ => None,
        };
        let redirect_uri = callback.as_ref().map(|callback| callback.uri.clone()).or(auth.redirect_uri.clone());
        let [verifier, state, nonce] = [(); 3].map(|()| BASE64.encode(exchange::random_bytes::<32>()));
        let is_openid = auth.scopes.iter().flatten().any(|scope| scope == "openid");

        let mut url = auth.authorize_url.clone().ok_or_else(|| missing("authorize_url"))?.0;
        let parameters = [
            ("response_type", Some("code".into())),
            ("client_id", auth.client_id.clone()),
            ("redirect_uri", redirect_uri.clone()),
            ("scope", auth.scope()),
            ("resource", auth.resource.clone()),
            ("state", Some(state.clone())),
            ("nonce", is_openid.then(|| nonce.clone())),
            ("code_challenge", Some(BASE64.encode(digest(&SHA256, verifier.as_bytes())))),
            ("code_challenge_method", Some("S256".into())),
        ];
        url.query_pairs_mut()
            .extend_pairs(parameters.into_iter().filter_map(|(name, value)| Some((name, value?))))
            .extend_pairs(auth.params.iter().flatten());
        if let Some(Callback { listener: Err(problem), .. }) = &callback {
            dialog.say(format!("{problem}, so the browser cannot hand the login back by itself.")).await;
        }
        dialog.open(&url).await;

        let query = timeout(PATIENCE, wait_for_code(dialog, callback.as_ref(), &state)).await;
        let query = query.context("nobody signed in within 15 minutes")??;
        if let Some(error) = query.get("error") {
            let reason = query.get("error_description").unwrap_or(error);
            bail!(RpcError::login_needed(format!("the sign-in was refused: {}", text::one_line(reason, 300))));
        }
        Ok(Self { query, nonce, verifier, redirect_uri })
    }

    pub async fn redeem(&self, route: &Route, session: &Session) -> Result<Value, Error> {
        let fields = [
            ("code", self.query.get("code").map(String::as_str)),
            ("code_verifier", Some(&self.verifier)),
            ("redirect_uri", self.redirect_uri.as_deref()),
        ];
        session.request_token(route, "authorization_code", &fields).await.map_err(|error| {
            if error.is_about_credential() {
                error.rejected("; a code works once, and only for the sign-in that asked for it")
            } else {
                error
            }
        })
    }
}

async fn wait_for_code(dialog: &Dialog, callback: Option<&Callback>, state: &str) -> Result<Query> {
    let Some(callback) = callback else {
        let pasted = read_pasted(dialog, "Paste the code that the page shows", state).await;
        return Ok(pasted.ok_or_else(|| RpcError::invalid("no code was given: write it to stdin"))?);
    };
    let pasted = async {
        let question = "Waiting for the browser. If it ends on a page that does not load, paste that page's address";
        match (read_pasted(dialog, question, state).await, &callback.listener) {
            (Some(query), _) => Ok(query),
            (None, Ok(_)) => future::pending().await,
            (None, Err(problem)) => {
                bail!("{problem}: free it, or write the address on which the browser ends to stdin")
            }
        }
    };
    tokio::select! {
        query = callback.wait(state) => Ok(query),
        query = pasted => query,
    }
}

/// A bare code, or the whole address that the browser was sent to.
async fn read_pasted(dialog: &Dialog, question: &str, state: &str) -> Option<Query> {
    loop {
        let answer = dialog.read(question).await?;
        let answer = key::trim(&answer);
        match answer.contains('?').then(|| query_of(answer, state)) {
            Some(Some(query)) => return Some(query),
            Some(None) => dialog.say("That address is not the end of this sign-in.").await,
            None if answer.is_empty() => {}
            None => return Some([("code".to_owned(), answer.to_owned())].into()),
        }
    }
}

/// The query of an address, if it answers the request with this `state`.
pub fn query_of(address: &str, state: &str) -> Option<Query> {
    let query = address.split('#').next()?.split_once('?')?.1;
    let query: Query = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    (query.get("state")? == state && (query.contains_key("code") || query.contains_key("error"))).then_some(query)
}
