//! Finding skills where agents keep them: in the project, in our library and in the home folder.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, VecDeque},
    fs::{self, File},
    path::{Path, PathBuf},
};

use agentd_protocol::{method::SkillSource, paths::Paths, rpc::RpcError};
use anyhow::{Result, ensure};

use super::{Library, MANIFEST, Manifest, Skill, manifest::normal_name};
use crate::sandbox::{Hidden, beneath};

const IN_PROJECT: &[&str] = &[".agents/skills", ".claude/skills", ".github/skills"];
const IN_HOME: &[&str] =
    &[".agents/skills", ".codex/skills", ".claude/skills", ".copilot/skills", ".cursor/skills", ".gemini/skills"];

/// Below each of those.
const MAX_DEPTH: usize = 4;
const MAX_FOLDERS: usize = 2000;

#[derive(Default)]
pub struct Found {
    /// By name. The project's wins over the library's, and that over one in the home folder.
    pub skills: BTreeMap<String, Skill>,
    /// Each names a skill that was passed over, and why.
    pub problems: Vec<String>,
}

pub fn discover(workspace: Option<&Path>, paths: &Paths, library: &Library) -> Found {
    let mut found = Found::default();
    let hidden = LazyCell::new(|| Hidden::new(paths));
    let home = paths.user_home.as_ref().and_then(|home| home.canonicalize().ok());

    let ancestors: Vec<_> = workspace.iter().flat_map(|workspace| workspace.ancestors()).collect();
    let is_in_project = |folder: &&Path| home.as_ref().is_none_or(|home| !home.starts_with(folder));
    let ancestors: Vec<_> = ancestors.into_iter().take_while(is_in_project).collect();
    let top = ancestors.iter().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    for project in ancestors.iter().take(top + 1) {
        for folder in IN_PROJECT.iter().flat_map(|root| skill_folders(project.join(root))) {
            // A command may have written it, so it must not lead out of the project.
            found.consider(&folder, SkillSource::Project, |_| {
                let file = folder.strip_prefix(ancestors[top])?.join(MANIFEST);
                Ok(hidden.read_beneath(ancestors[top], &file.to_string_lossy(), Manifest::MAX_BYTES)?)
            });
        }
    }

    for name in library.names() {
        match library.get(&name, None) {
            Ok(skill) => found.add(skill),
            Err(error) => found.problems.push(format!("the skill `{name}` was not loaded: {error:#}")),
        }
    }

    let roots: Vec<_> = home.iter().flat_map(|home| IN_HOME.iter().map(|root| home.join(root))).collect();
    for folder in roots.iter().cloned().flat_map(skill_folders) {
        found.consider(&folder, SkillSource::Home, |real| {
            // Other agents keep their skills beside their logins, and the whole folder gets mounted.
            let is_apart = !hidden.covers(real) || roots.iter().any(|root| real.starts_with(root));
            ensure!(is_apart && !hidden.paths().any(|path| path.starts_with(real)), "its folder holds credentials");
            let file = real.join(MANIFEST).canonicalize()?;
            ensure!(file.starts_with(real), "it is a link that leads out of its folder: link the folder instead");
            let parent = beneath::open_folder(&File::open(real)?, file.parent().unwrap_or(real).strip_prefix(real)?)?;
            Ok(beneath::read_child(parent, file.file_name().unwrap_or_default(), Manifest::MAX_BYTES as u64)?)
        });
    }
    found
}

impl Found {
    /// The skill that `NAME` or `NAME@VERSION` stands for.
    pub fn resolve(&self, reference: &str, library: &Library) -> Result<Skill> {
        match Library::parse_reference(reference)? {
            (name, version @ Some(_)) => library.get(name, version),
            (name, None) => Ok(self.skills.get(&normal_name(name)).cloned().ok_or_else(|| {
                RpcError::invalid(format!("there is no skill `{name}`: `agentctl skill list` shows what was found"))
            })?),
        }
    }

    /// `read` is given the folder's real path, and returns the start of its `SKILL.md`.
    fn consider(&mut self, folder: &Path, source: SkillSource, read: impl FnOnce(&Path) -> Result<Vec<u8>>) {
        let load = || -> Result<_> {
            let real = folder.canonicalize()?;
            let manifest = Manifest::parse(&read(&real)?, &folder.file_name().unwrap_or_default().to_string_lossy())?;
            Ok(Skill { manifest, folder: real, source, version: None })
        };
        match load() {
            Ok(skill) => self.add(skill),
            Err(error) => self.problems.push(format!("{} was not loaded: {error:#}", folder.join(MANIFEST).display())),
        }
    }

    fn add(&mut self, skill: Skill) {
        let first = self.skills.entry(skill.manifest.name.clone()).or_insert_with(|| skill.clone());
        // Installers link one skill into the folder of every agent.
        if first.folder != skill.folder {
            self.problems.push(format!("{} is hidden by {}", skill.folder.display(), first.folder.display()));
        }
    }
}

/// The folders at or below `root` that have a `SKILL.md`, the shallowest first and then by name.
fn skill_folders(root: PathBuf) -> Vec<PathBuf> {
    let (mut found, mut folders) = (Vec::new(), VecDeque::from([(root, 0)]));
    for _ in 0..MAX_FOLDERS {
        let Some((folder, depth)) = folders.pop_front() else { break };
        if depth > 0 && folder.join(MANIFEST).symlink_metadata().is_ok() {
            found.push(folder);
        } else if depth < MAX_DEPTH {
            // Among the dot folders are the skills that another agent ships for its own tools.
            let is_searched = |child: &fs::DirEntry| {
                let name = child.file_name();
                !name.as_encoded_bytes().starts_with(b".") && name != "node_modules" && child.path().is_dir()
            };
            let children = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_FOLDERS).filter(is_searched);
            let mut children: Vec<_> = children.map(|child| (child.path(), depth + 1)).collect();
            children.sort();
            folders.extend(children);
        }
    }
    found
}
