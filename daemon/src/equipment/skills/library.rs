//! Skills in versions that never change. `NAME/N/` holds a version, and `NAME/index.json` the default.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use agentd_protocol::{method::SkillSource, rpc::RpcError};
use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Bundle, MANIFEST, Manifest, Skill, manifest::normal_name};
use crate::files;

/// Changes are rare, so all libraries share the lock.
static CHANGING: Mutex<()> = Mutex::new(());

/// Its methods block.
#[derive(Clone)]
pub struct Library {
    folder: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
struct Index {
    default: u32,
    versions: Vec<u32>,
    /// So that no number is used again for other content.
    last: u32,
}

impl Library {
    /// The folder is created by the first skill.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// From `NAME` or `NAME@VERSION`.
    pub fn parse_reference(reference: &str) -> Result<(&str, Option<u32>), RpcError> {
        let Some((name, version)) = reference.split_once('@') else { return Ok((reference, None)) };
        let version =
            version.parse().map_err(|_| RpcError::invalid(format!("a version is a number, as in {name}@2")))?;
        Ok((name, Some(version)))
    }

    /// Stores the bundle as the next version of the skill that it names. A first version is always the default.
    pub fn add(&self, bundle: &Bundle, becomes_default: bool) -> Result<Skill> {
        let _changing = CHANGING.lock();
        let name = &bundle.manifest.name;
        let mut index = self.read_index(name)?.unwrap_or_default();
        index.last += 1;
        let folder = self.version_folder(name, index.last);
        // What a crash left there is in no index.
        files::remove_tree(&folder)?;
        bundle.unpack(&folder).with_context(|| format!("cannot write {}", folder.display()))?;
        if becomes_default || index.versions.is_empty() {
            index.default = index.last;
        }
        index.versions.push(index.last);
        self.write_index(name, &index)?;
        files::sync_folder(&self.folder)?;
        self.get(name, Some(index.last))
    }

    /// In order.
    pub fn names(&self) -> Vec<String> {
        let children = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = children.filter_map(|child| child.file_name().into_string().ok()).collect();
        names.retain(|name| !self.read_index(name).is_ok_and(|index| index.is_none_or(|it| it.versions.is_empty())));
        names.sort();
        names
    }

    /// The oldest first.
    pub fn versions(&self, name: &str) -> Result<Vec<u32>> {
        Ok(self.index(name, None)?.versions)
    }

    /// That version, or the default.
    pub fn get(&self, name: &str, version: Option<u32>) -> Result<Skill> {
        let version = version.unwrap_or(self.index(name, version)?.default);
        let folder = self.version_folder(name, version).canonicalize()?;
        let manifest = read_manifest(&folder, &normal_name(name))?;
        Ok(Skill { manifest, folder, source: SkillSource::Library, version: Some(version) })
    }

    pub fn set_default(&self, name: &str, version: u32) -> Result<()> {
        let _changing = CHANGING.lock();
        self.write_index(name, &Index { default: version, ..self.index(name, Some(version))? })
    }

    /// One version, or all. Where the default goes, the newest that is left takes its place.
    pub fn remove(&self, name: &str, version: Option<u32>) -> Result<()> {
        let _changing = CHANGING.lock();
        let mut index = self.index(name, version)?;
        let gone: Vec<_> = index.versions.extract_if(.., |each| version.is_none_or(|only| only == *each)).collect();
        if gone.contains(&index.default) {
            index.default = index.versions.last().copied().unwrap_or_default();
        }
        self.write_index(name, &index)?;
        Ok(gone.into_iter().try_for_each(|version| files::remove_tree(&self.version_folder(name, version)))?)
    }

    /// Of a skill that exists, and has this version.
    fn index(&self, name: &str, version: Option<u32>) -> Result<Index> {
        let Some(index) = self.read_index(name)?.filter(|index| !index.versions.is_empty()) else {
            bail!(RpcError::invalid(format!("no skill `{name}` has been added")));
        };
        if let Some(version) = version.filter(|version| !index.versions.contains(version)) {
            bail!(RpcError::invalid(format!("`{name}` has no version {version}, only {:?}", index.versions)));
        }
        Ok(index)
    }

    fn read_index(&self, name: &str) -> Result<Option<Index>> {
        let file = self.index_file(name);
        let parse = |json: Vec<u8>| serde_json::from_slice(&json).with_context(|| file.display().to_string());
        files::if_present(fs::read(&file))?.map(parse).transpose()
    }

    fn write_index(&self, name: &str, index: &Index) -> Result<()> {
        Ok(files::replace_durably(&self.index_file(name), &serde_json::to_vec(index)?)?)
    }

    fn index_file(&self, name: &str) -> PathBuf {
        self.folder.join(normal_name(name)).join("index.json")
    }

    fn version_folder(&self, name: &str, version: u32) -> PathBuf {
        self.folder.join(normal_name(name)).join(version.to_string())
    }
}

fn read_manifest(folder: &Path, name: &str) -> Result<Manifest> {
    let mut bytes = Vec::new();
    File::open(folder.join(MANIFEST))?.take(Manifest::MAX_BYTES as u64).read_to_end(&mut bytes)?;
    Manifest::parse(&bytes, name)
}
