use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    path::{self, PathBuf},
};

use agentd_protocol::{method::Import, paths::Paths, rpc::RpcError};
use anyhow::{Context, Result};
use clap::Args;
use tempfile::NamedTempFile;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// What `export` printed, or - for stdin
    file: PathBuf,
    /// The conversation's name [default: a generated one]
    new_name: Option<String>,
    /// Its workspace [default: this folder]
    #[arg(short = 'C', long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print the conversation as `list --json` would
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { file, new_name, workspace, json }: Arguments) -> Result<()> {
    let unreadable = |error| RpcError::invalid(format!("cannot read {}: {error}", file.display()));
    let mut input: Box<dyn Read> =
        if file.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(&file).map_err(unreadable)?) };
    let mut daemon = Connection::open(paths)?;
    // The daemon cannot open this process's pipes. No container sees the state folder.
    let spool = paths.state_dir.join(Import::SPOOL_FOLDER);
    fs::create_dir_all(&spool)?;
    let mut copy = NamedTempFile::new_in(spool)?;
    io::copy(&mut input, &mut copy).map_err(unreadable)?;
    let imported = daemon.call(&Import {
        file: copy.path().to_owned(),
        name: new_name,
        workspace: workspace.map(path::absolute).transpose().context("cannot resolve -C")?,
        cwd: env::current_dir().ok(),
    })?;
    if json { terminal::print_json(&imported) } else { Ok(terminal::print(&format!("{}\n", imported.name))?) }
}
