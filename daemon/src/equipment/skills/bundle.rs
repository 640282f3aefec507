//! A skill's files in memory, checked on their way into a library.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io::{Cursor, Read, Seek, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Component, Path, PathBuf},
};

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, bail, ensure};
use zip::{ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::{MANIFEST, Manifest};
use crate::{files, sandbox::is_env_file, text};

const MAX_BYTES: u64 = 50 << 20;
const MAX_FILES: usize = 2000;

/// What version control, archivers and interpreters leave about.
const LITTER: &[&str] = &[".git", "__MACOSX", ".DS_Store", "__pycache__"];

pub struct Bundle {
    pub manifest: Manifest,
    /// By path below the skill's folder.
    files: BTreeMap<PathBuf, Content>,
}

struct Content {
    bytes: Vec<u8>,
    is_executable: bool,
}

#[derive(Default)]
struct Collector {
    files: BTreeMap<PathBuf, Content>,
    bytes: u64,
}

impl Bundle {
    /// From a folder, or a zip file.
    pub fn from_path(path: &Path) -> Result<Self, RpcError> {
        let name = if path.is_dir() { path.file_name() } else { path.file_stem() };
        let name = name.unwrap_or_default().to_string_lossy();
        Self::collect(&name, |collector| match path.is_dir() {
            true => collector.add_folder(&path.canonicalize()?, Path::new("")),
            false => collector.add_zip(File::open(path)?),
        })
        .map_err(|error| RpcError::invalid(format!("{}: {}", path.display(), error.message)))
    }

    pub fn from_zip(zip: &[u8]) -> Result<Self, RpcError> {
        Self::collect("", |collector| collector.add_zip(Cursor::new(zip)))
    }

    /// From relative paths and contents. A file that starts with `#!` is executable.
    pub fn from_files(files: impl IntoIterator<Item = (String, impl AsRef<[u8]>)>) -> Result<Self, RpcError> {
        Self::collect("", |collector| {
            files.into_iter().try_for_each(|(path, bytes)| collector.add(Path::new(&path), bytes.as_ref(), 0))
        })
    }

    fn collect(name: &str, fill: impl FnOnce(&mut Collector) -> Result<()>) -> Result<Self, RpcError> {
        let mut collector = Collector::default();
        fill(&mut collector)
            .and_then(|()| collector.finish(name))
            .map_err(|error| RpcError::invalid(format!("the skill cannot be added: {error:#}")))
    }

    /// Its `SKILL.md`.
    pub fn text(&self) -> String {
        text::decode_file(&self.files[Path::new(MANIFEST)].bytes)
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.keys()
    }

    /// With one top folder, named after the skill.
    pub fn to_zip(&self) -> Result<Vec<u8>> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (path, content) in &self.files {
            let options = SimpleFileOptions::default().unix_permissions(content.mode() | 0o200);
            zip.start_file(format!("{}/{}", self.manifest.name, path.display()), options)?;
            zip.write_all(&content.bytes)?;
        }
        Ok(zip.finish()?.into_inner())
    }

    /// Writes the files into an empty folder, read-only and durably.
    pub fn unpack(&self, root: &Path) -> Result<()> {
        for (path, content) in &self.files {
            let path = root.join(path);
            let folder = path.parent().unwrap_or(root);
            fs::create_dir_all(folder)?;
            let mut file = File::options().write(true).create_new(true).mode(content.mode()).open(&path)?;
            file.write_all(&content.bytes)?;
            file.sync_all()?;
            files::sync_folder(folder)?;
        }
        Ok(())
    }
}

impl Content {
    fn mode(&self) -> u32 {
        if self.is_executable { 0o555 } else { 0o444 }
    }
}

impl Collector {
    fn add_folder(&mut self, root: &Path, folder: &Path) -> Result<()> {
        for child in fs::read_dir(root.join(folder))? {
            let child = child?;
            let path = folder.join(child.file_name());
            if is_left_out(&child.file_name()) {
                continue;
            }
            if child.file_type()?.is_dir() {
                self.add_folder(root, &path)?;
                continue;
            }
            let is_own = |real: &PathBuf| real.starts_with(root) && real.is_file() && !real.iter().any(is_env_file);
            let real = child.path().canonicalize().ok().filter(is_own);
            let real = real.with_context(|| format!("{} is no file of the folder's own", path.display()))?;
            let file = File::open(real).with_context(|| path.display().to_string())?;
            self.add(&path, &file, file.metadata()?.permissions().mode())?;
        }
        Ok(())
    }

    fn add_zip(&mut self, zip: impl Read + Seek) -> Result<()> {
        let mut archive = ZipArchive::new(zip).context("it is neither a folder nor a zip file")?;
        for index in 0..archive.len() {
            let file = archive.by_index(index)?;
            // Windows' own archiver has written backslashes.
            let path = PathBuf::from(file.name()?.replace('\\', "/"));
            ensure!(!file.is_symlink(), "{} is a link", path.display());
            if !file.is_dir() {
                let mode = file.unix_mode().unwrap_or_default();
                self.add(&path, file, mode)?;
            }
        }
        Ok(())
    }

    /// Reads no further than the limit, whatever size an archive claims.
    fn add(&mut self, path: &Path, content: impl Read, mode: u32) -> Result<()> {
        let steps = path.components().filter(|step| *step != Component::CurDir);
        ensure!(
            steps.clone().all(|step| matches!(step, Component::Normal(_))),
            "{} leads out of the skill's folder",
            path.display()
        );
        if path.iter().any(is_left_out) {
            return Ok(());
        }
        let mut bytes = Vec::new();
        self.bytes += content.take(MAX_BYTES - self.bytes + 1).read_to_end(&mut bytes)? as u64;
        ensure!(self.bytes <= MAX_BYTES, "it unpacks to more than {} MiB", MAX_BYTES >> 20);
        ensure!(self.files.len() < MAX_FILES, "it has more than {MAX_FILES} files");
        let is_executable = mode & 0o100 != 0 || bytes.starts_with(b"#!");
        self.files.insert(steps.collect(), Content { bytes, is_executable });
        Ok(())
    }

    /// The skill's folder is the one with the topmost `SKILL.md`.
    fn finish(mut self, outer_name: &str) -> Result<Bundle> {
        let manifests = self.files.keys().filter(|path| path.file_name().is_some_and(is_manifest));
        let top = manifests.min_by_key(|path| path.iter().count()).context("it has no SKILL.md")?.clone();
        let root = top.parent().unwrap_or(&top);
        if let Some(stray) = self.files.keys().find(|path| !path.starts_with(root)) {
            bail!("{} lies outside the skill in {}: add one skill at a time", stray.display(), root.display());
        }
        let content = self.files.remove(&top).context("it has no SKILL.md")?;
        let name = root.file_name().map_or(outer_name.into(), OsStr::to_string_lossy);
        let manifest = Manifest::parse(&content.bytes, &name).context(MANIFEST)?;
        let below = |(path, content): (PathBuf, _)| (path.iter().skip(root.iter().count()).collect(), content);
        Ok(Bundle { manifest, files: self.files.into_iter().map(below).chain([(MANIFEST.into(), content)]).collect() })
    }
}

fn is_manifest(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(MANIFEST)
}

fn is_left_out(name: &OsStr) -> bool {
    LITTER.iter().any(|litter| name == *litter) || is_env_file(name)
}
