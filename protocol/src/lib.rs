//! What `agentd` and its clients agree on: log entries, the JSON-RPC methods and where the socket is.

pub mod approval;
pub mod entry;
pub mod equipment;
pub mod method;
pub mod paths;
pub mod prompt;
pub mod rpc;
pub mod schema;
pub mod text;

/// Changes only when a client of the previous version would misread the daemon.
pub const PROTOCOL_VERSION: u32 = 1;

/// The longest line that the daemon reads from a client.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
