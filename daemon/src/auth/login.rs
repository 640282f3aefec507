//! What a login's file holds. None of it is `Debug`, so none of it can slip into a log.

use std::{path::PathBuf, time::Duration};

use agentd_protocol::{method::Env, rpc::RpcError};
use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, command, gigachat, key, oauth, yandex};
use crate::{
    clock::now,
    config::{AuthKind, Provider, ToolSupport},
    http::{Network, Route},
};

/// A token is renewed this long before it expires, or halfway through a short life.
const RENEWAL_MARGIN: Duration = Duration::from_secs(600);

/// What a request may need to arrive with its token still good.
const TRAVEL_MARGIN: Duration = Duration::from_secs(30);

/// Stands in for a lifetime that has run out on arrival, which means that a clock is wrong.
const FALLBACK_LIFETIME: Duration = Duration::from_secs(60);
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    #[serde(flatten)]
    pub grant: Grant,
    pub(super) token: Option<Token>,
    #[serde(default)]
    pub(super) network: Network,
    /// Whom the provider knows the user as.
    pub(super) user: Option<String>,
    pub(super) folder: Option<String>,
    /// The provider's definite rejection.
    pub(super) ended: Option<String>,
}

/// What tokens are made from. Each holds its own addresses, so a secret goes only where it came from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Grant {
    ApiKey {
        key: String,
    },
    Command(command::Helper),
    Oauth(oauth::Session),
    Yandex(yandex::Identity),
    Gigachat(gigachat::Key),
    Local(LocalModel),
    /// Stands for a file that cannot be read.
    Damaged,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LocalModel {
    /// Absent where the user's own Ollama serves the model.
    pub program: Option<PathBuf>,
    pub name: String,
}

/// Times are milliseconds since the Unix epoch: the monotonic clock stands still while a machine sleeps.
#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub value: String,
    pub expires_at: Option<u64>,
    pub(super) renew_at: Option<u64>,
}

impl Login {
    pub fn new(grant: Grant, env: &Env) -> Self {
        Self { grant, token: None, network: Network::of(env), user: None, folder: None, ended: None }
    }

    /// The login that an exported key amounts to.
    pub(super) fn exported(provider: &Provider, key: &str, env: &Env) -> Result<Self, RpcError> {
        let grant = match provider.auth.as_deref() {
            Some(auth) if auth.kind == Some(AuthKind::Gigachat) => Grant::Gigachat(gigachat::Key::new(auth, key)?),
            _ => Grant::ApiKey { key: key::clean(key)?.to_owned() },
        };
        Ok(Self { folder: env.get("YC_FOLDER_ID").cloned(), ..Self::new(grant, env) })
    }

    /// False once the config asks for another kind of login.
    pub(super) fn suits(&self, provider: &Provider) -> bool {
        match (&self.grant, provider.auth_kind()) {
            (_, Some(AuthKind::None)) => false,
            (Grant::Command(helper), Some(AuthKind::Command)) => {
                provider.auth.as_ref().is_some_and(|auth| auth.command.as_ref() == Some(&helper.command))
            }
            (Grant::Damaged, _)
            | (Grant::ApiKey { .. }, None | Some(AuthKind::ApiKey))
            | (Grant::Oauth(_), Some(AuthKind::Oauth | AuthKind::Chatgpt))
            | (Grant::ApiKey { .. } | Grant::Command(_) | Grant::Oauth(_) | Grant::Yandex(_), Some(AuthKind::Yandex))
            | (Grant::Gigachat(_), Some(AuthKind::Gigachat))
            | (Grant::Local(_), Some(AuthKind::Local)) => true,
            _ => false,
        }
    }

    /// Why it no longer works.
    pub(super) fn end(&self) -> Option<String> {
        let has_expired = self.token.as_ref().and_then(|token| token.expires_at).is_some_and(|time| time <= now());
        self.ended.clone().or_else(|| (has_expired && !self.grant.renews()).then(|| "its token has expired".into()))
    }

    pub(super) fn folder_for(&self, provider: &Provider) -> Option<String> {
        let auth = provider.auth.as_ref().filter(|auth| auth.kind == Some(AuthKind::Yandex))?;
        auth.folder.clone().or_else(|| self.folder.clone())
    }

    pub(super) fn describe(&self, provider: &Provider) -> String {
        let way = match &self.grant {
            Grant::ApiKey { .. } => "stored key".into(),
            Grant::Command(helper) => format!("from {}", helper.program.display()),
            Grant::Oauth(_) => "OAuth".into(),
            Grant::Yandex(identity) => identity.describe(),
            Grant::Gigachat(key) => format!("authorization key, {}", key.scope),
            Grant::Local(LocalModel { name, .. }) if provider.quirks(name).tools == ToolSupport::None => {
                format!("{name}, chat only: it runs without tools")
            }
            Grant::Local(LocalModel { name, .. }) => name.clone(),
            Grant::Damaged => "damaged".into(),
        };
        let folder = self.folder_for(provider).map(|folder| format!("folder {folder}"));
        [Some(way), self.user.clone(), folder].into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    /// The same login with a new token.
    pub(super) async fn renewed(mut self, route: &Route) -> Result<Self, Error> {
        self.token = Some(match &mut self.grant {
            Grant::Command(helper) => helper.run(&self.network).await?,
            Grant::Oauth(session) => session.refresh(route).await?,
            Grant::Yandex(identity) => identity.exchange(route).await?,
            Grant::Gigachat(key) => key.exchange(route).await?,
            Grant::ApiKey { .. } | Grant::Local(_) | Grant::Damaged => {
                return Err(Error::new(ErrorKind::NeedsUser, "the login cannot be renewed"));
            }
        });
        Ok(self)
    }

    pub(super) async fn revoke(&self, route: &Route) -> Result<(), Error> {
        match (&self.grant, &self.token) {
            (Grant::Oauth(session), Some(token)) => session.revoke(route, token).await,
            (Grant::Yandex(identity), Some(token)) if token.is_usable() => identity.revoke(route, token).await,
            _ => Ok(()),
        }
    }
}

impl Grant {
    pub(super) fn renews(&self) -> bool {
        match self {
            Self::Command(_) | Self::Yandex(_) | Self::Gigachat(_) => true,
            Self::Oauth(session) => session.can_refresh(),
            Self::ApiKey { .. } | Self::Local(_) | Self::Damaged => false,
        }
    }
}

impl Token {
    /// One that is renewed ahead of its expiry. It goes into a header, so it has to look like a token.
    pub(super) fn new(value: Option<&str>, expires_at: u64) -> Result<Self, Error> {
        let value = value.and_then(|value| key::clean(value).ok());
        let value = value.ok_or_else(|| Error::new(ErrorKind::Passing, "the answer holds no token"))?;
        let now = now();
        let lifetime = if expires_at > now { expires_at - now } else { millis(FALLBACK_LIFETIME) };
        let renew_in = (lifetime - millis(RENEWAL_MARGIN).min(lifetime / 2)).max(millis(MIN_RENEWAL_INTERVAL));
        Ok(Self { value: value.to_owned(), expires_at: Some(now + lifetime), renew_at: Some(now + renew_in) })
    }

    pub(super) fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|time| time <= now())
    }

    pub(super) fn is_usable(&self) -> bool {
        self.expires_at.is_none_or(|expires_at| {
            let grace = expires_at.saturating_sub(self.renew_at.unwrap_or(expires_at));
            now() + millis(TRAVEL_MARGIN).min(grace / 2) < expires_at
        })
    }
}

pub(super) fn after(duration: Duration) -> u64 {
    now().saturating_add(millis(duration))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_any_lifetime_is_usable_at_first_and_renewed_at_a_sane_rate() {
        for (lifetime, renewal) in [(0, 30), (2, 1), (60, 30), (1800, 1200), (3600, 3000)] {
            let token = Token::new(Some("t"), after(Duration::from_secs(lifetime))).unwrap();
            assert!(token.is_usable() && !token.is_due());
            assert_eq!((token.renew_at.unwrap() - now() + 500) / 1000, renewal);
        }
    }
}
