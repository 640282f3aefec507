//! Yandex AI Studio: from an identity to an IAM token, and on to the folder that pays.

mod folders;
mod iam;

use agentd_protocol::{paths::read_small_file, rpc::RpcError};
use anyhow::{Context, Result, bail};

pub use self::iam::Identity;
use super::{Attempt, Grant, Login, command::Helper, key, oauth};
use crate::{
    config::{Auth, Flow, HttpUrl},
    text,
};

/// `yc` does not say when its token expires, and Yandex advises asking hourly.
const YC_LIFETIME_SECS: u32 = 3600;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Yc,
    Browser,
    ServiceAccount,
    ApiKey,
    YandexId,
}

const WAYS: [(Way, &str, &str); 5] = [
    (Way::Yc, "yc", "the yc CLI: 12 hours, or 31 days and more after `yc init --dpop`"),
    (Way::Browser, "browser", "a browser, with your own OAuth client id: 12 hours"),
    (Way::ServiceAccount, "service-account", "a service account's key file: until the key is deleted"),
    (Way::ApiKey, "api-key", "an API key: until it expires or is deleted"),
    (Way::YandexId, "yandex-id", "Yandex ID: a year, but Yandex refuses tokens issued since June 2026"),
];

const LONG_LIVED: &str = "\
For a login that lasts, make a service account and one of its two kinds of key:
  yc iam service-account create --name agentd
  yc resource-manager folder add-access-binding FOLDER_ID --role ai.languageModels.user --service-account-name agentd
  yc iam key create --service-account-name agentd --output key.json
  yc iam api-key create --service-account-name agentd";

pub(super) async fn sign_in(attempt: &Attempt<'_>) -> Result<Login> {
    let (auth, route) = (&attempt.auth, &attempt.route);
    let mut login = match choose_way(attempt).await? {
        Way::Yc => {
            let profile = auth.yc_profile.as_ref().or(attempt.request.env.get("YC_PROFILE"));
            let command = ["yc", "iam", "create-token", "--no-user-output", "--no-browser"].into_iter();
            let command = command.chain(profile.into_iter().flat_map(|profile| ["--profile", profile]));
            let helper = Helper::find(command.map(String::from).collect(), YC_LIFETIME_SECS, &attempt.request.env)
                .with_context(|| format!("install Yandex Cloud's CLI and run `yc init`, or {}", other_ways(Way::Yc)))?;
            attempt.login(Grant::Command(helper))
        }
        Way::Browser => {
            let mut auth = with_client_id(attempt).await?;
            auth.authorize_url.get_or_insert(address(None, "https://auth.yandex.cloud/oauth/authorize"));
            auth.token_url.get_or_insert(address(None, "https://auth.yandex.cloud/oauth/token"));
            auth.redirect_uri.get_or_insert("http://127.0.0.1/auth/callback".into());
            auth.scopes.get_or_insert(vec!["openid".into()]);
            oauth::sign_in(attempt, &auth, Some(Flow::Loopback)).await?
        }
        Way::ServiceAccount => {
            attempt.login(Grant::Yandex(Identity::service_account(auth, &key_file(attempt).await?)?))
        }
        Way::ApiKey => attempt.login(Grant::ApiKey { key: key::clean(&attempt.key("API key").await?)?.into() }),
        Way::YandexId => attempt.login(Grant::Yandex(Identity::person(auth, yandex_id_token(attempt).await?))),
    };
    if login.token.is_none() && login.grant.renews() {
        let is_yc = matches!(login.grant, Grant::Command(_));
        login = match login.renewed(route).await {
            Err(error) if is_yc => return Err(error).context("sign in to yc first, with `yc init`"),
            renewed => renewed?,
        };
    }
    login.folder = Some(folders::choose(attempt, login.token.as_ref()).await?);
    Ok(login)
}

async fn choose_way(attempt: &Attempt<'_>) -> Result<Way> {
    let (request, dialog) = (attempt.request, attempt.dialog);
    if let Some(method) = &request.method {
        let way = WAYS.iter().find(|(_, name, _)| name == method).map(|(way, ..)| *way);
        let names = WAYS.map(|(_, name, _)| name).join(", ");
        return Ok(way.ok_or_else(|| RpcError::invalid(format!("--method is one of {names}")))?);
    }
    match request.key.as_deref().map(|key| key::trim(key).as_bytes()) {
        Some([b'{', ..]) => Ok(Way::ServiceAccount),
        Some([b'y', b'0'..=b'3', b'_', ..]) => Ok(Way::YandexId),
        Some([b't', b'0'..=b'9', b'.', ..]) => bail!(RpcError::invalid(
            "that is an IAM token, which ends within 12 hours: give an API key or a key file, or use --method yc"
        )),
        Some(_) => Ok(Way::ApiKey),
        None if !dialog.is_person => Ok(Way::Yc),
        None => {
            dialog.say(LONG_LIVED).await;
            let choices = WAYS.map(|(_, name, what)| format!("{name:<17}{what}"));
            Ok(WAYS[dialog.choose("Way to sign in", &choices, Some(0), "pass --method").await?].0)
        }
    }
}

fn other_ways(failed: Way) -> String {
    let others = WAYS.iter().filter(|(way, ..)| ![failed, Way::YandexId].contains(way)).map(|(_, name, _)| *name);
    format!("sign in with another --method: {}", others.collect::<Vec<_>>().join(", "))
}

/// Yandex publishes no client id for other programs, and that of `yc` is its own.
async fn with_client_id(attempt: &Attempt<'_>) -> Result<Auth> {
    let mut auth = (*attempt.auth).clone();
    if auth.client_id.is_none() {
        let instead = "this way needs the id of an OAuth client that you have registered: pass --client-id";
        auth.client_id = Some(attempt.dialog.ask("The id of your OAuth client", instead).await?);
    }
    Ok(auth)
}

async fn key_file(attempt: &Attempt<'_>) -> Result<String> {
    if let Some(key) = &attempt.request.key {
        return Ok(key.clone());
    }
    let instead = format!("run `agentctl login {} --with-key < key.json`", attempt.provider.name);
    let path = attempt.path(&attempt.dialog.ask("The key file's path", &instead).await?);
    let bytes = read_small_file(&path)
        .map_err(|error| RpcError::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(text::decode_file(&bytes))
}

/// Its refresh token is of no use: a reissued token counts as new, and is refused.
async fn yandex_id_token(attempt: &Attempt<'_>) -> Result<String> {
    if let Some(token) = &attempt.request.key {
        return Ok(key::clean(token)?.to_owned());
    }
    let host = address(attempt.auth.yandex_id_url.as_ref(), "https://oauth.yandex.ru");
    let auth = Auth {
        authorize_url: Some(host.join("authorize")),
        token_url: Some(host.join("token")),
        redirect_uri: Some(host.join("verification_code").into()),
        scopes: Some(vec!["cloud:auth".into()]),
        ..with_client_id(attempt).await?
    };
    let login = oauth::sign_in(attempt, &auth, Some(Flow::VerificationCode)).await?;
    Ok(login.token.context("Yandex ID gave no token")?.value)
}

fn address(configured: Option<&HttpUrl>, usual: &str) -> HttpUrl {
    configured.cloned().unwrap_or_else(|| usual.to_owned().try_into().expect("the address is valid"))
}
