//! The `[mcp.NAME]` tables.

use std::{collections::BTreeMap, num::NonZeroU64, path::PathBuf};

use agentd_protocol::equipment::McpServer;
use serde::{Deserialize, Serialize};
use toml_edit::Value;

use super::Draft;

pub type Mcp = BTreeMap<String, Server>;

/// A program if it has a `command`, or else a `url`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Never the workspace unless it is named, since a program may run what it finds there.
    pub cwd: Option<PathBuf>,
    pub url: Option<String>,
    pub headers: BTreeMap<String, String>,
    /// Its tools are called without asking.
    pub trust: bool,
    /// Only these are offered.
    pub tools: Option<Vec<String>>,
    pub start_timeout_secs: Option<NonZeroU64>,
    pub timeout_secs: Option<NonZeroU64>,
}

impl Server {
    /// Puts what `agentctl mcp add` can set in place of any table of this name.
    pub fn write(&self, name: &str, draft: &mut Draft) {
        let table = |pairs: &BTreeMap<String, String>| (!pairs.is_empty()).then(|| Value::from_iter(pairs));
        let values = [
            ("command", self.command.as_ref().map(Value::from)),
            ("args", (!self.args.is_empty()).then(|| Value::from_iter(&self.args))),
            ("env", table(&self.env)),
            ("url", self.url.as_ref().map(Value::from)),
            ("headers", table(&self.headers)),
            ("trust", self.trust.then(|| true.into())),
        ];
        draft.remove_server(name);
        for (key, value) in values {
            value.into_iter().for_each(|value| draft.set_for_server(name, key, value));
        }
    }
}

impl From<McpServer> for Server {
    fn from(McpServer { command, args, env, url, headers }: McpServer) -> Self {
        Self { command, args, env, url, headers, ..Self::default() }
    }
}
