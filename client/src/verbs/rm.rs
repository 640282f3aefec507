use agentd_protocol::{method::Remove, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

/// Like `rm`, it goes on after a name that fails.
pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    let mut errors: Vec<_> =
        arguments.names.into_iter().filter_map(|conversation| daemon.call(&Remove { conversation }).err()).collect();
    let last = errors.pop();
    errors.iter().for_each(|error| terminal::error(&format!("{error:#}")));
    last.map_or(Ok(()), Err)
}
