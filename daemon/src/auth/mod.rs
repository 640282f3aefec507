//! Logins: one file for each provider, mode 0600. They stay out of sled, which does not scrub.

use std::{fs, path::PathBuf};

use agentd_protocol::{
    method::{Env, LoginSource},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, anyhow, bail};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use crate::{
    config::{AuthKind, Provider},
    files,
    http::Proxy,
};

const MAX_KEY_BYTES: usize = 16 << 10;

pub struct Logins {
    folder: PathBuf,
}

/// How to reach a provider as the user.
pub struct Access {
    pub source: LoginSource,
    pub key: Option<SecretString>,
    pub proxy: Option<Proxy>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum LoginFile {
    ApiKey { key: String, proxy: Option<Proxy> },
}

impl Logins {
    pub fn new(paths: &Paths) -> Self {
        Self { folder: paths.state_dir.join("logins") }
    }

    pub fn set_key(&self, provider: &Provider, pasted: &str, env: &Env) -> Result<()> {
        let name = &provider.name;
        if provider.auth.as_ref().is_some_and(|auth| auth.kind == AuthKind::None) {
            bail!(RpcError::invalid(format!(
                "`{name}` takes no key: set kind = \"api-key\" under [providers.{name}.auth]"
            )));
        }
        let login =
            LoginFile::ApiKey { key: clean_key(pasted)?.to_owned(), proxy: Proxy::from_env(env, &provider.base_url) };
        let path = self.file(provider);
        files::replace_durably(&path, &serde_json::to_vec(&login)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// A stored login always wins over a key that the client exports, so billing never switches.
    pub fn access(&self, provider: &Provider, env: &Env) -> Result<Access> {
        let access = |source, key: Option<&str>, recorded| Access {
            source,
            key: key.map(SecretString::from),
            proxy: Proxy::choose(provider, env, recorded),
        };
        let kind = provider.auth.as_ref().map(|auth| auth.kind);
        if kind != Some(AuthKind::None)
            && let Some(LoginFile::ApiKey { key, proxy }) = self.read(provider)?
        {
            return Ok(access(LoginSource::Stored, Some(&key), proxy));
        }
        if kind != Some(AuthKind::ApiKey) {
            return Ok(access(LoginSource::NotNeeded, None, None));
        }
        let variable = key_variable(provider);
        match env.get(&variable).filter(|key| !key.trim().is_empty()) {
            Some(key) => {
                let key = clean_key(key).with_context(|| format!("${variable} is no key"))?;
                Ok(access(LoginSource::Environment { variable }, Some(key), None))
            }
            None => Ok(access(LoginSource::Missing, None, None)),
        }
    }

    fn read(&self, provider: &Provider) -> Result<Option<LoginFile>> {
        let path = self.file(provider);
        let bytes = files::if_present(fs::read(&path)).with_context(|| format!("cannot read {}", path.display()))?;
        // serde's message could quote the key.
        let damaged =
            |_| anyhow!(RpcError::login_needed(format!("{} is damaged: {}", path.display(), how_to_log_in(provider))));
        bytes.map(|bytes| serde_json::from_slice(&bytes).map_err(damaged)).transpose()
    }

    fn file(&self, provider: &Provider) -> PathBuf {
        self.folder.join(format!("{}.json", provider.name))
    }
}

pub fn how_to_log_in(provider: &Provider) -> String {
    format!("run `agentctl login {} --with-key`", provider.name)
}

pub fn key_variable(provider: &Provider) -> String {
    let configured = provider.auth.as_ref().and_then(|auth| auth.env.clone());
    configured.unwrap_or_else(|| format!("{}_API_KEY", provider.name.to_uppercase().replace(['-', '.'], "_")))
}

/// A key as people paste it: with spaces, quotes, a line end or the header's `Bearer`.
fn clean_key(pasted: &str) -> Result<&str, RpcError> {
    let key = pasted.trim_matches(|c: char| c.is_whitespace() || "\"'“”\u{feff}".contains(c));
    let key = key.strip_prefix("Bearer ").unwrap_or(key);
    let problem = if key.is_empty() {
        "the key is empty"
    } else if key.len() > MAX_KEY_BYTES {
        "the key is longer than 16 KiB"
    } else if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        "the key holds a space, a line break or a character outside ASCII"
    } else {
        return Ok(key);
    };
    Err(RpcError::invalid(format!("{problem}: give the key alone, as the provider shows it")))
}
