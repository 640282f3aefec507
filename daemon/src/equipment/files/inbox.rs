//! Where a submit's files wait for their turn. They are on disk before it is acknowledged, so the sender
//! may delete its own.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use agentd_protocol::{
    equipment::{Delivery, InputFile, StagedFile, spool_folder},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::alternatives;
use crate::{
    files,
    sandbox::{Hidden, is_env_file},
    tables,
};

const MAX_FILES: usize = 1000;

/// Its methods block.
#[derive(Clone)]
pub struct Inbox {
    paths: Paths,
}

impl Inbox {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone() }
    }

    pub fn receive(&self, inputs: Vec<InputFile>) -> Result<Delivery> {
        if inputs.len() > MAX_FILES {
            bail!(RpcError::invalid(format!("at most {MAX_FILES} files can be given at once: zip them")));
        }
        // Every reader of JSON can hold such a number.
        let mut delivery = Delivery { id: fastrand::u64(..1 << 53), files: Vec::new() };
        let folder = self.folder(&delivery);
        fs::create_dir_all(&folder)?;
        let mut taken = HashSet::from([tables::DATABASE.to_owned()]);
        for input in inputs {
            let given = match &input {
                InputFile::Path(path) => path.display().to_string(),
                InputFile::Inline { name, .. } => name.clone(),
            };
            let name = Path::new(&given)
                .file_name()
                .unwrap_or("file".as_ref())
                .to_string_lossy()
                .replace(char::is_control, " ");
            let name = alternatives(&name).find(|name| taken.insert(name.clone())).unwrap_or_default();
            match self.store(input, &folder.join(&name)) {
                Ok((bytes, is_piped)) => delivery.files.push(StagedFile { name, bytes, is_piped }),
                Err(error) => {
                    self.discard(&delivery);
                    bail!(RpcError::invalid(format!("cannot stage {given}: {error:#}")));
                }
            }
        }
        folder.ancestors().take(2).try_for_each(files::sync_folder)?;
        Ok(delivery)
    }

    pub fn folder(&self, delivery: &Delivery) -> PathBuf {
        self.paths.state_dir.join("inbox").join(format!("{:016x}", delivery.id))
    }

    /// What cannot be deleted now goes with the idle scratch folders.
    pub fn discard(&self, delivery: &Delivery) {
        let _ = files::remove_tree(&self.folder(delivery));
    }

    /// Returns its size, and whether it came from a pipe.
    fn store(&self, input: InputFile, target: &Path) -> Result<(u64, bool)> {
        let spool = spool_folder(&self.paths);
        let is_piped = matches!(&input, InputFile::Path(path) if path.ancestors().nth(2) == Some(&spool));
        match input {
            InputFile::Path(path) if is_piped => {
                fs::rename(&path, target)?;
                path.parent().map(fs::remove_dir).transpose()?;
            }
            InputFile::Path(path) => drop(io::copy(&mut self.open(&path)?, &mut File::create(target)?)?),
            InputFile::Inline { base64, .. } => {
                File::create(target)?.write_all(&BASE64_STANDARD.decode(base64).context("it is not base64")?)?;
            }
        }
        let file = File::open(target)?;
        file.sync_all()?;
        Ok((file.metadata()?.len(), is_piped))
    }

    fn open(&self, path: &Path) -> Result<File> {
        ensure!(path.is_absolute(), "the path must be absolute");
        let real = path.canonicalize()?;
        ensure!(real.is_file(), "it is not a file. To work on a folder, name it with -C");
        // A command may have left the link where the user expects a result.
        let is_hidden = || Hidden::new(&self.paths).covers(&real) || real.file_name().is_some_and(is_env_file);
        ensure!(!path.is_symlink() || !is_hidden(), "it is a link to {}, which commands may not see", real.display());
        let has_log = fs::metadata(format!("{}-wal", real.display())).is_ok_and(|log| log.len() > 0);
        ensure!(!has_log, "its latest changes are in its -wal file: close the database, or give a backup of it");
        Ok(File::open(real)?)
    }
}
