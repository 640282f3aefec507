//! The methods for providers, their logins and their models.

use std::time::Duration;

use agentd_protocol::{method::*, rpc::RpcError};
use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{Api, Call, route};
use crate::{
    auth,
    config::Provider,
    onboarding::Onboarding,
    provider::{Failure, Kind},
    server::connection::Client,
};

/// For a listing, which even a slow model's server gives at once.
const LIST_TIMEOUT: Duration = Duration::from_secs(45);

impl Api {
    pub(super) async fn handle_logins(&self, call: &mut Call<'_>) {
        let client = call.client;
        // The large futures are boxed, or every request would carry their size.
        route! { call:
            LogIn => request => Box::pin(self.log_in(&request, client)).await?,
            LoginAnswer => answer => {
                client.login_answers.send_replace(Some(answer));
                Done {}
            },
            LogOut => request => {
                let config = self.services.config()?;
                Box::pin(self.services.models.logins.log_out(config.provider(&request.provider)?, &request.env)).await?
            },
            LoginStatus => request => {
                let config = self.services.config()?;
                let providers = config.providers.values().map(|provider| self.services.models.logins.info(provider, &request.env));
                Providers { providers: providers.collect(), config: config.path.clone(), model: config.model.clone() }
            },
            GetToken => request => Box::pin(self.token(&request)).await?,
            ListModels => request => Box::pin(self.list_models(&request)).await?,
        }
    }

    async fn log_in(&self, request: &LogIn, client: &Client) -> Result<Done> {
        let onboarding = Onboarding {
            paths: &self.services.paths,
            models: &self.services.models,
            request,
            dialog: &client.dialog(),
        };
        client.hung_up.run_until_cancelled(onboarding.run()).await.context("the client has gone")??;
        Ok(Done {})
    }

    async fn token(&self, GetToken { provider: name, env }: &GetToken) -> Result<FreshToken> {
        let config = self.services.config()?;
        let provider = config.provider(name)?;
        let token = self.services.models.logins.access(provider, env)?.require(provider)?.token(None).await.map_err(
            |error| {
                let failure = Failure::from(error);
                let advice =
                    if failure.kind == Kind::Login { auth::how_to_log_in(name) } else { "the login is kept".into() };
                RpcError { message: format!("{name}: {failure}; {advice}"), ..failure.into() }
            },
        )?;
        let token = token.ok_or_else(|| RpcError::invalid(format!("`{name}` takes no token")))?;
        Ok(FreshToken { token: token.value, expires_at: token.expires_at })
    }

    async fn list_models(&self, ListModels { provider, env }: &ListModels) -> Result<ModelList> {
        let config = self.services.config()?;
        if let Some(name) = provider {
            return Ok(ModelList { models: self.models_of(config.provider(name)?, env).await?, problems: Vec::new() });
        }
        let mut list = ModelList::default();
        for listed in join_all(
            self.services
                .models
                .providers_in_use(&config, env)
                .into_iter()
                .map(|provider| self.models_of(provider, env)),
        )
        .await
        {
            match listed {
                Ok(models) => list.models.extend(models),
                Err(error) => list.problems.push(format!("{error:#}")),
            }
        }
        Ok(list)
    }

    pub(super) async fn models_of(&self, provider: &Provider, env: &Env) -> Result<Vec<ModelInfo>> {
        let listed = timeout(LIST_TIMEOUT, self.services.models.reach(provider, env)?.list()).await;
        let silent = |_| anyhow!("{} does not answer: check the network and base_url", provider.public_url());
        Ok(listed.map_err(silent)?.map_err(RpcError::from)?)
    }
}
