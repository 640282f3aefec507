//! `[providers.NAME.auth]` tables.

use std::{collections::BTreeMap, num::NonZeroU32};

use serde::Deserialize;

use super::HttpUrl;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    pub kind: Option<AuthKind>,
    /// The client's variable that holds a key, for when none is stored.
    pub env: Option<String>,

    pub command: Option<Vec<String>>,
    /// For a command's token that does not say when it expires.
    pub token_lifetime_secs: Option<NonZeroU32>,

    pub flow: Option<Flow>,
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scopes: Option<Vec<String>>,
    pub issuer: Option<HttpUrl>,
    pub authorize_url: Option<HttpUrl>,
    pub token_url: Option<HttpUrl>,
    pub device_url: Option<HttpUrl>,
    pub revoke_url: Option<HttpUrl>,
    /// Text, since servers compare it letter by letter.
    pub redirect_uri: Option<String>,
    pub resource: Option<String>,
    /// Further parameters of the authorization request.
    pub params: Option<BTreeMap<String, String>>,

    pub folder: Option<String>,
    pub yc_profile: Option<String>,
    pub iam_url: Option<HttpUrl>,
    pub resource_manager_url: Option<HttpUrl>,
    pub yandex_id_url: Option<HttpUrl>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AuthKind {
    None,
    ApiKey,
    Command,
    Oauth,
    Chatgpt,
    Yandex,
    Gigachat,
    Local,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Flow {
    Loopback,
    Device,
    VerificationCode,
}

impl Auth {
    /// Fills in what the table leaves out from its preset's, unless it names another kind.
    pub(super) fn over(self, preset: Option<&Self>) -> Result<Self, String> {
        let preset =
            preset.filter(|preset| self.kind.is_none() || self.kind == preset.kind).cloned().unwrap_or_default();
        macro_rules! merged {
            ($($field:ident)*) => { Self { $($field: self.$field.or(preset.$field)),* } };
        }
        let auth = merged!(
            kind env command token_lifetime_secs flow client_id client_secret scopes issuer authorize_url token_url
            device_url revoke_url redirect_uri resource params folder yc_profile iam_url resource_manager_url
            yandex_id_url
        );
        let missing = match auth.kind {
            None => "`auth.kind` is missing: add \"api-key\", \"command\", \"oauth\" or \"none\"",
            Some(AuthKind::Command) if auth.command.as_ref().is_none_or(Vec::is_empty) => {
                "`auth.command` is missing: add the program and its arguments, as a list"
            }
            Some(AuthKind::Oauth) if auth.client_id.is_none() => "`auth.client_id` is missing",
            Some(AuthKind::Oauth) if auth.issuer.is_none() && auth.token_url.is_none() => {
                "`auth.issuer` is missing: add it, or `token_url` with `authorize_url` or `device_url`"
            }
            Some(_) => return Ok(auth),
        };
        Err(missing.into())
    }

    pub fn scope(&self) -> Option<String> {
        self.scopes.as_ref().map(|scopes| scopes.join(" ")).filter(|scope| !scope.is_empty())
    }
}
