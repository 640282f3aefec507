use std::{
    fs::{DirBuilder, File},
    io::{self, Read},
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use agentd_protocol::{
    equipment::{InputFile, spool_folder},
    method::{GetFiles, ListFiles, PutFiles},
    paths::Paths,
    rpc::RpcError,
    text::human_size,
};
use anyhow::{Context, Result};
use clap::Subcommand;

use crate::{
    connection::{self, Connection},
    terminal,
};

#[derive(Subcommand)]
pub enum Action {
    /// List the files in a conversation's data folder
    List {
        conversation: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Copy files in. The next turn gets them as if they came with -f
    Put {
        conversation: String,
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// Copy files out, or all of them, and print their paths. Nothing is overwritten
    Get {
        conversation: String,
        files: Vec<PathBuf>,
        /// Where to
        #[arg(short, long, value_name = "DIR", default_value = ".")]
        output: PathBuf,
    },
}

pub fn run(paths: &Paths, action: Action) -> Result<()> {
    match action {
        Action::List { conversation, json } => {
            let list = connection::query(paths, &ListFiles { conversation })?;
            if json {
                return terminal::print_json(&list);
            }
            let rows = list.files.into_iter().map(|file| [file.path.display().to_string(), human_size(file.bytes)]);
            terminal::print_table(["FILE", "SIZE"], rows)?;
            terminal::note(&format!("in {}", list.folder.display()));
        }
        Action::Put { conversation, files } => {
            let files = files.iter().map(|file| input(file)).collect::<Result<_>>()?;
            Connection::open(paths)?.call(&PutFiles { conversation, files })?;
        }
        Action::Get { conversation, files, output } => {
            let request = GetFiles { conversation, files, output: path::absolute(output)?, umask: connection::umask() };
            let copies = Connection::open(paths)?.call(&request)?;
            if copies.is_empty() {
                terminal::note("there are no files to copy");
            }
            for copy in copies {
                terminal::print(&terminal::harmless(&format!("{}\n", copy.path.display())))?;
            }
        }
    }
    Ok(())
}

/// The daemon reads a file itself, but not a pipe or a descriptor of ours, such as `<(command)`.
pub fn input(path: &Path) -> Result<InputFile> {
    let unreadable = |error| RpcError::invalid(format!("cannot read {}: {error}", path.display()));
    let metadata = path.metadata().map_err(unreadable)?;
    let is_ours = ["/dev/stdin", "/dev/fd", "/proc/self"].iter().any(|start| path.starts_with(start));
    if !is_ours && (metadata.is_file() || metadata.is_dir()) {
        return Ok(InputFile::Path(path::absolute(path)?));
    }
    spool(File::open(path).map_err(unreadable)?, path.file_name().unwrap_or_default().as_ref()).map(InputFile::Path)
}

/// Saves what a pipe gives in a place from which the daemon takes it.
pub fn spool(mut pipe: impl Read, name: &Path) -> Result<PathBuf> {
    let folder = spool_folder(&Paths::from_env()?).join(format!("{:016x}", fastrand::u64(..)));
    let path = folder.join(name);
    let saved = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    let saved = saved.and_then(|()| io::copy(&mut pipe, &mut File::create(&path)?));
    saved.with_context(|| format!("cannot save {}", path.display())).map(|_| path)
}
