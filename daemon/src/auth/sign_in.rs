//! Getting a new login, by whichever way the provider has.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use agentd_protocol::{method::LogIn, rpc::RpcError};
use anyhow::{Result, bail};
use serde::{Deserialize, de::IntoDeserializer};

use super::{Grant, Login, Logins, chatgpt, command::Helper, exported_key, gigachat, key, oauth, yandex};
use crate::{
    config::{Auth, AuthKind, Flow, Provider},
    dialog::Dialog,
    http::Route,
};

const DEFAULT_COMMAND_LIFETIME_SECS: u32 = 900;

/// One try at signing in to one provider.
pub struct Attempt<'a> {
    pub provider: &'a Provider,
    pub request: &'a LogIn,
    pub dialog: &'a Dialog,
    pub route: Route,
    pub(super) auth: Arc<Auth>,
    /// For what outlasts a logout.
    pub(super) folder: &'a Path,
}

impl<'a> Attempt<'a> {
    pub fn new(logins: &'a Logins, provider: &'a Provider, request: &'a LogIn, dialog: &'a Dialog) -> Self {
        let (route, auth) = (logins.route(provider, &request.env), provider.auth.clone().unwrap_or_default());
        Self { provider, request, dialog, route, auth, folder: &logins.folder }
    }

    /// `None` where the provider is to be used without a credential.
    pub async fn sign_in(&self) -> Result<Option<Login>> {
        let (name, kind, has_key) = (&self.provider.name, self.auth.kind, self.request.key.is_some());
        if has_key && !matches!(kind, None | Some(AuthKind::ApiKey | AuthKind::Yandex | AuthKind::Gigachat)) {
            bail!(RpcError::invalid(format!(
                "`{name}` takes no key: leave out --with-key, or set kind = \"api-key\" under [providers.{name}.auth]"
            )));
        }
        if self.request.method.is_some() && !matches!(kind, Some(AuthKind::Oauth | AuthKind::Yandex)) {
            bail!(RpcError::invalid(format!("`{name}` has only one way to sign in: leave out --method")));
        }
        let login = match kind {
            None if !has_key => return Ok(None),
            Some(AuthKind::None | AuthKind::Local) => return Ok(None),
            None | Some(AuthKind::ApiKey) => {
                self.login(Grant::ApiKey { key: key::clean(&self.key("API key").await?)?.into() })
            }
            Some(AuthKind::Command) => {
                let lifetime = self.auth.token_lifetime_secs.map_or(DEFAULT_COMMAND_LIFETIME_SECS, Into::into);
                let helper = Helper::find(self.auth.command.clone().unwrap_or_default(), lifetime, &self.request.env)?;
                self.login(Grant::Command(helper)).renewed(&self.route).await?
            }
            Some(AuthKind::Oauth) => oauth::sign_in(self, &self.auth, self.flow()?).await?,
            Some(AuthKind::Chatgpt) => chatgpt::sign_in(self).await?,
            Some(AuthKind::Yandex) => yandex::sign_in(self).await?,
            Some(AuthKind::Gigachat) => {
                let pasted = self.key("Authorization key, or CLIENT_ID:CLIENT_SECRET,").await?;
                self.login(Grant::Gigachat(gigachat::Key::new(&self.auth, &pasted)?)).renewed(&self.route).await?
            }
        };
        Ok(Some(login))
    }

    /// A path as a person types it, or drops it on the terminal.
    pub fn path(&self, typed: &str) -> PathBuf {
        let folder = |variable| Path::new(self.request.env.get(variable).map_or("/", String::as_str));
        let typed = key::trim(typed);
        typed.strip_prefix("~/").map_or_else(|| folder("PWD").join(typed), |rest| folder("HOME").join(rest))
    }

    pub(super) fn login(&self, grant: Grant) -> Login {
        Login::new(grant, &self.request.env)
    }

    /// The key that came with the request, or one that a person pastes or lets us take from their variable.
    pub(super) async fn key(&self, what: &str) -> Result<String, RpcError> {
        if let Some(key) = &self.request.key {
            return Ok(key.clone());
        }
        let name = &self.provider.name;
        if let Some((variable, key)) = exported_key(self.provider, &self.request.env)
            && self.dialog.confirm(&format!("Store the key in ${variable}?"), false).await
        {
            return Ok(key.to_owned());
        }
        let instead = format!("`{name}` needs a key: pipe it into `agentctl login {name} --with-key`");
        self.dialog.ask_secret(&format!("{what} for {name}"), &instead).await
    }

    fn flow(&self) -> Result<Option<Flow>, RpcError> {
        let Some(method) = self.request.method.as_deref() else { return Ok(self.auth.flow) };
        let flow = Flow::deserialize(method.into_deserializer());
        flow.map(Some).map_err(|error: serde::de::value::Error| RpcError::invalid(format!("--method: {error}")))
    }
}
