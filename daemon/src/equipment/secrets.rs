//! The user's secrets: a file each, mode 0600, which no command can see.

use std::{fs, path::PathBuf};

use agentd_protocol::{method::SecretInfo, paths::Paths, rpc::RpcError};
use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use crate::{files, sandbox::Secret};

#[derive(Clone)]
pub struct Vault {
    folder: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    hosts: Vec<String>,
    value: String,
}

impl Vault {
    pub fn new(paths: &Paths) -> Self {
        Self { folder: paths.state_dir.join("secrets") }
    }

    pub fn set(&self, name: &str, hosts: Vec<String>, value: String) -> Result<()> {
        Secret::new(name, hosts.clone(), &value)?;
        let file = self.file(name)?;
        files::replace_durably(&file, &serde_json::to_vec(&Stored { hosts, value })?)
            .with_context(|| format!("cannot write {}", file.display()))
    }

    pub fn get(&self, name: &str) -> Result<Secret> {
        let Stored { hosts, value } = self.read(name)?;
        Ok(Secret::new(name, hosts, &value)?)
    }

    pub fn list(&self) -> Result<Vec<SecretInfo>> {
        let children = files::if_present(fs::read_dir(&self.folder))?.into_iter().flatten().flatten();
        let mut names: Vec<_> =
            children.filter_map(|child| Some(child.file_name().to_str()?.strip_suffix(".json")?.to_owned())).collect();
        names.sort();
        names.into_iter().map(|name| Ok(SecretInfo { hosts: self.read(&name)?.hosts, name })).collect()
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let file = self.file(name)?;
        if !file.exists() {
            bail!(unknown(name));
        }
        Ok(files::remove_durably(&file)?)
    }

    fn read(&self, name: &str) -> Result<Stored> {
        let json = files::if_present(fs::read(self.file(name)?))?.ok_or_else(|| unknown(name))?;
        // The parser's own message may quote the value.
        serde_json::from_slice(&json).map_err(|_| anyhow!("the secret {name} is damaged: set it again"))
    }

    fn file(&self, name: &str) -> Result<PathBuf, RpcError> {
        Secret::check_name(name).map(|()| self.folder.join(format!("{name}.json")))
    }
}

fn unknown(name: &str) -> RpcError {
    RpcError::invalid(format!("there is no secret {name}: `agentctl secret set {name} --host HOST` stores one"))
}
