use std::path::{self, Path, PathBuf};

use agentd_protocol::{
    method::{LogIn, LoginStatus},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::{Context, Result, bail};
use clap::Args;

use super::dialog;
use crate::{connection, stdin, terminal};

#[derive(Args)]
pub struct Arguments {
    /// A built-in provider or one from the config [default: choose from a list]
    provider: Option<String>,
    /// Read the key from stdin
    #[arg(long, requires = "provider")]
    with_key: bool,
    /// Add the provider to the config as a further account of this built-in one
    #[arg(long, value_name = "BUILT_IN", requires = "provider")]
    preset: Option<String>,
    /// OAuth: loopback, device or verification-code. Yandex: yc, browser, service-account, api-key or yandex-id
    #[arg(long)]
    method: Option<String>,
    /// The model to test with. For `local` also a GGUF file, or OWNER/REPOSITORY/FILE.gguf on Hugging Face
    #[arg(short, long)]
    model: Option<String>,
    /// Make that model the default even if there is one
    #[arg(long = "default")]
    make_default: bool,
    /// Store the login without a test request
    #[arg(long)]
    no_test: bool,
    /// Print the sign-in page's address, and open no browser
    #[arg(long)]
    no_browser: bool,
    /// Trust this CA for this provider alone
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The id of your OAuth or GigaChat client
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Yandex: the folder that pays
    #[arg(long, value_name = "ID")]
    folder: Option<String>,
    /// GigaChat: PERS, B2B or CORP
    #[arg(long)]
    scope: Option<String>,
    /// Local: the address of your own Ollama, or the path of its program
    #[arg(long, value_name = "ADDRESS|PATH")]
    ollama: Option<String>,
    /// Use a login that is there already; exit with 3 if there is none
    #[arg(long, exclusive = true)]
    existing: bool,
}

pub fn run(paths: &Paths, arguments: Arguments) -> Result<()> {
    if arguments.existing {
        return match what_is_missing(paths, None)? {
            Some(request) if request.keep => dialog::run(paths, request),
            Some(request) => bail!(login_needed(&request)),
            None => Ok(()),
        };
    }
    let request = LogIn {
        key: arguments.with_key.then(|| stdin::read_secret("Key")).transpose()?,
        provider: arguments.provider,
        preset: arguments.preset,
        method: arguments.method,
        model: arguments.model.map(absolute_if_file),
        make_default: arguments.make_default,
        skip_proof: arguments.no_test,
        folder: arguments.folder,
        scope: arguments.scope,
        client_id: arguments.client_id,
        ca_file: arguments.ca_file.map(path::absolute).transpose().context("cannot resolve --ca-file")?,
        ollama: arguments.ollama.map(absolute_if_file),
        has_browser: !arguments.no_browser && dialog::has_browser(),
        ..LogIn::default()
    };
    dialog::run(paths, request)
}

/// Sees to it that this model, or else the default one, has a login. Without a person it names the command.
pub fn ensure_login(paths: &Paths, model: Option<&str>) -> Result<()> {
    match what_is_missing(paths, model)? {
        Some(request) if terminal::has_person() => {
            terminal::note("First, a login. Then it carries on.");
            dialog::run(paths, request)
        }
        Some(request) => bail!(login_needed(&request)),
        None => Ok(()),
    }
}

/// The login that would make the model usable, unless it is so already.
fn what_is_missing(paths: &Paths, model: Option<&str>) -> Result<Option<LogIn>> {
    let status = connection::query(paths, &LoginStatus { env: connection::environment() })?;
    let request = LogIn { has_browser: dialog::has_browser(), ..LogIn::default() };
    let mut providers = status.providers.into_iter();
    let Some(model) = model.or(status.model.as_deref()) else {
        let provider = providers.find(|provider| provider.login.has_credential()).map(|provider| provider.name);
        return Ok(Some(LogIn { keep: provider.is_some(), provider, ..request }));
    };
    // The turn itself says what is wrong with a name.
    let Some((name, model)) = model.split_once('/') else { return Ok(None) };
    let provider = providers.find(|provider| provider.name == name && !provider.login.is_ready());
    Ok(provider.map(|provider| LogIn { provider: Some(provider.name), model: Some(model.to_owned()), ..request }))
}

fn login_needed(missing: &LogIn) -> RpcError {
    RpcError::login_needed(match &missing.provider {
        Some(name) if missing.keep => {
            format!("no model is chosen: pass -m {name}/MODEL, or run `agentctl login --existing`")
        }
        Some(name) => format!("there is no login for `{name}`: run `agentctl login {name}`"),
        None => {
            "there is no login yet: run `agentctl login`, or `agentctl login local` for a model with no account".into()
        }
    })
}

/// The daemon does not stand in this folder. A bare word is a name, even if a folder has it too.
fn absolute_if_file(text: String) -> String {
    let is_path = Path::new(&text).is_file() || (text.contains('/') && Path::new(&text).exists());
    path::absolute(&text).ok().filter(|_| is_path).and_then(|path| path.to_str().map(String::from)).unwrap_or(text)
}
