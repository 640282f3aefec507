use std::io::{self, IsTerminal, Read};

use agentd_protocol::{method::SetKey, paths::Paths};
use anyhow::{Context, Result};
use clap::Args;

use crate::{
    connection::{self, Connection},
    terminal,
};

/// Far more than any key, so that the daemon can say what is wrong with it.
const MAX_INPUT_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Arguments {
    /// A built-in provider, or one from the config; `status` lists them
    provider: String,
    /// Read an API key from stdin
    #[arg(long, required = true)]
    with_key: bool,
}

pub fn run(paths: &Paths, Arguments { provider, .. }: Arguments) -> Result<()> {
    let key = if io::stdin().is_terminal() {
        rpassword::prompt_password(format!("API key for {provider}: ")).context("cannot read the key")?
    } else {
        let mut bytes = Vec::new();
        io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut bytes).context("cannot read the key")?;
        encoding_rs::UTF_8.decode(&bytes).0.into_owned()
    };
    Connection::open(paths)?.call(&SetKey { provider: provider.clone(), key, env: connection::environment() })?;
    terminal::note(&format!("stored the key for `{provider}`"));
    Ok(())
}
