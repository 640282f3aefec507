use agentd_protocol::{
    method::{LogOut, LoginSource},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{
    connection::{self, Connection},
    terminal::{self, Style},
};

#[derive(Args)]
pub struct Arguments {
    provider: String,
}

pub fn run(paths: &Paths, Arguments { provider }: Arguments) -> Result<()> {
    let outcome =
        Connection::open(paths)?.call(&LogOut { provider: provider.clone(), env: connection::environment() })?;
    terminal::note(&match outcome.had_login {
        true => format!("the login for `{provider}` is deleted"),
        false => format!("`{provider}` has no stored login"),
    });
    if let Some(reason) = outcome.not_revoked {
        terminal::progress(
            Style::Yellow,
            &format!("it could not be revoked, so end it in your account there: {reason}\n"),
        );
    }
    if let LoginSource::Environment { variable } = outcome.login {
        terminal::progress(Style::Yellow, &format!("${variable} is exported here, so turns will use that key\n"));
    }
    Ok(())
}
