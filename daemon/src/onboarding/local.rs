//! The `local` provider's login: an Ollama, and a model in it.

use std::path::PathBuf;

use agentd_protocol::rpc::RpcError;
use anyhow::{Result, bail};

use super::{
    Onboarding,
    catalog::{self, Recipe},
    hub::{Hub, Unavailable},
    install::Installer,
};
use crate::{
    auth::{Attempt, Grant, LocalModel, Login},
    files,
};

impl Onboarding<'_> {
    /// Returns the login and the name of its model.
    pub(super) async fn install_local_model(
        &self,
        attempt: &Attempt<'_>,
        wanted: Option<&str>,
    ) -> Result<(Login, String)> {
        let (logins, provider, env) = (&self.models.logins, attempt.provider, &self.request.env);
        let before = logins.access(provider, env)?.local_model();
        let program = provider.has_private_server().then(|| self.find_ollama(before.as_ref())).transpose()?;
        let with_login = |name: String| {
            let model = LocalModel { program: program.clone(), name: name.clone() };
            (Login::new(Grant::Local(model), env), name)
        };
        let mut ollama = self.models.reach_by(provider, logins.try_out(provider, with_login(String::new()).0))?;
        let present: Vec<_> =
            ollama.list().await.map_err(RpcError::from)?.into_iter().map(|model| model.name).collect();

        let mut installer = Installer {
            ollama: &mut ollama,
            hub: Hub::new(&attempt.route, env)?,
            dialog: self.dialog,
            env,
            present: &present,
            folder: self.paths.state_dir.join("local/downloads"),
        };
        let name = match wanted {
            Some(wanted) if present.iter().any(|name| name == wanted) => wanted.to_owned(),
            Some(wanted) => return Ok(with_login(self.install_first(&mut installer, Recipe::named(wanted)?).await?)),
            None if present.is_empty() => {
                return Ok(with_login(self.install_first(&mut installer, catalog::built_in()).await?));
            }
            None => self.choose_present(&present, before).await?,
        };
        // What the user's own Ollama holds is not ours to change.
        if provider.has_private_server() {
            let recipe = catalog::built_in().into_iter().find(|recipe| recipe.name == name);
            installer.complete(&name, recipe.as_ref()).await?;
        }
        Ok(with_login(name))
    }

    async fn choose_present(&self, present: &[String], before: Option<LocalModel>) -> Result<String> {
        let mut index = before.and_then(|before| present.iter().position(|name| *name == before.name)).unwrap_or(0);
        if present.len() > 1 && self.dialog.is_person {
            index = self.dialog.choose("Model", present, Some(index), "pass --model").await?;
        }
        Ok(present[index].clone())
    }

    fn find_ollama(&self, before: Option<&LocalModel>) -> Result<PathBuf, RpcError> {
        let env = &self.request.env;
        let found = match &self.request.ollama {
            Some(named) => files::find_program(named, env),
            None => files::find_program("ollama", env)
                .or_else(|| before?.program.clone().filter(|program| program.is_file())),
        };
        found.ok_or_else(|| {
            RpcError::invalid(
                "a local model needs Ollama, which is not installed: get it from https://ollama.com/download or with \
                 contrib/quickstart, or name its program or address with --ollama",
            )
        })
    }

    /// Installs the first of these that fits this machine and can be had, and returns its name.
    async fn install_first(&self, installer: &mut Installer<'_>, recipes: Vec<Recipe>) -> Result<String> {
        let mut recipes = recipes.into_iter().peekable();
        while let Some(recipe) = recipes.next() {
            let error = match installer.install(&recipe).await {
                Err(error) if error.is::<Unavailable>() => error,
                installed => return installed,
            };
            let step = match recipes.peek() {
                Some(next) if next.name == recipe.name => "Trying another source for",
                Some(_) => "Passing over",
                None => bail!("{} cannot be had: {error}", recipe.name),
            };
            self.dialog.say(format!("{step} {}: {error}.", recipe.name)).await;
        }
        bail!("there is no such model")
    }
}
