//! Files, skills, secrets and MCP servers.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Done, Env, methods};
use crate::{
    equipment::{InputFile, McpServer, Produced},
    prompt::Tool,
};

methods! {
    "files/list": ListFiles => FileList,
    "files/put": PutFiles => Done,
    "files/get": GetFiles => Vec<Produced>,
    "secret/set": SetSecret => Done,
    "secret/list": ListSecrets => Vec<SecretInfo>,
    "secret/remove": RemoveSecret => Done,
    "skill/add": AddSkill => SkillInfo,
    "skill/list": ListSkills => SkillList,
    "skill/show": ShowSkill => SkillContent,
    "skill/default": SetDefaultSkill => Done,
    "skill/remove": RemoveSkill => Done,
    "mcp/add": AddMcpServer => McpServerInfo,
    "mcp/list": ListMcpServers => Vec<McpServerInfo>,
    "mcp/remove": RemoveMcpServer => Done,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListFiles {
    pub conversation: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileList {
    /// The conversation's data folder.
    pub folder: PathBuf,
    /// By their paths below it.
    pub files: Vec<Produced>,
}

/// Stages files for the conversation's next turn.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PutFiles {
    pub conversation: String,
    pub files: Vec<InputFile>,
}

/// Copies files out of the data folder, overwriting nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetFiles {
    pub conversation: String,
    /// Files or folders, by their relative paths. With none, all are copied.
    pub files: Vec<PathBuf>,
    /// By its absolute path.
    pub output: PathBuf,
    pub umask: u32,
}

/// Stores a secret, or replaces it. No method gives the value back.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SetSecret {
    pub name: String,
    /// Those that may be sent it, written as for `allow_hosts`.
    pub hosts: Vec<String>,
    pub value: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListSecrets {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SecretInfo {
    pub name: String,
    pub hosts: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RemoveSecret {
    pub name: String,
}

/// Stores a copy of a skill as its next version.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AddSkill {
    /// The absolute path of a folder or a zip file.
    pub path: PathBuf,
    /// Leaves the default version as it is.
    #[serde(default)]
    pub keep_default: bool,
}

/// The skills that a turn in this workspace would find.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListSkills {
    pub workspace: Option<PathBuf>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SkillList {
    pub skills: Vec<SkillInfo>,
    /// Each names a skill that was passed over, and why.
    pub problems: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SkillInfo {
    pub name: String,
    pub description: String,
    pub source: SkillSource,
    pub folder: PathBuf,
    /// Only the library's skills have versions.
    pub version: Option<u32>,
    pub versions: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SkillSource {
    Project,
    /// Added with `skill/add`.
    Library,
    Home,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ShowSkill {
    /// `NAME` or `NAME@VERSION`.
    pub skill: String,
    pub workspace: Option<PathBuf>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SkillContent {
    #[serde(flatten)]
    pub info: SkillInfo,
    /// Its `SKILL.md`.
    pub text: String,
    pub files: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SetDefaultSkill {
    /// `NAME@VERSION`.
    pub skill: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RemoveSkill {
    /// `NAME@VERSION`, or `NAME` for all its versions.
    pub skill: String,
}

/// Writes a server into the config, in place of any of that name, and tries it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AddMcpServer {
    pub name: String,
    pub server: McpServer,
    /// Its tools are called without asking.
    #[serde(default)]
    pub trust: bool,
    #[serde(default)]
    pub env: Env,
}

/// Starts the servers whose tools are not known.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListMcpServers {
    /// Starts them all.
    pub refresh: bool,
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct McpServerInfo {
    pub name: String,
    pub is_trusted: bool,
    pub tools: Vec<Tool>,
    /// Why its tools are not known.
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RemoveMcpServer {
    pub name: String,
}
