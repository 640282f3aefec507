use std::{
    env,
    path::{self, PathBuf},
};

use agentd_protocol::{
    method::{AddSkill, ListSkills, RemoveSkill, SetDefaultSkill, ShowSkill, SkillInfo, SkillSource},
    paths::Paths,
};
use anyhow::Result;
use clap::Subcommand;

use crate::{
    connection::{self, Connection},
    terminal,
};

const DESCRIPTION_CHARS: usize = 70;

#[derive(Subcommand)]
pub enum Action {
    /// Store a copy of each folder or zip as the next version of its skill, and print NAME@VERSION
    Add {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
        /// Leave the default version as it is
        #[arg(long)]
        keep_default: bool,
    },
    /// List the skills that a turn in this folder finds
    List {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print a skill's SKILL.md, and name its files
    Show {
        #[arg(value_name = "NAME[@VERSION]")]
        skill: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Choose the version that turns get
    Default {
        #[arg(value_name = "NAME@VERSION")]
        skill: String,
    },
    /// Delete a version that was added, or all of them
    Rm {
        #[arg(value_name = "NAME[@VERSION]")]
        skill: String,
    },
}

pub fn run(paths: &Paths, action: Action) -> Result<()> {
    let workspace = env::current_dir().ok();
    match action {
        Action::Add { paths: bundles, keep_default } => {
            for bundle in bundles {
                let added = Connection::open(paths)?.call(&AddSkill { path: path::absolute(bundle)?, keep_default })?;
                terminal::print(&format!("{}@{}\n", added.name, added.version.unwrap_or_default()))?;
            }
        }
        Action::List { json } => {
            let list = connection::query(paths, &ListSkills { workspace })?;
            if json {
                return terminal::print_json(&list);
            }
            terminal::print_table(["SKILL", "FROM", "DESCRIPTION"], list.skills.into_iter().map(row))?;
            list.problems.iter().for_each(|problem| terminal::note(problem));
        }
        Action::Show { skill, json } => {
            let content = connection::query(paths, &ShowSkill { skill, workspace })?;
            if json {
                return terminal::print_json(&content);
            }
            terminal::print(&terminal::harmless(&content.text))?;
            let files: Vec<_> = content.files.iter().map(|file| file.to_string_lossy()).collect();
            terminal::note(&format!("in {}: {}", content.info.folder.display(), files.join(", ")));
        }
        Action::Default { skill } => _ = connection::query(paths, &SetDefaultSkill { skill })?,
        Action::Rm { skill } => _ = Connection::open(paths)?.call(&RemoveSkill { skill })?,
    }
    Ok(())
}

fn row(skill: SkillInfo) -> [String; 3] {
    let from = match skill.source {
        SkillSource::Library => {
            let mark = |version: &u32| format!("{version}{}", if Some(*version) == skill.version { "*" } else { "" });
            format!("versions {}", skill.versions.iter().map(mark).collect::<Vec<_>>().join(" "))
        }
        SkillSource::Project | SkillSource::Home => skill.folder.display().to_string(),
    };
    let description = match skill.description.char_indices().nth(DESCRIPTION_CHARS) {
        Some((end, _)) => format!("{}…", &skill.description[..end]),
        None => skill.description,
    };
    [skill.name, from, description]
}
