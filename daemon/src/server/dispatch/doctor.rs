//! The checks of `agentctl doctor`. Each tries the real thing, and none costs a paid request.

use agentd_protocol::{
    method::{Doctor, Env, Finding, LoginSource},
    rpc::RpcError,
};
use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;

use super::Api;
use crate::{config::Provider, files, sandbox};

impl Api {
    pub(super) async fn examine(&self, Doctor { only_sandbox, env }: &Doctor) -> Vec<Finding> {
        let config = self.services.config();
        let bubblewrap = config.as_ref().ok().and_then(|config| config.sandbox(None).bubblewrap);
        let trial = sandbox::trial(&self.services.paths, bubblewrap).await.map(|()| "a command ran in it".into());
        if *only_sandbox {
            return vec![finding("sandbox", trial)];
        }
        let mut findings = vec![
            finding(
                "config",
                config.as_ref().map_err(|error| anyhow!(error.clone())).map(|config| config.path.display().to_string()),
            ),
            finding("store", self.examine_store().await),
            finding("sandbox", trial),
        ];
        if let Ok(config) = &config {
            let no_model =
                "there is no default model: run `agentctl login`, or `agentctl login local` for one with no account";
            findings.push(finding("model", config.model.clone().context(no_model)));
            let providers = self.services.models.providers_in_use(config, env);
            let results = join_all(providers.iter().map(|provider| self.examine_login(provider, env))).await;
            findings.extend(
                providers
                    .iter()
                    .zip(results)
                    .map(|(provider, result)| finding(&format!("login {}", provider.name), result)),
            );
        }
        findings
    }

    async fn examine_store(&self) -> Result<String> {
        self.store.flush().await?;
        let conversations = self.registry.list().await?.len();
        let probe = self.services.paths.state_dir.join("write-test");
        let written = files::replace_durably(&probe, &[0; 1 << 16]).and_then(|()| files::remove_durably(&probe));
        written.map_err(|error| {
            anyhow!("cannot write in {}: {error}; make room there", self.services.paths.state_dir.display())
        })?;
        Ok(format!("{conversations} conversations in {}", self.services.paths.state_dir.display()))
    }

    async fn examine_login(&self, provider: &Provider, env: &Env) -> Result<String> {
        let mut model = self.services.models.reach(provider, env)?;
        let seen = match model.access.local_model() {
            Some(local) => {
                model.select(&local.name).await.map_err(RpcError::from)?;
                model.load().await.map_err(RpcError::from)?;
                "it answers".into()
            }
            None => format!("it lists {} models", self.models_of(provider, env).await?.len()),
        };
        let info = self.services.models.logins.info(provider, env);
        let login = match info.login {
            LoginSource::Environment { variable } => format!("${variable}"),
            _ => info.description.unwrap_or_else(|| "no login needed".into()),
        };
        Ok(format!("{login}; {seen}"))
    }
}

fn finding(check: &str, result: Result<String>) -> Finding {
    Finding { check: check.to_owned(), ok: result.is_ok(), detail: result.unwrap_or_else(|error| format!("{error:#}")) }
}
