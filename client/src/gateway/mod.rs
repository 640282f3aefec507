//! The verbs that put other tools on the daemon's logins.

mod exec;
mod keys;
mod settings;

use std::process::ExitCode;

use agentd_protocol::{method::Rights, paths::Paths};
use anyhow::Result;
use clap::{Args, Subcommand};

/// Where the printed settings look for the key.
const KEY_VARIABLE: &str = "AGENTD_KEY";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run any OpenAI or Anthropic tool on the daemon's logins, with a key that ends with it
    Exec(exec::Arguments),
    /// Show the HTTP gateway and its keys, add or revoke one, or print a tool's settings
    Gateway(keys::Arguments),
}

#[derive(Args)]
struct RightsFlags {
    /// The model that answers when the tool names one that is not known [default: the config's]
    #[arg(short, long, value_name = "PROVIDER/MODEL")]
    model: Option<String>,
    /// Allow only these models. A name may end in `*`
    #[arg(long, value_name = "PROVIDER/MODEL", value_delimiter = ',')]
    only: Vec<String>,
    /// Allow the hosted shell, its containers and its skills
    #[arg(long)]
    hosted: bool,
}

impl Verb {
    pub fn run(self, paths: &Paths) -> Result<ExitCode> {
        match self {
            Self::Exec(arguments) => exec::run(paths, arguments),
            Self::Gateway(arguments) => keys::run(paths, arguments).map(|()| ExitCode::SUCCESS),
        }
    }
}

impl From<RightsFlags> for Rights {
    fn from(RightsFlags { model, only, hosted }: RightsFlags) -> Self {
        Self { model, only, hosted }
    }
}
