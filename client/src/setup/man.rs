use std::{fs, path::Path};

use anyhow::{Context, Result};
use clap::CommandFactory;

pub fn run(folder: &Path) -> Result<()> {
    clap_mangen::generate_to(crate::Arguments::command(), folder)
        .and_then(|()| fs::write(folder.join("agentd.1"), ".so man1/agentctl-daemon.1\n"))
        .with_context(|| format!("cannot write to {}", folder.display()))
}
