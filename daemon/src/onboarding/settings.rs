//! The picker, and what a login adds to the config.

use std::path::Path;

use agentd_protocol::rpc::RpcError;
use anyhow::{Result, bail};

use super::Onboarding;
use crate::{
    auth::{Attempt, gigachat},
    config::{self, AuthKind, Config, Draft, Provider},
};

const NEW_ENDPOINT: &str = "another OpenAI-compatible endpoint";
const NEW_OAUTH_CLIENT: &str = "an endpoint behind your own OAuth server";
const NEW_ACCOUNT: &str = "a further account of a provider above";

/// GigaChat's limit for a company.
const COMPANY_CONCURRENCY: i64 = 10;

const NAME_A_PROVIDER: &str = "name the provider, as in `agentctl login local`: `agentctl status` lists them";

impl Onboarding<'_> {
    /// The name of the provider, whose settings are then complete in the draft.
    pub(super) async fn settle_provider(&self, draft: &mut Draft) -> Result<String> {
        let (request, config) = (self.request, draft.config()?);
        let name = match &request.provider {
            Some(name) => name.clone(),
            None => self.pick(&config, draft).await?,
        };
        if let Some(preset) = &request.preset {
            refuse_if_taken(&config, &name)?;
            draft.set(&name, "preset", preset);
        }
        let config = draft.config()?;
        let provider = config.provider(&name)?;
        let only_for = |flag: &str, is_given: bool, kinds: &[AuthKind]| match is_given
            && !kinds.iter().any(|kind| provider.signs_in_by(*kind))
        {
            true => Err(RpcError::invalid(format!("`{name}` takes no {flag}"))),
            false => Ok(()),
        };
        only_for("--folder", request.folder.is_some(), &[AuthKind::Yandex])?;
        only_for("--scope", request.scope.is_some(), &[AuthKind::Gigachat])?;
        only_for("--ollama", request.ollama.is_some(), &[AuthKind::Local])?;
        only_for("--client-id", request.client_id.is_some(), &[AuthKind::Oauth, AuthKind::Yandex, AuthKind::Gigachat])?;
        only_for("--with-key", request.key.is_some() && provider.signs_in_by(AuthKind::Local), &[])?;

        if let Some(client_id) = &request.client_id {
            draft.set(&name, "auth.client_id", client_id);
        }
        if let Some(file) = &request.ca_file {
            set_ca_file(draft, &name, file)?;
        }
        if let Some(address) = request.ollama.as_ref().filter(|ollama| !ollama.starts_with('/')) {
            draft.set(
                &name,
                "base_url",
                if address.contains("://") { address.clone() } else { format!("http://{address}") },
            );
        }
        if provider.signs_in_by(AuthKind::Gigachat) && !request.keep {
            self.settle_gigachat(provider, draft).await?;
        }
        Ok(name)
    }

    async fn pick(&self, config: &Config, draft: &mut Draft) -> Result<String> {
        let mut providers: Vec<_> = config.providers.values().collect();
        providers.sort_by_key(|provider| {
            (!provider.signs_in_by(AuthKind::Local), provider.auth.is_none() && !provider.is_configured)
        });
        let describe = |provider: &&Provider| {
            let has_login = self.models.logins.info(provider, &self.request.env).login.has_credential();
            let title = provider.title.clone().unwrap_or_else(|| provider.public_url());
            format!("{:<21}{title}{}", provider.name, if has_login { " (has a login)" } else { "" })
        };
        let additions = [NEW_ENDPOINT, NEW_OAUTH_CLIENT, NEW_ACCOUNT];
        let choices: Vec<_> =
            providers.iter().map(describe).chain(additions.map(|what| format!("{:<21}{what}", "(add)"))).collect();
        let index = self.dialog.choose("Provider", &choices, None, NAME_A_PROVIDER).await?;
        let Some(addition) = index.checked_sub(providers.len()) else { return Ok(providers[index].name.clone()) };

        let ask = |question| self.dialog.ask(question, NAME_A_PROVIDER);
        let name = ask("A name for it, as in NAME/MODEL").await?;
        refuse_if_taken(config, &name)?;
        if additions[addition] == NEW_ACCOUNT {
            let presets: Vec<_> = config::presets().keys().cloned().collect();
            draft.set(
                &name,
                "preset",
                &presets[self.dialog.choose("An account of", &presets, None, NAME_A_PROVIDER).await?],
            );
            return Ok(name);
        }
        let apis =
            ["chat       /chat/completions, which nearly every server has", "responses  /responses"].map(String::from);
        draft.set(&name, "base_url", ask("Its address, which usually ends in /v1").await?);
        draft.set(
            &name,
            "api",
            ["chat", "responses"][self.dialog.choose("Its API", &apis, Some(0), NAME_A_PROVIDER).await?],
        );
        draft.config()?;
        if additions[addition] == NEW_OAUTH_CLIENT {
            draft.set(&name, "auth.kind", "oauth");
            draft.set(&name, "auth.issuer", ask("The issuer's address").await?);
            draft.set(&name, "auth.client_id", ask("The client id").await?);
            let scopes = ask("Scopes [openid offline_access]").await?;
            draft.set_list(
                &name,
                "auth.scopes",
                if scopes.is_empty() { "openid offline_access" } else { &scopes }.split_whitespace(),
            );
        } else if self.dialog.confirm("Does it take an API key?", false).await {
            draft.set(&name, "auth.kind", "api-key");
        }
        Ok(name)
    }

    async fn settle_gigachat(&self, provider: &Provider, draft: &mut Draft) -> Result<()> {
        let (name, request, dialog) = (&provider.name, self.request, self.dialog);
        if dialog.is_person && provider.ca_file.is_none() && request.ca_file.is_none() {
            dialog.say("GigaChat needs the Russian Trusted Root CA, from https://www.gosuslugi.ru/crt. It is trusted for this provider alone.").await;
            let typed = dialog.ask("Its file, or Enter if this system trusts it already", "pass --ca-file").await?;
            if !typed.is_empty() {
                set_ca_file(draft, name, &Attempt::new(&self.models.logins, provider, request, dialog).path(&typed))?;
            }
        }
        let index = match &request.scope {
            Some(scope) => {
                let scope = format!("GIGACHAT_API_{}", scope.to_uppercase().trim_start_matches("GIGACHAT_API_"));
                let index = gigachat::SCOPES.iter().position(|(known, _)| *known == scope);
                index.ok_or_else(|| RpcError::invalid("--scope is PERS, B2B or CORP"))?
            }
            None if dialog.is_person && provider.auth.as_ref().is_some_and(|auth| auth.scopes.is_none()) => {
                let choices = gigachat::SCOPES.map(|(scope, whom)| format!("{scope:<19}{whom}"));
                dialog.choose("The key's scope", &choices, Some(0), "pass --scope").await?
            }
            None => return Ok(()),
        };
        draft.set_list(name, "auth.scopes", [gigachat::SCOPES[index].0]);
        draft.set(name, "max_concurrent_requests", if index == 0 { 1 } else { COMPANY_CONCURRENCY });
        Ok(())
    }
}

fn refuse_if_taken(config: &Config, name: &str) -> Result<()> {
    if config.providers.contains_key(name) {
        bail!(RpcError::invalid(format!(
            "there is a provider `{name}` already: `agentctl login {name}` signs in to it"
        )));
    }
    Ok(())
}

fn set_ca_file(draft: &mut Draft, provider: &str, file: &Path) -> Result<(), RpcError> {
    draft.set(provider, "ca_file", file.to_str().ok_or_else(|| RpcError::invalid("the CA file's path is not UTF-8"))?);
    Ok(())
}
