//! The methods that a client calls and the notifications that it gets.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::entry::{SandboxMode, Seq, TurnNumber};

/// A request's parameters, which also name the method and its result.
pub trait Method: Serialize + DeserializeOwned {
    const NAME: &'static str;
    type Result: Serialize + DeserializeOwned;
}

macro_rules! methods {
    ($($name:literal: $params:ty => $result:ty,)*) => {$(
        impl Method for $params {
            const NAME: &'static str = $name;
            type Result = $result;
        }
    )*};
}

methods! {
    "hello": Hello => DaemonInfo,
    "daemon/status": DaemonStatus => DaemonInfo,
    "daemon/stop": Stop => DaemonInfo,
    "turn/submit": Submit => Receipt,
    "turn/cancel": Cancel => Cancelled,
    "conversation/follow": Follow => Receipt,
    "conversation/list": List => Vec<ConversationInfo>,
    "conversation/read": Read => Page,
    "conversation/fork": Fork => ConversationInfo,
    "conversation/remove": Remove => Done,
    "login/key": SetKey => Done,
    "login/status": LoginStatus => Providers,
}

/// A client's environment variables. The daemon takes what the config allows and forgets the rest.
pub type Env = BTreeMap<String, String>;

/// The first request on a connection. Only `daemon/status` and `daemon/stop` work without it, so
/// that they work across versions.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    /// Whether a person is watching.
    #[serde(default)]
    pub interactive: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DaemonStatus {}

#[derive(Serialize, Deserialize)]
pub struct Stop {
    /// Leaves running turns for the next daemon rather than ending them.
    #[serde(default)]
    pub restart: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonInfo {
    pub pid: u32,
    pub version: String,
    pub protocol: u32,
    pub socket: PathBuf,
    pub uptime_secs: u64,
    pub running_turns: usize,
    /// The program on disk is no longer the one that runs.
    pub outdated: bool,
}

/// Starts or queues a turn. The result comes once the turn is on disk.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Submit {
    /// Made by the client. A submit whose key is known returns the first one's turn.
    pub key: String,
    pub target: Target,
    /// Without a message, the conversation's unfinished turn is resumed.
    pub text: Option<String>,
    pub model: Option<String>,
    /// A workspace that the user named.
    pub workspace: Option<PathBuf>,
    /// Where the client runs: the workspace of a new conversation.
    pub cwd: Option<PathBuf>,
    pub sandbox: Option<SandboxMode>,
    pub max_steps: Option<u32>,
    pub env: Env,
    pub umask: Option<u32>,
    /// Sends the conversation's events, from the turn's first entry on.
    pub follow: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[default]
    New,
    /// A new conversation that is never stored.
    Ephemeral,
    /// Created if absent.
    Named(String),
    /// The latest conversation in the workspace.
    Latest,
}

/// A turn, and the entry with which it begins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub conversation: String,
    pub turn: TurnNumber,
    pub seq: Seq,
}

/// Returns once the turns have ended.
#[derive(Serialize, Deserialize)]
pub struct Cancel {
    pub conversation: String,
    /// The running turn and all that are queued, if absent.
    pub turn: Option<TurnNumber>,
}

#[derive(Serialize, Deserialize)]
pub struct Cancelled {
    pub turns: Vec<TurnNumber>,
}

/// Sends the conversation's events until the connection closes. The result names the newest turn.
#[derive(Serialize, Deserialize)]
pub struct Follow {
    pub conversation: String,
    /// The start of the running turn, or else of the last one, if absent.
    pub from: Option<Seq>,
}

/// The newest come first.
#[derive(Serialize, Deserialize)]
pub struct List {}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ConversationInfo {
    pub name: String,
    /// The start of the first message.
    pub title: String,
    /// `running`, or how the last turn ended.
    pub status: String,
    pub model: String,
    pub workspace: Option<PathBuf>,
    pub turns: TurnNumber,
    pub entries: Seq,
    pub created: u64,
    pub updated: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Read {
    pub conversation: String,
    pub from: Option<Seq>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub entries: Vec<Box<RawValue>>,
    /// Where the next page starts, if there is one.
    pub next: Option<Seq>,
}

#[derive(Serialize, Deserialize)]
pub struct Fork {
    pub conversation: String,
    pub name: Option<String>,
    /// The last entry that the fork shares: the newest, if absent.
    pub at: Option<Seq>,
}

/// Cancels the conversation's turns and deletes it.
#[derive(Serialize, Deserialize)]
pub struct Remove {
    pub conversation: String,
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

#[derive(Serialize, Deserialize)]
pub struct Done {}

/// The names of the notifications. The parameters of each are an [`Event`].
pub mod notification {
    /// Holds an [`Entry`](crate::entry::Entry) that is on disk. Each arrives once, in order.
    pub const ENTRY: &str = "entry";
    /// Holds a [`Delta`](super::Delta).
    pub const DELTA: &str = "delta";
    /// Holds an [`RpcError`](crate::rpc::RpcError). No more events follow.
    pub const CLOSED: &str = "closed";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Event<T> {
    pub conversation: String,
    #[serde(flatten)]
    pub inner: T,
}

/// A piece of something that is still being written. The entry that follows replaces it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delta {
    pub turn: TurnNumber,
    #[serde(flatten)]
    pub source: Source,
    pub text: String,
    /// Command output that went by, just before `text`, faster than it could be sent.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub skipped_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Source {
    #[serde(rename = "text_delta")]
    Text,
    #[serde(rename = "reasoning_delta")]
    Reasoning,
    #[serde(rename = "output_delta")]
    Output { call_id: String },
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}
