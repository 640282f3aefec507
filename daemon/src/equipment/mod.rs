//! What a turn can be given: files, skills, secrets and MCP servers.

pub mod files;
pub mod mcp;
mod secrets;
pub mod skills;

use std::sync::Arc;

use agentd_protocol::paths::Paths;
use anyhow::Result;

pub use self::secrets::Vault;
use self::{files::Inbox, skills::Library};

/// What all conversations draw on.
pub struct Stock {
    pub inbox: Inbox,
    pub library: Library,
    pub mcp_tools: Arc<mcp::Cache>,
    pub vault: Vault,
}

impl Stock {
    pub fn new(paths: &Paths) -> Self {
        Self {
            inbox: Inbox::new(paths),
            library: Library::new(paths.state_dir.join("skills")),
            mcp_tools: Arc::new(mcp::Cache::new(paths)),
            vault: Vault::new(paths),
        }
    }
}

/// Runs work on files off the runtime's threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
