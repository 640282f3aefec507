//! `agentctl login`, from the choice of a provider to a login that is proven and stored.

mod catalog;
mod converter;
mod hub;
mod install;
mod local;
mod settings;
mod template;
mod trial;

use agentd_protocol::{
    method::{LogIn, ModelInfo},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Result, anyhow, bail};

use crate::{
    auth::{self, Attempt},
    config::{Api, AuthKind, Config, Draft, Provider, Quirks, ToolSupport},
    dialog::Dialog,
    provider::{Failure, Kind, Model, Models},
};

/// A screenful. `agentctl models` has them all.
const MAX_LISTED_MODELS: usize = 20;

pub struct Onboarding<'a> {
    pub paths: &'a Paths,
    pub models: &'a Models,
    pub request: &'a LogIn,
    pub dialog: &'a Dialog,
}

impl Onboarding<'_> {
    /// Changes neither the config nor the stored login unless the new one is at least as good.
    pub async fn run(&self) -> Result<()> {
        self.log_in().await.map_err(|error| match error.downcast_ref::<auth::Error>() {
            Some(cause) => anyhow!(RpcError { message: format!("{error:#}"), ..Failure::from(cause.clone()).into() }),
            None => error,
        })
    }

    async fn log_in(&self) -> Result<()> {
        let (logins, request) = (&self.models.logins, self.request);
        let mut draft = Draft::new(self.paths);
        let name = self.settle_provider(&mut draft).await?;
        let config = draft.config()?;
        let provider = config.provider(&name)?;
        let attempt = Attempt::new(logins, provider, request, self.dialog);

        let mut wanted =
            request.model.as_deref().map(|model| model.strip_prefix(&format!("{name}/")).unwrap_or(model).to_owned());
        let login = match provider.auth_kind() {
            _ if request.keep => None,
            Some(AuthKind::Local) => {
                let (login, installed) = self.install_local_model(&attempt, wanted.as_deref()).await?;
                wanted = Some(installed);
                Some(login)
            }
            _ => attempt.sign_in().await?,
        };
        let is_new = login.is_some();
        let mut model = match login {
            Some(login) => self.models.reach_by(provider, logins.try_out(provider, login))?,
            None => self.models.reach(provider, &request.env)?,
        };

        let mut proof = self.prove(&mut model, wanted, &config).await;
        let mut can_work = true;
        if matches!(proof, Ok(Some(_))) && !request.skip_proof && model.is_self_hosted() {
            match self.settle_tools(&mut model, &mut draft).await {
                Ok(has_passed) => can_work = has_passed,
                Err(failure) => proof = Err(failure),
            }
        }
        let had_login = logins.info(provider, &request.env).login.has_credential();
        let chosen = match proof {
            Ok(None) if had_login && is_new && !request.skip_proof => bail!(RpcError::invalid(
                "the previous login stays, since no model is listed to test the new one with: pass -m MODEL, or --no-test"
            )),
            Ok(chosen) => chosen,
            Err(failure) => {
                let is_accepted = matches!(failure.kind, Kind::Quota | Kind::RateLimit { .. });
                let is_kept = is_new && failure.kind != Kind::Login && (is_accepted || !had_login);
                let outcome = match (is_kept, had_login && is_new) {
                    (true, _) => "the login is stored, but its test failed",
                    (false, true) => "the previous login stays, since the new one failed its test",
                    (false, false) => "nothing is stored, since the test failed",
                };
                if is_kept {
                    draft.save()?;
                    logins.store(provider, &model.access).await?;
                }
                bail!(RpcError { message: format!("{outcome}: {failure}"), ..failure.into() });
            }
        };

        let chosen = chosen.map(|chosen| format!("{name}/{chosen}"));
        let mut default = config.model.clone();
        if let Some(chosen) = chosen.as_ref().filter(|_| chosen != default)
            && (default.is_none()
                || request.make_default
                || self.dialog.confirm(&format!("Make {chosen} the default model?"), false).await)
        {
            draft.set_default_model(default.insert(chosen.clone()));
        }
        if is_new {
            logins.store(provider, &model.access).await?;
        }
        draft.save()?;
        self.report(&model, chosen.as_deref(), default.as_deref(), can_work).await;
        Ok(())
    }

    /// Chooses a model and has it answer. Returns its name, if there is one to choose.
    async fn prove(
        &self,
        model: &mut Model,
        wanted: Option<String>,
        config: &Config,
    ) -> Result<Option<String>, Failure> {
        if self.request.skip_proof {
            return Ok(wanted);
        }
        let usual = config.default_model_of(&model.provider).map(String::from);
        let chosen = match (wanted, usual) {
            (Some(wanted), _) => wanted,
            (None, Some(usual)) if !self.dialog.is_person => usual,
            (None, usual) => {
                let listed = match model.list().await {
                    // Some servers list nothing, and some keys may not list.
                    Err(Failure { kind: Kind::Rejected, message, upstream: Some(upstream), .. })
                        if (400..500).contains(&upstream.status) =>
                    {
                        self.dialog.say(format!("There is no list of models ({message}).")).await;
                        Vec::new()
                    }
                    listed => listed?,
                };
                let Some(chosen) = self.choose_model(&model.provider, &listed, usual).await else { return Ok(None) };
                chosen
            }
        };
        model.select(&chosen).await?;
        self.dialog.say(format!("Testing {}/{chosen} with one tiny request.", model.provider.name)).await;
        if model.provider.api != Api::Ollama {
            return model.prove().await.map(|()| Some(chosen));
        }
        if !model.has_template(&chosen).await? {
            let problem = format!(
                "Ollama has no chat template for {chosen}, and without one a reply never ends: give it a TEMPLATE, or \
                 take another model"
            );
            return Err(Failure::new(Kind::Rejected, problem));
        }
        model.load().await.map(|()| Some(chosen))
    }

    /// Tries the ways of calling tools, and keeps the first that works. Returns whether one did.
    async fn settle_tools(&self, model: &mut Model, draft: &mut Draft) -> Result<bool, Failure> {
        let usual = model.quirks.clone();
        if usual.tools == ToolSupport::None {
            return Ok(false);
        }
        let mut kept = None;
        for way in trial::ways(model).await {
            self.dialog.say(format!("Trying whether it can do a task with tools = \"{way}\".")).await;
            if trial::passes(model, way).await? {
                kept = Some(way);
                break;
            }
        }
        // On a server that the user has set up, a model keeps its tools, since the user may know better.
        let otherwise = if model.provider.has_private_server() { ToolSupport::None } else { usual.tools };
        let tools = kept.unwrap_or(otherwise);
        if tools != usual.tools {
            draft.set_tool_support(&model.provider.name, &model.name, tools);
        }
        model.set_quirks(Quirks { tools, ..usual });
        Ok(kept.is_some())
    }

    async fn choose_model(&self, provider: &Provider, listed: &[ModelInfo], usual: Option<String>) -> Option<String> {
        let is_offered = |name: &String| {
            listed.is_empty() || listed.iter().any(|model| model.name.trim_end_matches("/latest") == name)
        };
        let suggested =
            usual.or(provider.default_model.clone().filter(is_offered)).or_else(|| Some(listed.first()?.name.clone()));
        let describe = |model: &ModelInfo| match model.context_window {
            Some(tokens) => format!("{} ({tokens} tokens)", model.name),
            None => model.name.clone(),
        };
        let choices: Vec<_> = listed.iter().take(MAX_LISTED_MODELS).map(describe).collect();
        let more = match listed.len() - choices.len() {
            0 => String::new(),
            count => format!(", or the name of one of {count} more"),
        };
        let question =
            format!("Model{more}{}", suggested.as_ref().map(|name| format!(" [{name}]")).unwrap_or_default());
        match self.dialog.suggest(&question, &choices, "").await {
            Ok(Ok(index)) => Some(listed[index].name.clone()),
            Ok(Err(typed)) if !typed.is_empty() => Some(typed),
            _ => suggested,
        }
    }

    async fn report(&self, model: &Model, chosen: Option<&str>, default: Option<&str>, can_work: bool) {
        let name = &model.provider.name;
        let state = if can_work { "Ready." } else { "It can only chat." };
        let mut report = match (chosen, self.request.skip_proof) {
            (_, true) => format!("`{name}` is set up, untested."),
            (None, _) => {
                format!("`{name}` is set up, but untested, since it lists no model: send with -m {name}/MODEL.")
            }
            (Some(chosen), _) if default == Some(chosen) => format!("{state} The default model is {chosen}."),
            (Some(chosen), _) => format!("{state} Send with -m {chosen}."),
        };
        if !model.has_tools() {
            report += "\nThis model cannot do agent work, so it runs without tools: it runs no command and reads no file. To have it tried again, take any `tools = \"none\"` out of config.toml and log in again.";
        } else if !can_work {
            report += "\nThis model did the task in none of these ways, so do not count on it for agent work.";
        } else if model.is_self_hosted() && !self.request.skip_proof && chosen.is_some() {
            report += "\nIt made a call, used the result and stopped.";
        }
        self.dialog.say(report).await;
    }
}
