//! What a sandboxed turn has to ask for, and what it can be told.

use std::{fmt, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Subject {
    /// `HOST:PORT`.
    Host { host: String },
    /// Writing to the repository, though never to its hooks or config.
    Git,
    /// Running exactly this command unconfined.
    OutsideSandbox { command: String },
    /// Calling a tool of an MCP server, which runs outside the sandbox.
    Tool { server: String, tool: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    No,
    /// For this turn. A command or a tool outside the sandbox is asked about each time.
    Once,
    Conversation,
    /// In this workspace.
    Always,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Denial {
    #[serde(flatten)]
    pub subject: Subject,
    /// The flag or the change of config that would allow it.
    pub allow_with: String,
}

/// An answer that outlasts its turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub id: u64,
    pub subject: Subject,
    #[serde(flatten)]
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Conversation(String),
    Workspace(PathBuf),
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host { host } => write!(formatter, "connect to {host}"),
            Self::Git => write!(formatter, "write to the git repository"),
            Self::OutsideSandbox { command } => write!(formatter, "run outside the sandbox: {command}"),
            Self::Tool { server, tool } => write!(formatter, "call {tool} of the MCP server {server}"),
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "not allowed to {} (the user can allow it with {})", self.subject, self.allow_with)
    }
}
