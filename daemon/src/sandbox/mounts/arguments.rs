//! From the plan to bubblewrap's arguments, with the folders and files that those name.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    Mount, Mounts,
    caches::{self, Fallback, LINKED_ROOT, Layer},
};
use crate::{files, sandbox::Folders};

/// Keep it for as long as the container runs.
#[derive(Default)]
pub struct Prepared {
    pub arguments: Vec<OsString>,
    layer: Option<Layer>,
}

impl Mounts {
    pub fn has_overlays(&self) -> bool {
        self.table.iter().any(|(path, mount)| matches!(mount, Mount::Cache(_)) && path.is_dir())
    }

    pub fn prepare(&self, folders: &Folders, may_overlay: bool) -> io::Result<Prepared> {
        self.clear_the_way()?;
        let mut prepared = Prepared::default();
        for (path, mount) in &self.table {
            let own_name = || blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16].to_owned();
            match mount {
                Mount::Read => prepared.add("--ro-bind", [path, path]),
                Mount::Write => prepared.add("--bind", [path, path]),
                Mount::Private(source) => prepared.add("--bind", [source, path]),
                Mount::Lent(source) => prepared.add("--ro-bind", [source, path]),
                Mount::Link(target) => prepared.add("--symlink", [target, path]),
                Mount::HiddenFile => prepared.add("--ro-bind", [&"/dev/null".into(), path]),
                Mount::HiddenFolder => prepared.add("--tmpfs", [path]),
                Mount::Devices => prepared.add("--dev", [path]),
                Mount::Processes => prepared.add("--proc", [path]),
                Mount::Text(text) => {
                    let copy = folders.settings().join(own_name());
                    fs::write(&copy, text)?;
                    prepared.add("--ro-bind", [&copy, path]);
                }
                Mount::Cache(fallback) => {
                    let layer = prepared.layer.take().map_or_else(|| Layer::take(&self.cache_root), Ok)?;
                    let folder = layer.folder.join(own_name());
                    prepared.layer = Some(layer);
                    prepared.add_cache(path, &folder, (!may_overlay || !path.is_dir()).then_some(*fallback))?;
                }
            }
        }
        // A write to a made-up folder must fail, rather than seem to work and vanish.
        let made_up =
            self.table.iter().filter(|(_, mount)| **mount == Mount::HiddenFolder).map(|(path, _)| path.clone());
        let root = Some(PathBuf::from("/")).filter(|root| !self.table.contains_key(root));
        made_up.chain(root).for_each(|path| prepared.add("--remount-ro", [&path]));
        Ok(prepared)
    }

    /// bubblewrap creates the mount points inside private folders, where an earlier command may have
    /// left a link to lead it elsewhere.
    fn clear_the_way(&self) -> io::Result<()> {
        for (path, mount) in &self.table {
            let Some((root, Mount::Private(source))) = path.parent().and_then(|parent| self.holder(parent)) else {
                continue;
            };
            let mut point = source.clone();
            for step in path.components().skip(root.components().count()) {
                point.push(step);
                if point.symlink_metadata().is_ok_and(|metadata| !metadata.is_dir()) {
                    fs::remove_file(&point)?;
                }
            }
            if matches!(mount, Mount::Text(_) | Mount::Link(_)) || path.is_file() {
                files::remove_tree(&point)?;
            }
        }
        Ok(())
    }
}

impl Prepared {
    fn add<const N: usize>(&mut self, option: &str, paths: [&PathBuf; N]) {
        self.arguments.push(option.into());
        self.arguments.extend(paths.map(OsString::from));
    }

    fn add_cache(&mut self, path: &PathBuf, folder: &Path, fallback: Option<Fallback>) -> io::Result<()> {
        let create = |name| fs::create_dir_all(folder.join(name)).map(|()| folder.join(name));
        let Some(fallback) = fallback else {
            self.add("--overlay-src", [path]);
            self.add("--overlay", [&create("upper")?, &create("work")?, path]);
            return Ok(());
        };
        let private = create("private")?;
        if let (Fallback::Links(depth), true) = (fallback, path.is_dir()) {
            let shown = Path::new(LINKED_ROOT).join(folder.file_name().unwrap_or_default());
            caches::link_tree(path, &shown, &private, depth)?;
            self.add("--ro-bind", [path, &shown]);
        }
        self.add("--bind", [&private, path]);
        Ok(())
    }
}
