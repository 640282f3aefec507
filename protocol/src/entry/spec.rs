//! What a turn was asked to do.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::equipment::Equipment;

/// What a turn was asked to do, and under which settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TurnSpec {
    /// The user's message. A turn without one resumes the turn before it.
    pub text: Option<String>,
    pub model: String,
    /// Without one, commands work in the conversation's data folder.
    pub workspace: Option<PathBuf>,
    /// Knows the workspace again after it was renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace_id: Option<String>,
    pub sandbox: SandboxMode,
    /// What the turn may do beyond the config, without asking.
    #[serde(flatten)]
    pub permits: Permits,
    #[serde(flatten)]
    pub terms: Terms,
    #[serde(default)]
    pub equipment: Equipment,
    pub max_steps: u32,
    /// The allow-listed part of the client's environment, `PATH` included.
    pub env: BTreeMap<String, String>,
    pub umask: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Permits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub git: Option<GitAccess>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_hosts: Vec<String>,
    /// How long an approval waits for somebody to attach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_secs: Option<u64>,
}

/// How the turn is to answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Terms {
    /// A JSON Schema that the answer has to fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Value>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_tools: bool,
    /// Counted from the turn's start, not from when it was queued.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// How hard the model thinks: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum GitAccess {
    Read,
    Write,
}

/// Ordered from the strictest to the widest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SandboxMode {
    ReadOnly,
    #[default]
    Workspace,
    Off,
}
