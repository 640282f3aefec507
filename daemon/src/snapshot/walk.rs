//! Listing a workspace, without what it ignores and without following any link.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use agentd_protocol::paths::Paths;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{AtFlags, Dir, FileType, Stat, readlinkat, statat};
use tokio_util::sync::CancellationToken;

use super::cache::{Manifest, Node, PackWriter, Stamp};
use crate::{
    sandbox::{Hidden, beneath, is_env_file},
    text,
};

pub const MAX_FILES: usize = 200_000;
pub const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOTAL_BYTES: u64 = 512 << 20;
const MAX_DEPTH: usize = 64;
pub const MAX_RULES_BYTES: usize = 1 << 20;

/// Some file systems keep times no finer than this.
const SETTLING_SECS: i64 = 2;

/// Ignored even where no rule says so: by name, and by a file that marks a cache or a virtualenv.
const IGNORED_NAMES: &[&str] = &[".git", "node_modules", "__pycache__"];
const IGNORED_MARKS: &[&str] = &["CACHEDIR.TAG", "pyvenv.cfg"];

#[derive(Default)]
pub struct Walked {
    pub manifest: Manifest,
    pub is_over_budget: bool,
    pub is_cut_short: bool,
}

struct Walk<'a> {
    root: &'a Path,
    hidden: HashSet<PathBuf>,
    /// From the outermost folder in.
    rules: Vec<Gitignore>,
    previous: &'a Manifest,
    baseline: Option<&'a Manifest>,
    pack: &'a mut PackWriter,
    abandoned: &'a CancellationToken,
    now: i64,
    total_bytes: u64,
    found: Walked,
}

pub fn walk(
    root: &Path,
    paths: &Paths,
    previous: &Manifest,
    baseline: Option<&Manifest>,
    pack: &mut PackWriter,
    abandoned: &CancellationToken,
) -> io::Result<Walked> {
    let hidden = Hidden::new(paths);
    let top = root.ancestors().position(|folder| folder.join(".git").exists());
    let outer: Vec<_> = root.ancestors().take(top.map_or(0, |top| top + 1)).collect();
    let files = outer
        .last()
        .map(|top| (*top, ".git/info/exclude"))
        .into_iter()
        .chain(outer.iter().skip(1).rev().map(|folder| (*folder, ".gitignore")));
    let rules = files
        .filter_map(|(folder, name)| parse_rules(folder, &hidden.read_beneath(folder, name, MAX_RULES_BYTES).ok()?))
        .collect();
    let mut walk = Walk {
        root,
        hidden: hidden.paths().filter(|path| path.starts_with(root)).cloned().collect(),
        rules,
        previous,
        baseline,
        pack,
        abandoned,
        now: (crate::clock::now() / 1000) as i64,
        total_bytes: 0,
        found: Walked { manifest: Manifest::with_capacity(previous.len()), ..Walked::default() },
    };
    walk.folder(&File::open(root)?, Path::new(""), 0)?;
    Ok(walk.found)
}

impl Walk<'_> {
    fn folder(&mut self, folder: &File, path: &Path, depth: usize) -> io::Result<()> {
        let outer_rules = self.rules.len();
        let own_rules = beneath::read_child(folder, ".gitignore".as_ref(), MAX_RULES_BYTES as u64).ok();
        self.rules.extend(own_rules.and_then(|rules| parse_rules(&self.root.join(path), &rules)));
        for child in Dir::read_from(folder)? {
            let child = child?;
            let name = OsStr::from_bytes(child.file_name().to_bytes());
            self.found.is_cut_short |= self.found.manifest.len() >= MAX_FILES || self.abandoned.is_cancelled();
            if self.found.is_cut_short {
                break;
            }
            // It may have gone in the meantime.
            let Some(stat) =
                (name != "." && name != "..").then(|| statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).ok()).flatten()
            else {
                continue;
            };
            let path = path.join(name);
            let node = self.node(folder, name, &path, &stat, depth)?;
            self.found.manifest.insert(path.into_os_string(), node.unwrap_or(Node::Ignored));
        }
        self.rules.truncate(outer_rules);
        Ok(())
    }

    /// `None` for what is ignored or cannot be read.
    fn node(
        &mut self,
        parent: &File,
        name: &OsStr,
        path: &Path,
        stat: &Stat,
        depth: usize,
    ) -> io::Result<Option<Node>> {
        let kind = FileType::from_raw_mode(stat.st_mode);
        let was_seen =
            self.baseline.and_then(|baseline| baseline.get(path.as_os_str())).map(|node| *node != Node::Ignored);
        if !was_seen.unwrap_or_else(|| !self.is_ignored(name, path, kind == FileType::Directory)) {
            return Ok(None);
        }
        let mode = mode_of(stat);
        Ok(match kind {
            FileType::Symlink => read_link(parent, name).ok().map(|target| Node::Link { target }),
            FileType::RegularFile => self.file(parent, name, path, stat)?,
            FileType::Directory if depth < MAX_DEPTH => {
                let is_marked = |folder: &File| {
                    was_seen.is_none()
                        && IGNORED_MARKS.iter().any(|mark| statat(folder, *mark, AtFlags::SYMLINK_NOFOLLOW).is_ok())
                };
                let folder = beneath::open_child_folder(parent, name).ok().filter(|folder| !is_marked(folder));
                folder.map(|folder| self.folder(&folder, path, depth + 1)).transpose()?.map(|()| Node::Folder { mode })
            }
            _ => None,
        })
    }

    fn file(&mut self, parent: &File, name: &OsStr, path: &Path, stat: &Stat) -> io::Result<Option<Node>> {
        let (mode, mut stamp) = (mode_of(stat), stamp_of(stat));
        stamp.changed.take_if(|(seconds, _)| *seconds + SETTLING_SECS >= self.now);
        let previous = self.previous.get(path.as_os_str());
        let is_same =
            matches!(previous, Some(Node::File { stamp: known, .. }) if *known == stamp && stamp.changed.is_some());
        let known = previous.and_then(Node::content);
        let fits = self.total_bytes + stamp.size <= MAX_TOTAL_BYTES;
        let content = match known {
            Some(known) if is_same => Some(*known),
            _ if stamp.size > MAX_FILE_BYTES || !fits => None,
            _ => beneath::read_child(parent, name, MAX_FILE_BYTES)
                .ok()
                .map(|bytes| self.pack.add(&bytes, known))
                .transpose()?,
        };
        self.found.is_over_budget |= content.is_none() && stamp.size <= MAX_FILE_BYTES && !fits;
        self.total_bytes += content.map_or(0, |extent| extent.length);
        Ok(Some(Node::File { mode, stamp, content }))
    }

    fn is_ignored(&self, name: &OsStr, path: &Path, is_folder: bool) -> bool {
        if IGNORED_NAMES.iter().any(|ignored| name == *ignored) || (!is_folder && is_env_file(name)) {
            return true;
        }
        if self.rules.is_empty() && self.hidden.is_empty() {
            return false;
        }
        let path = self.root.join(path);
        let nearest =
            self.rules.iter().rev().map(|rules| rules.matched(&path, is_folder)).find(|matched| !matched.is_none());
        self.hidden.contains(&path) || nearest.is_some_and(|matched| matched.is_ignore())
    }
}

/// A folder's `.gitignore`.
pub fn parse_rules(folder: &Path, rules: &[u8]) -> Option<Gitignore> {
    let mut builder = GitignoreBuilder::new(folder);
    // git skips a line that it cannot read, too.
    text::decode_file(rules).lines().for_each(|line| drop(builder.add_line(None, line)));
    builder.build().ok().filter(|rules| !rules.is_empty())
}

pub fn read_link(parent: &File, name: &OsStr) -> io::Result<OsString> {
    Ok(OsStr::from_bytes(readlinkat(parent, name, Vec::new())?.as_bytes()).to_owned())
}

// The fields' types differ between systems.
#[allow(clippy::unnecessary_cast)]
pub fn mode_of(stat: &Stat) -> u32 {
    stat.st_mode as u32 & 0o7777
}

#[allow(clippy::unnecessary_cast)]
pub fn stamp_of(stat: &Stat) -> Stamp {
    Stamp {
        inode: stat.st_ino as u64,
        size: stat.st_size as u64,
        modified: (stat.st_mtime as i64, stat.st_mtime_nsec as u32),
        changed: Some((stat.st_ctime as i64, stat.st_ctime_nsec as u32)),
    }
}
