use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agentd_protocol::{
    method::{LoginSource, LoginStatus, ProviderInfo},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;

use crate::{connection, terminal};

#[derive(Args)]
pub struct Arguments {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let status = connection::query(paths, &LoginStatus { env: connection::environment() })?;
    if arguments.json {
        return terminal::print_json(&status);
    }
    let model = status.model.as_deref().unwrap_or("none: run `agentctl login`");
    terminal::print(&terminal::harmless(&format!("config  {}\nmodel   {model}\n\n", status.config.display())))?;
    let mut providers = status.providers;
    providers.sort_by_key(|provider| matches!(provider.login, LoginSource::Missing | LoginSource::NotNeeded));
    let rows = providers.iter().map(|provider| [provider.name.clone(), expiry(provider), login(provider)]);
    Ok(terminal::print_table(["PROVIDER", "EXPIRES", "LOGIN"], rows)?)
}

fn login(provider: &ProviderInfo) -> String {
    match &provider.login {
        LoginSource::Stored => {
            let ignored = provider.ignored_variable.as_ref().map(|variable| format!(" (${variable} is ignored)"));
            format!("{}{}", provider.description.as_deref().unwrap_or("stored"), ignored.unwrap_or_default())
        }
        LoginSource::Environment { variable } => format!("${variable}"),
        LoginSource::NotNeeded => format!("not needed at {}", provider.base_url),
        LoginSource::Missing => "none".into(),
        LoginSource::Ended { reason } => format!("ended, so run `agentctl login {}`: {reason}", provider.name),
    }
}

fn expiry(provider: &ProviderInfo) -> String {
    let Some(expires_at) = provider.expires_at else { return "-".into() };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    match Duration::from_millis(expires_at).checked_sub(now) {
        Some(left) => {
            format!("in {}{}", terminal::rough_duration(left.as_secs()), if provider.renews { ", renews" } else { "" })
        }
        None => "renews at next use".into(),
    }
}
