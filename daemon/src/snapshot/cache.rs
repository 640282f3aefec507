//! A workspace at one moment: a list of its files, and a pack that holds their contents.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use agentd_protocol::paths::Paths;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::{decode, encode, walk};
use crate::{files, sandbox::Folders};

/// A pack is written anew once it holds this much beside twice what is in use.
const SLACK_BYTES: u64 = 64 << 20;

pub type Hash = [u8; 16];

/// By path within the workspace.
pub type Manifest = HashMap<OsString, Node>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Node {
    /// Not looked at, nor is anything in it.
    Ignored,
    Folder {
        mode: u32,
    },
    Link {
        target: OsString,
    },
    /// Without `content`, it was too large to copy.
    File {
        mode: u32,
        stamp: Stamp,
        content: Option<Extent>,
    },
}

/// What `stat` says. If it is the same and settled, so is the file.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified: (i64, u32),
    /// Absent if it was so recent that a further change could have the same time.
    pub changed: Option<(i64, u32)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    offset: u64,
    pub length: u64,
    pub hash: Hash,
}

pub struct Snapshot {
    pub manifest: Manifest,
    pub is_over_budget: bool,
    /// Held open, since another turn may replace it.
    pack: File,
    pack_path: PathBuf,
}

pub struct PackWriter {
    file: BufWriter<File>,
    length: u64,
}

impl Snapshot {
    /// With a `baseline`, the same files are ignored as then, whatever has happened to the rules.
    pub fn take(
        workspace: &Path,
        paths: &Paths,
        baseline: Option<&Self>,
        abandoned: &CancellationToken,
    ) -> Result<Self> {
        let folder = Folders::of_workspace(paths, "snapshots", workspace);
        fs::create_dir_all(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        lock.set_modified(SystemTime::now())?;

        let index = folder.join("index");
        let in_use =
            |manifest: &Manifest| manifest.values().filter_map(Node::content).map(|extent| extent.length).sum::<u64>();
        // Nothing here is synced, so after a power cut the pack may be shorter than its index says.
        let is_sound = |(name, length, manifest): &(String, u64, Manifest)| {
            folder
                .join(name)
                .metadata()
                .is_ok_and(|pack| (*length..2 * in_use(manifest) + SLACK_BYTES).contains(&pack.len()))
        };
        let (pack_name, _, previous) = match decode(&index).ok().filter(is_sound) {
            Some(cached) => cached,
            None => {
                fs::read_dir(&folder)?.try_for_each(|file| fs::remove_file(file?.path()))?;
                (format!("pack-{:x}", fastrand::u64(..)), 0, Manifest::new())
            }
        };
        let pack_path = folder.join(&pack_name);
        let pack = File::options().read(true).append(true).create(true).open(&pack_path)?;
        let mut writer =
            PackWriter { length: pack.metadata()?.len(), file: BufWriter::with_capacity(256 << 10, pack.try_clone()?) };

        let walked = walk::walk(
            workspace,
            paths,
            &previous,
            baseline.map(|baseline| &baseline.manifest),
            &mut writer,
            abandoned,
        )?;
        writer.file.flush()?;
        let mut manifest = walked.manifest;
        let is_changed = manifest != previous || !index.exists();
        if walked.is_cut_short {
            // The next walk goes on from here.
            previous.into_iter().for_each(|(path, node)| _ = manifest.entry(path).or_insert(node));
        }
        if is_changed {
            fs::write(folder.join("draft"), encode(&(&pack_name, writer.length, &manifest))?)?;
            fs::rename(folder.join("draft"), index)?;
        }
        ensure!(!walked.is_cut_short, "the workspace has more than {} files that are not ignored", walk::MAX_FILES);
        Ok(Self { manifest, is_over_budget: walked.is_over_budget, pack, pack_path })
    }

    /// `None` if the pack has been damaged, and then the cache is given up.
    pub fn read(&self, extent: &Extent) -> Option<Vec<u8>> {
        let mut bytes = vec![0; extent.length as usize];
        if self.pack.read_exact_at(&mut bytes, extent.offset).is_ok() && hash(&bytes) == extent.hash {
            return Some(bytes);
        }
        let _ = fs::remove_file(self.pack_path.with_file_name("index"));
        None
    }

    /// The link keeps the pack alive whatever happens to the cache.
    pub fn save(&self, folder: &Path) -> Result<()> {
        files::remove_tree(folder)?;
        fs::create_dir_all(folder)?;
        fs::hard_link(&self.pack_path, folder.join("pack"))?;
        Ok(fs::write(folder.join("manifest"), encode(&self.manifest)?)?)
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let pack_path = folder.join("pack");
        Ok(Self {
            manifest: decode(&folder.join("manifest"))?,
            is_over_budget: false,
            pack: File::open(&pack_path)?,
            pack_path,
        })
    }
}

impl Node {
    pub fn content(&self) -> Option<&Extent> {
        match self {
            Self::File { content, .. } => content.as_ref(),
            _ => None,
        }
    }
}

impl PackWriter {
    /// Stores `bytes`, unless `known` holds the same already.
    pub fn add(&mut self, bytes: &[u8], known: Option<&Extent>) -> io::Result<Extent> {
        let extent = Extent { offset: self.length, length: bytes.len() as u64, hash: hash(bytes) };
        if let Some(known) = known.filter(|known| known.hash == extent.hash) {
            return Ok(*known);
        }
        self.file.write_all(bytes)?;
        self.length += extent.length;
        Ok(extent)
    }
}

pub fn hash(bytes: &[u8]) -> Hash {
    let mut hash = Hash::default();
    hash.copy_from_slice(&blake3::hash(bytes).as_bytes()[..16]);
    hash
}
