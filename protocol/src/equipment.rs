//! What a turn is given besides its message, and what it hands back.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::paths::Paths;

/// As a client asks for it. It is never stored, since a server's variables may hold keys.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wanted {
    pub files: Vec<InputFile>,
    /// `NAME` or `NAME@VERSION`.
    pub skills: Vec<String>,
    pub secrets: Vec<String>,
    /// An editor's own servers, by name, beside those in the config.
    pub mcp_servers: BTreeMap<String, McpServer>,
    /// What the turn produces is copied to this folder.
    pub output: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum InputFile {
    /// By its absolute path.
    Path(PathBuf),
    Inline {
        name: String,
        base64: String,
    },
}

/// A program if it has a `command`, or else a `url`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct McpServer {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
}

/// As the log keeps it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Equipment {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<PathBuf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub skills: Vec<String>,
    /// Their names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
}

/// The files that came with a turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    /// Names the folder in which they wait for it.
    pub id: u64,
    pub files: Vec<StagedFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StagedFile {
    /// In the data folder.
    pub name: String,
    pub bytes: u64,
    #[serde(default)]
    pub is_piped: bool,
}

/// A file that a turn left for the user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Produced {
    /// On the user's machine.
    pub path: PathBuf,
    pub bytes: u64,
}

/// A client saves what a pipe gave as `ANY/NAME` in here. The daemon takes such a file away rather than copying it.
pub fn spool_folder(paths: &Paths) -> PathBuf {
    paths.state_dir.join("spool")
}
