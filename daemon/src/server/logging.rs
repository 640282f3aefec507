//! The daemon's own log: two files of bounded size. It never holds a conversation's text.

use std::{
    fs::{self, File},
    io::{self, Write},
    sync::Mutex,
};

use agentd_protocol::paths::Paths;
use anyhow::{Context, Result};

use super::Launch;

const MAX_FILE_BYTES: u64 = 2 << 20;

pub fn start(paths: &Paths, launch: Launch) -> Result<()> {
    let file = open(paths).with_context(|| format!("cannot write {}", paths.log_file().display()))?;
    let writer = Rotating { paths: paths.clone(), size: file.metadata()?.len(), file, launch };
    tracing_subscriber::fmt().with_writer(Mutex::new(writer)).with_target(false).log_internal_errors(false).init();
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(())
}

struct Rotating {
    paths: Paths,
    file: File,
    size: u64,
    launch: Launch,
}

impl Write for Rotating {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.launch != Launch::Background {
            let _ = io::stderr().write_all(line);
        }
        if self.size + line.len() as u64 > MAX_FILE_BYTES {
            // The user may have deleted it.
            let _ = fs::rename(self.paths.log_file(), self.paths.previous_log_file());
            (self.file, self.size) = (open(&self.paths)?, 0);
        }
        self.size += line.len() as u64;
        self.file.write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn open(paths: &Paths) -> io::Result<File> {
    let path = paths.log_file();
    path.parent().map(fs::create_dir_all).transpose()?;
    File::options().create(true).append(true).open(path)
}
