//! Getting one model into Ollama: the download, the conversion and the import. A failure leaves nothing behind.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use agentd_protocol::{method::Env, rpc::RpcError};
use anyhow::{Context, Result, bail};

use super::{
    catalog::{self, Recipe, Source, Weights, size},
    converter,
    hub::{self, Hub, Remote, Unavailable},
    template::Template,
};
use crate::{
    dialog::Dialog,
    http,
    provider::{Import, Model},
};

/// By the name that tells Ollama what each is, with its SHA-256.
type Files = BTreeMap<String, (PathBuf, String)>;

const GGUF_NAME: &str = "model.gguf";
const GGUF_MAGIC: [u8; 4] = *b"GGUF";

pub struct Installer<'a> {
    pub ollama: &'a mut Model,
    pub hub: Hub<'a>,
    pub dialog: &'a Dialog,
    pub env: &'a Env,
    /// The models that Ollama has already.
    pub present: &'a [String],
    /// For downloads. Only a login that is interrupted leaves any there, for the next to carry on with.
    pub folder: PathBuf,
}

impl Installer<'_> {
    /// Returns the model's name. Fails with [`Unavailable`] before anything is downloaded, if this machine or
    /// the hub rules the model out.
    pub async fn install(&mut self, recipe: &Recipe) -> Result<String> {
        // Under a free name, so that a failure cannot cost a model that works.
        let mut name = recipe.name.clone();
        for number in 2.. {
            if !self.present.contains(&name) {
                break;
            }
            name = format!("{}-{number}", recipe.name);
        }
        self.add(&Recipe { name: name.clone(), ..recipe.clone() }).await?;
        // A namesake in the user's own Ollama may be another model altogether.
        if name == recipe.name || !self.ollama.provider.has_private_server() {
            return Ok(name);
        }
        self.ollama.rename(&name, &recipe.name).await.map_err(RpcError::from)?;
        Ok(recipe.name.clone())
    }

    async fn add(&mut self, recipe: &Recipe) -> Result<()> {
        fs::create_dir_all(&self.folder).with_context(|| format!("cannot create {}", self.folder.display()))?;
        let lock = File::open(&self.folder)?;
        lock.try_lock().context("another login is installing a model: wait for it to finish")?;

        let remotes = self.plan(recipe).await?;
        let imported = self.import(recipe, &remotes).await;
        for leftover in fs::read_dir(&self.folder)? {
            let path = leftover?.path();
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        imported?;

        let started = self.start(recipe).await;
        if started.is_err() {
            self.ollama.remove(&recipe.name).await;
        }
        started.with_context(|| format!("{} does not run, so it was removed again", recipe.name))
    }

    /// Gives a model its chat template, if it needs one of ours.
    pub async fn complete(&self, name: &str, recipe: Option<&Recipe>) -> Result<()> {
        let template = if recipe.is_some_and(|recipe| recipe.is_chatml) {
            Template::chatml(true)
        } else if self.ollama.has_template(name).await.map_err(RpcError::from)? {
            return Ok(());
        } else {
            let vocabulary = self.ollama.vocabulary(name).await.map_err(RpcError::from)?;
            Template::for_vocabulary(&vocabulary).context(
                "Ollama finds no chat template for it, and without one a reply never ends: take an instruction-tuned \
                 model, or give this one a TEMPLATE in your own Ollama and name that with --ollama",
            )?
        };
        Ok(self.ollama.set_template(name, &template.text, &template.stop).await.map_err(RpcError::from)?)
    }

    /// Makes sure of the memory, the disk and the user's consent. Returns what is to be downloaded.
    async fn plan(&self, recipe: &Recipe) -> Result<Vec<Remote>> {
        self.check_memory(recipe.memory_bytes)?;
        let (repository, revision, weights) = match &recipe.source {
            Source::Hub { repository, revision, weights } => (repository, revision, weights),
            Source::Path(path) => {
                let bytes = own_files(path)?.values().map(|file| file.metadata().map_or(0, |file| file.len())).sum();
                self.check_room(bytes, 0, path.is_dir())?;
                return Ok(Vec::new());
            }
        };
        if recipe.needs_converter {
            converter::find(self.env)?;
        }
        let remotes = match weights {
            Weights::Gguf(file) => vec![self.hub.look_up(repository, revision, file).await?],
            Weights::Safetensors => self.hub.look_up_safetensors(repository, revision).await?,
        };
        let total: u64 = remotes.iter().map(|remote| remote.bytes).fold(0, u64::saturating_add);
        let missing = remotes.iter().map(|remote| remote.missing_bytes(&self.folder)).fold(0, u64::saturating_add);
        self.check_room(total, missing, *weights == Weights::Safetensors)?;

        let resumed = match missing {
            0 => ", and is downloaded already".into(),
            _ if missing < total => format!(", of which {} are still to come", size(missing)),
            _ => String::new(),
        };
        let (name, caveat) = (&recipe.name, recipe.caveat);
        let announcement = format!("{name} is {} from Hugging Face ({repository}){resumed}. {caveat}", size(total));
        self.dialog.say(announcement.trim_end()).await;
        if missing > 0 && !self.dialog.confirm("Download it?", true).await {
            bail!(Unavailable("the download was declined".into()));
        }
        Ok(remotes)
    }

    /// For weights of `bytes`, of which `missing` are still to be downloaded.
    fn check_room(&self, bytes: u64, missing: u64, is_safetensors: bool) -> Result<()> {
        // Ollama copies what it is given, and converts safetensors by way of two more copies.
        let needed = missing.saturating_add(bytes.saturating_mul(if is_safetensors { 3 } else { 1 }));
        let disk = rustix::fs::statvfs(&self.folder)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if needed > free {
            let (needed, free, folder) = (size(needed), size(free), self.folder.display());
            bail!(Unavailable(format!(
                "its import needs {needed} of disk and {free} is free, so make room in {folder}"
            )));
        }
        // Safetensors may shrink as they are imported.
        if is_safetensors { Ok(()) } else { self.check_memory(bytes) }
    }

    /// An Ollama that is elsewhere is left to judge for itself.
    fn check_memory(&self, needed: u64) -> Result<()> {
        if let Some(free) = catalog::available_memory()
            && needed > free
            && http::is_loopback(&self.ollama.provider.base_url)
        {
            let (needed, free) = (size(needed), size(free));
            bail!(Unavailable(format!(
                "it needs {needed} of memory and {free} is free, so close other programs or take a smaller model"
            )));
        }
        Ok(())
    }

    async fn import(&self, recipe: &Recipe, remotes: &[Remote]) -> Result<()> {
        let mut files = Files::new();
        for remote in remotes {
            let sha256 = self.hub.download(remote, &self.folder, self.dialog).await?;
            files.insert(remote.name.clone(), (remote.path_in(&self.folder), sha256));
        }
        if let Source::Path(path) = &recipe.source {
            files = with_hashes(own_files(path)?).await?;
        }
        if recipe.needs_converter {
            self.dialog.say(format!("Converting {} with llama.cpp, which takes a few minutes.", recipe.name)).await;
            let named = files.iter().map(|(name, (path, _))| (name.as_str(), path.as_path()));
            let gguf = converter::convert(named, &self.folder, self.env).await?;
            files = with_hashes([(GGUF_NAME.to_owned(), gguf)].into()).await?;
        }
        self.dialog.say(format!("Handing {} to Ollama, which can take a few minutes.", recipe.name)).await;
        let import = Import { name: &recipe.name, files, quantize: recipe.quantize, parameters: &recipe.parameters };
        self.ollama.import(&import).await.map_err(RpcError::from).context(
            "the import failed: if a file is damaged, download it again, and if Ollama does not know the model, \
             take a GGUF file of it or a newer Ollama",
        )
    }

    async fn start(&mut self, recipe: &Recipe) -> Result<()> {
        self.complete(&recipe.name, Some(recipe)).await?;
        self.ollama.select(&recipe.name).await.map_err(RpcError::from)?;
        self.ollama.load().await.map_err(RpcError::from).context(
            "Ollama cannot load it: if memory is short, close other programs or take a smaller model, and if the file \
             is damaged, download it again",
        )
    }
}

/// A GGUF file, or a folder of safetensors with their settings.
fn own_files(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut files = BTreeMap::new();
    if path.is_dir() {
        for file in fs::read_dir(path)?.flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            if [".json", ".safetensors", ".model"].iter().any(|end| name.ends_with(end)) {
                files.insert(name, file.path());
            }
        }
    } else if path.is_file() {
        let mut start = Vec::new();
        File::open(path)
            .and_then(|file| file.take(4).read_to_end(&mut start))
            .with_context(|| format!("cannot read {}", path.display()))?;
        if start == GGUF_MAGIC {
            files.insert(GGUF_NAME.to_owned(), path.to_owned());
        }
    }
    if !files.keys().any(|name| name == GGUF_NAME || name.ends_with(".safetensors")) {
        bail!(RpcError::invalid(format!(
            "{} is neither a GGUF file nor a folder of safetensors: name one of those, or leave out --model",
            path.display()
        )));
    }
    Ok(files)
}

async fn with_hashes(paths: BTreeMap<String, PathBuf>) -> Result<Files> {
    let mut files = Files::new();
    for (name, path) in paths {
        let sha256 = hub::sha256_of(&path).await?;
        files.insert(name, (path, sha256));
    }
    Ok(files)
}
