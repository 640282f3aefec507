//! The methods for providers and their logins.

use agentd_protocol::method::*;
use anyhow::Result;

use super::{Api, Call, route};
use crate::config::Config;

impl Api {
    pub(super) async fn handle_logins(&self, call: &mut Call<'_>) {
        route! { call:
            SetKey => request => self.set_key(request).await?,
            LoginStatus => request => self.login_status(&request.env)?,
        }
    }

    async fn set_key(&self, request: SetKey) -> Result<Done> {
        let (config, models) = (Config::load(&self.paths)?, self.models.clone());
        tokio::task::spawn_blocking(move || {
            models.logins.set_key(config.provider(&request.provider)?, &request.key, &request.env)
        })
        .await??;
        Ok(Done {})
    }

    fn login_status(&self, env: &Env) -> Result<Providers> {
        let config = Config::load(&self.paths)?;
        let providers = config.providers.values().map(|provider| ProviderInfo {
            name: provider.name.clone(),
            base_url: provider.public_url(),
            login: self.models.logins.access(provider, env).map_or(LoginSource::Missing, |access| access.source),
        });
        Ok(Providers { providers: providers.collect(), config: config.path, model: config.model })
    }
}
