//! Providers, their logins and their models.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Done, Env, methods};

methods! {
    "login/run": LogIn => Done,
    "login/answer": LoginAnswer => Done,
    "login/remove": LogOut => LoggedOut,
    "login/status": LoginStatus => Providers,
    "login/token": GetToken => FreshToken,
    "model/list": ListModels => ModelList,
    "daemon/doctor": Doctor => Vec<Finding>,
}

/// Signs in, proves the login and stores it. [`LoginStep`] notifications come until the result does,
/// and closing the connection gives up. Whatever is left out is asked for, if a person can answer.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogIn {
    pub provider: Option<String>,
    /// Adds the provider to the config, as another account of this one.
    pub preset: Option<String>,
    /// One of the provider's ways to sign in.
    pub method: Option<String>,
    pub key: Option<String>,
    /// Leaves the credential as it is, and only chooses and proves a model.
    pub keep: bool,
    pub model: Option<String>,
    /// Makes the model the default even if there is one.
    pub make_default: bool,
    pub skip_proof: bool,
    pub folder: Option<String>,
    pub scope: Option<String>,
    pub client_id: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// The address of the user's own Ollama, or the path of its program.
    pub ollama: Option<String>,
    pub has_browser: bool,
    /// Its proxy settings and the programs on its `PATH` are recorded with the login.
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LoginStep {
    Say {
        text: String,
    },
    /// An http or https page for the user to visit.
    Open {
        url: String,
    },
    Progress {
        label: String,
        done_bytes: u64,
        total_bytes: u64,
    },
    /// Stands until it is answered or the next message comes. A choice is named by its number, from 1.
    Ask {
        id: u64,
        question: String,
        choices: Vec<String>,
        is_secret: bool,
    },
}

impl LoginStep {
    pub const NOTIFICATION: &str = "login/step";
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LoginAnswer {
    pub id: u64,
    /// Absent where nobody can answer.
    pub text: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LogOut {
    pub provider: String,
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LoggedOut {
    pub had_login: bool,
    /// Why the provider may still honour the login that is gone from here.
    pub not_revoked: Option<String>,
    /// Where a turn would get its credential from now.
    pub login: LoginSource,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LoginStatus {
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Providers {
    pub config: PathBuf,
    /// The default model.
    pub model: Option<String>,
    pub providers: Vec<ProviderInfo>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ProviderInfo {
    pub name: String,
    pub base_url: String,
    pub login: LoginSource,
    /// How a stored login was made, and for whom.
    pub description: Option<String>,
    /// When its present token expires, in milliseconds since the Unix epoch.
    pub expires_at: Option<u64>,
    /// Whether the daemon gets the next token by itself.
    pub renews: bool,
    /// An exported key that the stored login takes precedence over.
    pub ignored_variable: Option<String>,
}

/// Where a turn would get its credential from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum LoginSource {
    Stored,
    Environment {
        variable: String,
    },
    NotNeeded,
    Missing,
    /// A stored login that no longer works. An exported key does not stand in for it.
    Ended {
        reason: String,
    },
}

impl LoginSource {
    pub fn has_credential(&self) -> bool {
        matches!(self, Self::Stored | Self::Environment { .. })
    }

    pub fn is_ready(&self) -> bool {
        self.has_credential() || *self == Self::NotNeeded
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetToken {
    pub provider: String,
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FreshToken {
    pub token: String,
    /// In milliseconds since the Unix epoch.
    pub expires_at: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListModels {
    /// Every provider that is in use, if absent.
    pub provider: Option<String>,
    #[serde(default)]
    pub env: Env,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct ModelList {
    pub models: Vec<ModelInfo>,
    /// One for each provider whose models are missing from the list.
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ModelInfo {
    pub provider: String,
    pub name: String,
    pub context_window: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Doctor {
    #[serde(default)]
    pub only_sandbox: bool,
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub check: String,
    pub ok: bool,
    /// What was seen and, after a failure, the fix.
    pub detail: String,
}
