//! Providers and their logins.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Done, Env, methods};

methods! {
    "login/key": SetKey => Done,
    "login/status": LoginStatus => Providers,
}

#[derive(Serialize, Deserialize)]
pub struct SetKey {
    pub provider: String,
    pub key: String,
    /// The proxy settings in it are recorded with the login.
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize)]
pub struct LoginStatus {
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize)]
pub struct Providers {
    pub config: PathBuf,
    /// The default model.
    pub model: Option<String>,
    pub providers: Vec<ProviderInfo>,
}

#[derive(Serialize, Deserialize)]
pub struct ProviderInfo {
    pub name: String,
    pub base_url: String,
    pub login: LoginSource,
}

/// Where a turn would get its credential from.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
pub enum LoginSource {
    Stored,
    Environment { variable: String },
    NotNeeded,
    Missing,
}
