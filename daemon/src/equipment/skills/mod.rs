//! Skills: folders with a `SKILL.md`. The context lists them, and the model reads one when it needs it.

mod bundle;
mod discovery;
mod library;
mod manifest;

use std::path::PathBuf;

use agentd_protocol::method::SkillSource;

pub use self::{
    bundle::Bundle,
    discovery::{Found, discover},
    library::Library,
    manifest::Manifest,
};
use crate::{sandbox::Policy, text};

pub const MANIFEST: &str = "SKILL.md";

const INTRODUCTION: &str = "Skills are instructions for kinds of task. When one fits the request, read its file \
    before you start, and follow it. Paths in it are relative to its folder.";

/// A catalog may take this many characters for each 1,000 tokens of the window, which is about 2% of it.
const CHARS_PER_THOUSAND_TOKENS: usize = 80;
const MIN_CATALOG_CHARS: usize = 2000;

#[derive(Clone)]
pub struct Skill {
    pub manifest: Manifest,
    /// On the host, by its real path.
    pub folder: PathBuf,
    pub source: SkillSource,
    /// In a library.
    pub version: Option<u32>,
}

impl Skill {
    /// Shows the folder to commands. A project's skill is in their sight already.
    pub fn mount(&self, policy: &mut Policy) {
        if self.source != SkillSource::Project {
            policy.skills.insert(self.manifest.name.clone(), self.folder.clone());
        }
    }

    /// Where commands find its `SKILL.md`, once it is mounted.
    pub fn path(&self, policy: &Policy) -> PathBuf {
        policy.skill_folder(&self.manifest.name).unwrap_or_else(|| self.folder.clone()).join(MANIFEST)
    }
}

/// What the model is told of these mounted skills, and how many of the last ones did not fit in.
pub fn catalog(skills: &[Skill], policy: &Policy, window: u64) -> (String, usize) {
    let room = (window as usize / 1000 * CHARS_PER_THOUSAND_TOKENS).max(MIN_CATALOG_CHARS);
    let lines = |description_chars| {
        skills.iter().map(move |skill| {
            let Manifest { name, description, .. } = &skill.manifest;
            format!("\n- {name}: {} ({})", text::one_line(description, description_chars), skill.path(policy).display())
        })
    };
    let fits = |chars: &usize| lines(*chars).map(|line| line.chars().count()).sum::<usize>() <= room;
    let description_chars = [1024, 512, 256, 128].into_iter().find(fits).unwrap_or(64);
    let mut used = 0;
    let has_room = |line: &String| {
        used += line.chars().count();
        used <= room
    };
    let listed: Vec<_> = lines(description_chars).take_while(has_room).collect();
    let text = if listed.is_empty() { String::new() } else { format!("{INTRODUCTION}{}", listed.concat()) };
    (text, skills.len() - listed.len())
}
