//! Logins: one file for each provider, mode 0600. They stay out of sled, which does not scrub.

mod access;
mod account;
mod chatgpt;
mod command;
mod exchange;
pub mod gigachat;
mod jwt;
mod key;
mod login;
mod oauth;
mod sign_in;
mod yandex;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use agentd_protocol::{
    method::{Env, LoggedOut, LoginSource, ProviderInfo},
    paths::Paths,
};
use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};

pub use self::{
    access::Access,
    exchange::{Error, ErrorKind},
    login::{Grant, LocalModel, Login, Token},
    sign_in::Attempt,
};
use self::{access::Credential, account::Account};
use crate::{
    config::{AuthKind, Provider},
    http::{Clients, Network, Route},
};

pub struct Logins {
    folder: PathBuf,
    clients: Arc<Clients>,
    /// Read from disk at first use.
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    /// Each refresh holds it for reading.
    refreshes: Arc<RwLock<()>>,
    /// Wakes those who wait for a new login.
    pub changed: Notify,
}

impl Logins {
    pub fn new(paths: &Paths) -> Self {
        Self {
            folder: paths.state_dir.join("logins"),
            clients: Arc::default(),
            accounts: Mutex::default(),
            refreshes: Arc::default(),
            changed: Notify::new(),
        }
    }

    /// A stored login always wins over a key that the client exports, so billing never switches.
    pub fn access(&self, provider: &Provider, env: &Env) -> Result<Access> {
        let account = self.account(provider)?;
        if let Some(login) = account.login().filter(|login| login.suits(provider)) {
            let source = login.end().map_or(LoginSource::Stored, |reason| LoginSource::Ended { reason });
            return Ok(self.access_by(provider, env, source, account));
        }
        let source = match (provider.auth_kind(), exported_key(provider, env)) {
            (None | Some(AuthKind::None), _) => LoginSource::NotNeeded,
            (_, None) => LoginSource::Missing,
            (_, Some((variable, key))) => {
                let login = Login::exported(provider, key, env).with_context(|| format!("${variable} is no key"))?;
                let account = Account::in_memory(&provider.name, login, &self.refreshes);
                return Ok(self.access_by(provider, env, LoginSource::Environment { variable }, account));
            }
        };
        Ok(Access::new(provider, source, self.route(provider, env), Credential::None))
    }

    /// Access by a login that is not stored yet, in order to prove it.
    pub fn try_out(&self, provider: &Provider, login: Login) -> Access {
        let account = Account::in_memory(&provider.name, login, &self.refreshes);
        self.access_by(provider, &Env::new(), LoginSource::Stored, account)
    }

    /// Makes a login that was tried out the provider's own.
    pub async fn store(&self, provider: &Provider, tried: &Access) -> Result<()> {
        let Credential::Account(tried) = &tried.credential else { return Ok(()) };
        let login = tried.hand_over().await;
        self.account(provider)?.replace(login).await.map(|_| self.changed.notify_waiters())
    }

    pub async fn log_out(&self, provider: &Provider, env: &Env) -> Result<LoggedOut> {
        let login = self.account(provider)?.replace(None).await?;
        let mut not_revoked = None;
        if let Some(login) = &login {
            let route = Route::new(&self.clients, provider, Network::of(env).or(&login.network));
            not_revoked = login.revoke(&route).await.err().map(|error| error.message);
        }
        Ok(LoggedOut { had_login: login.is_some(), not_revoked, login: self.info(provider, env).login })
    }

    pub fn info(&self, provider: &Provider, env: &Env) -> ProviderInfo {
        let access = self.access(provider, env);
        let login = access.as_ref().ok().filter(|access| access.source == LoginSource::Stored).and_then(Access::login);
        ProviderInfo {
            name: provider.name.clone(),
            base_url: provider.public_url(),
            login: access
                .map_or_else(|error| LoginSource::Ended { reason: format!("{error:#}") }, |access| access.source),
            description: login.as_ref().map(|login| login.describe(provider)),
            expires_at: login.as_ref().and_then(|login| login.token.as_ref()?.expires_at),
            renews: login.as_ref().is_some_and(|login| login.grant.renews()),
            ignored_variable: login.and_then(|_| Some(exported_key(provider, env)?.0)),
        }
    }

    /// The way to the provider for a client with these variables, before any login.
    pub fn route(&self, provider: &Provider, env: &Env) -> Route {
        Route::new(&self.clients, provider, Network::of(env))
    }

    /// Waits for the refreshes in flight, whose new tokens would otherwise be lost, and holds back any others.
    pub async fn close(&self) {
        std::mem::forget(self.refreshes.write().await);
    }

    fn access_by(&self, provider: &Provider, env: &Env, source: LoginSource, account: Arc<Account>) -> Access {
        let network = account.login().map(|login| Network::of(env).or(&login.network)).unwrap_or_default();
        Access::new(provider, source, Route::new(&self.clients, provider, network), Credential::Account(account))
    }

    fn account(&self, provider: &Provider) -> Result<Arc<Account>> {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.get(&provider.name) {
            return Ok(account.clone());
        }
        let account =
            Account::load(&provider.name, self.folder.join(format!("{}.json", provider.name)), &self.refreshes)?;
        accounts.insert(provider.name.clone(), account.clone());
        Ok(account)
    }
}

pub fn how_to_log_in(provider: &str) -> String {
    format!("run `agentctl login {provider}`")
}

/// The client's variable that can stand in for a stored login.
fn key_variable(provider: &Provider) -> Option<String> {
    let auth = provider.auth.as_ref()?;
    let by_name = || format!("{}_API_KEY", provider.name.to_uppercase().replace(['-', '.'], "_"));
    match auth.kind? {
        AuthKind::ApiKey => Some(auth.env.clone().unwrap_or_else(by_name)),
        AuthKind::Yandex | AuthKind::Gigachat => auth.env.clone(),
        _ => None,
    }
}

fn exported_key<'a>(provider: &Provider, env: &'a Env) -> Option<(String, &'a str)> {
    let variable = key_variable(provider)?;
    let key = env.get(&variable).filter(|key| !key.trim().is_empty())?;
    Some((variable, key))
}
