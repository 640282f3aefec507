//! How one turn or command reaches a provider as the user.

use std::{collections::VecDeque, sync::Arc};

use agentd_protocol::{method::LoginSource, rpc::RpcError};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::{Error, Grant, LocalModel, Login, account::Account, exchange, how_to_log_in, key_variable, login::Token};
use crate::{config::Provider, http::Route};

/// More than can be in use by requests that are still running.
const REMEMBERED_TOKENS: usize = 4;

pub struct Access {
    pub source: LoginSource,
    pub route: Route,
    /// The Yandex Cloud folder that pays.
    pub folder: Option<String>,
    pub(super) credential: Credential,
    handed_out: Mutex<VecDeque<SecretString>>,
}

pub(super) enum Credential {
    None,
    /// Asked anew for each request, so a running turn follows a refresh, a new login and a logout.
    Account(Arc<Account>),
}

impl Access {
    pub(super) fn new(provider: &Provider, source: LoginSource, route: Route, credential: Credential) -> Self {
        let mut access = Self { source, route, folder: None, credential, handed_out: Mutex::default() };
        access.folder = access.login().and_then(|login| login.folder_for(provider));
        access
    }

    /// Fails, and names the way in, unless there is a login or none is needed.
    pub fn require(self, provider: &Provider) -> Result<Self, RpcError> {
        let (name, way_in) = (&provider.name, how_to_log_in(&provider.name));
        Err(RpcError::login_needed(match &self.source {
            LoginSource::Missing => {
                let variable = key_variable(provider).map(|variable| format!(", or export {variable}"));
                format!("there is no login for `{name}`: {way_in}{}", variable.unwrap_or_default())
            }
            LoginSource::Ended { reason } => format!("the login for `{name}` has ended ({reason}): {way_in}"),
            _ => return Ok(self),
        }))
    }

    /// The bearer token, if the provider takes one. `refused` is one that it has just turned down.
    pub async fn token(&self, refused: Option<&Token>) -> Result<Option<Token>, Error> {
        let Credential::Account(account) = &self.credential else { return Ok(None) };
        let token = account.token(&self.route, refused).await?;
        let mut handed_out = self.handed_out.lock();
        if let Some(Token { value, .. }) = &token
            && handed_out.front().is_none_or(|last| last.expose_secret() != value)
        {
            handed_out.push_front(value.as_str().into());
            handed_out.truncate(REMEMBERED_TOKENS);
        }
        Ok(token)
    }

    pub fn renews(&self) -> bool {
        self.login().is_some_and(|login| login.grant.renews())
    }

    pub fn is_api_key(&self) -> bool {
        self.login().is_some_and(|login| matches!(login.grant, Grant::ApiKey { .. }))
    }

    pub fn local_model(&self) -> Option<LocalModel> {
        match &self.login()?.grant {
            Grant::Local(model) => Some(model.clone()),
            _ => None,
        }
    }

    /// Some providers quote the key in their errors.
    pub fn redact(&self, text: &str) -> String {
        exchange::redact(text, self.handed_out.lock().iter().map(ExposeSecret::expose_secret))
    }

    pub(super) fn login(&self) -> Option<Arc<Login>> {
        match &self.credential {
            Credential::Account(account) => account.login(),
            Credential::None => None,
        }
    }
}
