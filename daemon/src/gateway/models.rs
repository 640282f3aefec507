//! From the name that a tool asks for to the model that answers, and the list of those that it may name.

use std::{sync::Arc, time::Duration};

use agentd_protocol::{method::Rights, rpc::RpcError};
use axum::{
    extract::Path,
    http::{HeaderMap, StatusCode},
};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Caller, delivery::Json, error::ApiError};
use crate::{
    config::{self, Config, Provider},
    provider::Model,
};

/// A provider that takes longer is left out of the list.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

impl Caller {
    pub async fn connect(&self, asked: Option<String>) -> Result<Arc<Model>, ApiError> {
        let name = self.resolve(asked.as_deref().unwrap_or_default())?;
        let model = self.gateway.services.models.connect(&self.config, &name, &self.key.env).await?;
        Ok(Arc::new(model.for_key(&self.key.info.name)))
    }

    fn resolve(&self, asked: &str) -> Result<String, ApiError> {
        let Rights { only, .. } = &self.key.info.rights;
        let (gateway, is_known) = (&self.config.gateway, self.config.split_model(asked).is_ok());
        let alias = || gateway.alias(asked).filter(|model| self.key.allows(model));
        let name = is_known.then(|| asked.to_owned()).or_else(alias).or_else(|| self.default_model());
        let name = name.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "model_not_found", no_default().message))?;
        if !self.key.allows(&name) {
            return Err(ApiError::forbidden(format!("this key may use only {}", only.join(", "))).at("model"));
        }
        Ok(name)
    }

    fn default_model(&self) -> Option<String> {
        let Rights { model, only, .. } = &self.key.info.rights;
        let allowed = self.config.model.as_ref().filter(|model| self.key.allows(model));
        model.as_ref().or(allowed).or(only.iter().find(|model| !model.contains('*'))).cloned()
    }

    /// `told` is the window in the provider's own list.
    fn show(&self, id: &str, model: &str, told: Option<u64>, headers: &HeaderMap) -> Option<Value> {
        let (provider, name) = self.config.split_model(model).ok().filter(|_| self.key.allows(model))?;
        let window = told.unwrap_or_else(|| self.gateway.services.windows.of(provider, name));
        Some(match headers.contains_key("anthropic-version") {
            true => json!({
                "id": id, "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z",
                "lifecycle": "active", "max_input_tokens": window,
            }),
            false => {
                json!({"id": id, "object": "model", "created": 0, "owned_by": provider.name, "context_window": window})
            }
        })
    }
}

pub async fn list(caller: Caller, headers: HeaderMap) -> Json {
    let (models, env) = (&caller.gateway.services.models, &caller.key.env);
    let list =
        async |provider: &Provider| timeout(LIST_TIMEOUT, models.reach(provider, env).ok()?.list()).await.ok()?.ok();
    let listed = join_all(models.providers_in_use(&caller.config, env).into_iter().map(list)).await;
    let listed = listed.into_iter().flatten().flatten();
    let mut named: Vec<_> =
        listed.map(|model| (format!("{}/{}", model.provider, model.name), model.context_window)).collect();
    // Tools take the first for the default.
    if let Some(default) = caller.default_model() {
        let place = named.iter().position(|(name, _)| *name == default);
        let first = place.map_or((default, None), |place| named.remove(place));
        named.insert(0, first);
    }
    let aliases = caller.config.gateway.exact_aliases();
    let aliases = aliases.filter_map(|alias| caller.show(alias, &caller.config.gateway.alias(alias)?, None, &headers));
    let named = named.iter().filter_map(|(name, window)| caller.show(name, name, *window, &headers));
    Json(super::page::whole(named.chain(aliases).collect(), false))
}

pub async fn get(caller: Caller, Path(asked): Path<String>, headers: HeaderMap) -> Result<Json, ApiError> {
    let name = caller.resolve(&asked)?;
    caller
        .show(&name, &name, None, &headers)
        .map(Json)
        .ok_or_else(|| ApiError::not_found(format!("there is no `{name}`")))
}

/// Catches a mistyped provider when a key is made, rather than at its first request.
pub fn check(config: &Config, Rights { model, only, .. }: &Rights) -> Result<(), RpcError> {
    model
        .iter()
        .chain(only)
        .filter(|name| !name.starts_with('*'))
        .try_for_each(|name| config.split_model(name).map(drop))?;
    match model {
        Some(model) if !only.is_empty() && !only.iter().any(|pattern| config::matches(pattern, model)) => {
            Err(RpcError::invalid(format!("the key's default, `{model}`, is not among the models that it may use")))
        }
        _ => Ok(()),
    }
}

pub fn no_default() -> RpcError {
    RpcError::invalid("there is no default model: name one as PROVIDER/MODEL, or run `agentctl login`")
}
