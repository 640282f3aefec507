//! The gateway and its keys.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Done, Env};

super::methods! {
    "gateway/status": GatewayStatus => GatewayInfo,
    "gateway/add": AddKey => NewKey,
    "gateway/revoke": RevokeKey => Done,
    "gateway/describe": DescribeEndpoint => Endpoint,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GatewayStatus {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GatewayInfo {
    /// Without `/v1`. It is absent while the gateway is off.
    pub url: Option<String>,
    pub keys: Vec<KeyInfo>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct KeyInfo {
    pub name: String,
    #[serde(flatten)]
    pub rights: Rights,
    /// Seconds since the Unix epoch.
    pub created_at: u64,
    /// The process that the key ends with.
    pub pid: Option<u32>,
}

/// What a key may use.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rights {
    /// Answers in place of a model that is not known. The config's, if absent.
    pub model: Option<String>,
    /// The only models allowed, unless it is empty. A name may end in `*`.
    pub only: Vec<String>,
    /// Whether the daemon runs commands for it.
    pub hosted: bool,
}

/// Makes a key, and turns the gateway on.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AddKey {
    pub name: String,
    #[serde(flatten)]
    pub rights: Rights,
    /// Ends the key with this process.
    pub pid: Option<u32>,
    /// Only a key that ends with a process uses these, and they stay in memory.
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewKey {
    /// The daemon keeps only its hash.
    pub key: String,
    pub url: String,
}

/// Ends a key's requests, and deletes what it has stored.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RevokeKey {
    pub name: String,
}

/// What a tool has to be told in order to use a model. It turns the gateway on.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DescribeEndpoint {
    pub model: Option<String>,
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    pub url: String,
    pub model: String,
    pub context_window: u64,
    pub sees_images: bool,
}
