//! The verbs for files, skills, secrets and MCP servers.

mod files;
mod mcp;
mod secret;
mod skill;

use std::{
    io::Read,
    path::{self, PathBuf},
    process::ExitCode,
};

use agentd_protocol::{equipment::Wanted, paths::Paths};
use anyhow::Result;
use clap::{Args, Subcommand};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List, put and get a conversation's files
    #[command(subcommand)]
    Files(files::Action),
    /// Add, list and remove skills: folders of instructions that a model reads when it needs them
    #[command(subcommand)]
    Skill(skill::Action),
    /// Keep keys that commands can use but never see
    #[command(subcommand)]
    Secret(secret::Action),
    /// Add, list and remove MCP servers, whose tools the model is offered
    #[command(subcommand)]
    Mcp(mcp::Action),
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Files(action) => files::run(paths, action),
            Self::Mcp(action) => mcp::run(paths, action),
            Self::Skill(action) => skill::run(paths, action),
            Self::Secret(action) => secret::run(paths, action),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

// What any verb that starts a turn can give it.
#[derive(Default, Args)]
pub struct EquipmentOptions {
    /// Give the model a file. CSV and Excel files are loaded into SQLite
    #[arg(short, long)]
    file: Vec<PathBuf>,
    /// Copy the files that the turn makes to this folder, overwriting nothing
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Have the model use this skill
    #[arg(long, value_name = "NAME[@VERSION]", value_delimiter = ',')]
    skill: Vec<String>,
    /// Let this turn's commands use a secret, and reach its hosts
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Vec<String>,
}

impl EquipmentOptions {
    pub fn wanted(self) -> Result<Wanted> {
        Ok(Wanted {
            files: self.file.iter().map(|path| files::input(path)).collect::<Result<_>>()?,
            skills: self.skill,
            secrets: self.secret,
            output: self.output.map(path::absolute).transpose()?,
            ..Wanted::default()
        })
    }

    /// Adds piped input as the file `stdin`.
    pub fn add_piped(&mut self, pipe: impl Read) -> Result<()> {
        files::spool(pipe, "stdin".as_ref()).map(|path| self.file.push(path))
    }
}
