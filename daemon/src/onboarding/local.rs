//! The `local` provider's login: an Ollama, and a model in it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
};

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail};

use super::{
    Onboarding,
    catalog::{self, Recipe, Source, size},
    hub::{self, Hub, Unavailable},
};
use crate::{
    auth::{Attempt, Grant, LocalModel, Login},
    files,
    provider::{Import, Model},
};

type Files = BTreeMap<String, (PathBuf, String)>;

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
        let login = |name: &str, has_tools| {
            Login::new(Grant::Local(LocalModel { program: program.clone(), name: name.to_owned(), has_tools }), env)
        };
        let mut ollama = self.models.reach_by(provider, logins.try_out(provider, login("", false)))?;
        let present: Vec<_> =
            ollama.list().await.map_err(RpcError::from)?.into_iter().map(|model| model.name).collect();

        let name = match wanted {
            Some(wanted) if present.iter().any(|name| name == wanted) => wanted.to_owned(),
            Some(wanted) => self.install(attempt, &ollama, &Recipe::named(wanted)?).await?,
            None if present.is_empty() => self.install_the_best(attempt, &ollama).await?,
            None => {
                let usual = before.and_then(|before| present.iter().position(|name| *name == before.name)).unwrap_or(0);
                let asks = present.len() > 1 && self.dialog.is_person;
                present[if asks {
                    self.dialog.choose("Model", &present, Some(usual), "pass --model").await?
                } else {
                    usual
                }]
                .clone()
            }
        };
        ollama.select(&name).await.map_err(RpcError::from)?;
        Ok((login(&name, ollama.has_tools()), name))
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

    /// The first built-in model that fits this machine and can be had.
    async fn install_the_best(&self, attempt: &Attempt<'_>, ollama: &Model) -> Result<String> {
        let memory = catalog::available_memory().unwrap_or(u64::MAX);
        for recipe in catalog::built_in() {
            let reason = if recipe.memory_bytes > memory {
                format!("it needs {} of memory, and {} is free", size(recipe.memory_bytes), size(memory))
            } else {
                match self.install(attempt, ollama, &recipe).await {
                    Err(error) if error.is::<Unavailable>() => error.to_string(),
                    installed => return installed,
                }
            };
            self.dialog.say(format!("Passing over {}: {reason}.", recipe.name)).await;
        }
        bail!("no built-in model is left: mend one of the causes above, or name a model file with --model FILE")
    }

    async fn install(&self, attempt: &Attempt<'_>, ollama: &Model, recipe: &Recipe) -> Result<String> {
        let folder = self.paths.state_dir.join("local/downloads");
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let lock = File::open(&folder)?;
        lock.try_lock().context("another login is installing a model: wait for it to finish")?;

        let files = match &recipe.source {
            Source::Path(path) => own_files(path).await?,
            Source::Hub { repository, revision, files } => {
                let hub = Hub::new(&attempt.route, &self.request.env)?;
                let mut remotes = Vec::new();
                for file in files {
                    remotes.push(hub.look_up(repository, revision, file).await?);
                }
                self.announce(recipe, repository, &remotes, &folder).await?;
                let mut files = Files::new();
                for remote in remotes {
                    let sha256 = hub.download(&remote, &folder, self.dialog).await?;
                    files.insert(remote.name.clone(), (remote.path_in(&folder), sha256));
                }
                files
            }
        };
        self.dialog.say(format!("Handing {} to Ollama, which can take a few minutes.", recipe.name)).await;
        let Recipe { name, quantize, template, parameters, .. } = recipe;
        let import = Import { name, files, quantize: *quantize, template: *template, parameters };
        ollama
            .import(&import)
            .await
            .map_err(RpcError::from)
            .context("the import failed; once the cause is mended, the same command carries on")?;
        for (path, _) in import.files.values().filter(|(path, _)| path.starts_with(&folder)) {
            files::if_present(fs::remove_file(path))?;
        }
        Ok(name.clone())
    }

    /// Says how large the download is, and makes sure of the room and the user's consent.
    async fn announce(&self, recipe: &Recipe, repository: &str, remotes: &[hub::Remote], folder: &Path) -> Result<()> {
        let total: u64 = remotes.iter().map(|remote| remote.bytes).sum();
        let missing: u64 = remotes.iter().map(|remote| remote.missing_bytes(folder)).sum();
        // Ollama copies what it is given, and converts safetensors by way of two more copies.
        let needed = missing + total * if remotes.len() > 1 { 3 } else { 1 };
        let disk = rustix::fs::statvfs(folder)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if needed > free {
            let (needed, free, folder) = (size(needed), size(free), folder.display());
            bail!(Unavailable(format!(
                "its import needs {needed} of disk and {free} is free, so make room in {folder}"
            )));
        }
        let resumed = match missing {
            0 => ", and is downloaded already".into(),
            _ if missing < total => format!(", of which {} are still to come", size(missing)),
            _ => String::new(),
        };
        let (name, caveat) = (&recipe.name, recipe.caveat);
        self.dialog
            .say(format!("{name} is {} from Hugging Face ({repository}){resumed}. {caveat}", size(total)).trim_end())
            .await;
        if missing > 0 && !self.dialog.confirm("Download it?", true).await {
            bail!(Unavailable("the download was declined".into()));
        }
        Ok(())
    }
}

/// A GGUF file, or a folder of safetensors with their settings.
async fn own_files(path: &Path) -> Result<Files> {
    let mut named = vec![("model.gguf".to_owned(), path.to_owned())];
    if path.is_dir() {
        let all =
            fs::read_dir(path)?.flatten().map(|file| (file.file_name().to_string_lossy().into_owned(), file.path()));
        named =
            all.filter(|(name, _)| [".json", ".safetensors", ".model"].iter().any(|end| name.ends_with(end))).collect();
    }
    if !path.is_file() && !named.iter().any(|(name, _)| name.ends_with(".safetensors")) {
        bail!(RpcError::invalid(format!("{} is neither a GGUF file nor a folder of safetensors", path.display())));
    }
    let mut files = Files::new();
    for (name, path) in named {
        let sha256 = hub::sha256_of(&path).await?;
        files.insert(name, (path, sha256));
    }
    Ok(files)
}
