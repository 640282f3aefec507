//! Turns and conversations.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Done, Env, methods};
use crate::{
    approval::{Answer, Grant},
    entry::{Author, Permits, SandboxMode, Seq, Terms, TurnNumber, Usage},
    equipment::Wanted,
};

methods! {
    "turn/submit": Submit => Receipt,
    "turn/steer": Steer => Receipt,
    "turn/cancel": Cancel => Cancelled,
    "conversation/follow": Follow => Receipt,
    "conversation/latest": Latest => Receipt,
    "conversation/list": List => Vec<ConversationInfo>,
    "conversation/read": Read => Page,
    "conversation/fork": Fork => ConversationInfo,
    "conversation/rename": Rename => ConversationInfo,
    "conversation/export": Export => Page,
    "conversation/import": Import => ConversationInfo,
    "conversation/remove": Remove => Done,
    "conversation/prune": Prune => Pruned,
    "conversation/prompts": RecentPrompts => Vec<String>,
    "conversation/search": Search => Vec<Hit>,
    "workspace/files": WorkspaceFiles => Vec<String>,
    "context/compact": Compact => ContextReport,
    "context/report": Report => ContextReport,
    "context/window": WindowOf => Window,
    "context/messages": Messages => Vec<ContextMessage>,
    "context/pins": Pins => Vec<Pin>,
    "changes/diff": Diff => Changes,
    "changes/file": ChangedFile => Versions,
    "changes/undo": Undo => Changes,
    "approval/answer": Approve => Done,
    "approval/grants": Grants => Vec<Grant>,
}

/// Starts or queues a turn. The result comes once the turn is on disk.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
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
    pub permits: Permits,
    pub terms: Terms,
    pub equipment: Wanted,
    pub max_steps: Option<u32>,
    pub env: Env,
    pub umask: Option<u32>,
    /// Sends the conversation's events, from the turn's first entry on.
    pub follow: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    pub conversation: String,
    pub turn: TurnNumber,
    pub seq: Seq,
}

/// Says something to the running turn, whose model gets it at its next step. Fails if none runs.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Steer {
    pub conversation: String,
    pub text: String,
}

/// Returns once the turns have ended.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Cancel {
    pub conversation: String,
    /// The running turn and all that are queued, if absent.
    pub turn: Option<TurnNumber>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Cancelled {
    pub turns: Vec<TurnNumber>,
}

/// Sends the conversation's events until the connection closes. The result names the newest turn.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Follow {
    pub conversation: String,
    /// The start of the running turn, or else of the last one, if absent.
    pub from: Option<Seq>,
}

/// The conversation that `--continue` means, and its newest turn.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Latest {
    pub workspace: Option<PathBuf>,
}

/// The newest come first.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct List {
    /// Only the conversation with this whole name.
    pub name: Option<String>,
    /// Only those of this folder, given as its real path.
    pub workspace: Option<PathBuf>,
    pub limit: Option<usize>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ConversationInfo {
    pub name: String,
    /// The start of the first message.
    pub title: String,
    /// `running`, `waiting`, or how the last turn ended.
    pub status: String,
    /// What it is waiting for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub model: String,
    pub workspace: Option<PathBuf>,
    pub turns: TurnNumber,
    pub entries: Seq,
    pub created: u64,
    pub updated: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Read {
    pub conversation: String,
    pub from: Option<Seq>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Page {
    pub entries: Vec<Box<RawValue>>,
    /// Where the next page starts, if there is one.
    pub next: Option<Seq>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Fork {
    pub conversation: String,
    pub name: Option<String>,
    /// The last entry that the fork shares: the newest, if absent.
    pub at: Option<Seq>,
}

/// Fails while a turn runs. The conversation's followers are sent `closed`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Rename {
    pub conversation: String,
    pub name: String,
}

/// Like `conversation/read`, but an entry that holds only part of a text has all of it in `whole_output`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Export {
    pub conversation: String,
    pub from: Option<Seq>,
}

/// Makes a conversation of exported entries. Only their history is taken, and none of their settings.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Import {
    /// A file with an entry a line, by its absolute path.
    pub file: PathBuf,
    pub name: Option<String>,
    /// As for `turn/submit`.
    pub workspace: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
}

impl Import {
    /// In the state folder, for a client's copy of piped input. A prune deletes what is left there.
    pub const SPOOL_FOLDER: &str = "imports";
}

/// Deletes idle conversations, and rewrites the store without anything that was ever deleted.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Prune {
    /// No conversation is deleted, if absent.
    pub idle_secs: Option<u64>,
    /// Changes nothing.
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Pruned {
    pub removed: Vec<String>,
    /// Of the store, without the conversations' own folders.
    pub freed_bytes: u64,
}

/// The short messages that were last sent in a workspace, oldest first: a history for a line editor.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RecentPrompts {
    pub workspace: Option<PathBuf>,
}

/// The paths in a workspace that `.gitignore` does not name, the shallowest first. A folder's ends in `/`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct WorkspaceFiles {
    pub workspace: PathBuf,
}

/// A model's context window.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct WindowOf {
    /// The default model, if absent.
    pub model: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Window {
    pub model: String,
    pub tokens: u64,
}

/// Cancels the conversation's turns and deletes it. This takes a whole name, never the start of one.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Remove {
    pub conversation: String,
}

/// The best matches come first.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Search {
    pub query: String,
    /// All of them, if absent.
    pub conversation: Option<String>,
    pub limit: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Hit {
    pub conversation: String,
    pub seq: Seq,
    /// In bytes, within the entry's text.
    pub offset: usize,
    pub excerpt: String,
}

/// Compacts once the running turn, if any, has ended.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Compact {
    pub conversation: String,
    /// What the summary should dwell on.
    pub focus: Option<String>,
    #[serde(default)]
    pub env: Env,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub conversation: String,
}

/// What fills the window, in tokens.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ContextReport {
    pub model: String,
    pub window: u64,
    pub usable: u64,
    pub threshold: u64,
    pub limit: u64,
    pub tokens: u64,
    pub parts: Vec<ContextPart>,
    /// Of the replies that are in the context.
    pub usage: Usage,
    pub last_usage: Option<Usage>,
    /// The latest ones, oldest first.
    pub compactions: Vec<PastCompaction>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ContextPart {
    pub name: String,
    pub tokens: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PastCompaction {
    pub seq: Seq,
    pub time: u64,
    pub before: Seq,
    pub author: Author,
    pub tokens_before: u64,
}

/// The context as the model would get it now.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Messages {
    pub conversation: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ContextMessage {
    /// `system`, `tools`, `user`, `assistant`, `reasoning`, `call`, `tool` or `opaque`.
    pub role: String,
    pub seq: Seq,
    pub text: String,
}

/// Returns the pins, after adding or removing one.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Pins {
    pub conversation: String,
    pub add: Option<String>,
    pub remove: Option<Seq>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Pin {
    pub seq: Seq,
    pub text: String,
}

/// Selects the changes of one turn.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Diff {
    /// The latest conversation of `cwd`, if absent.
    pub conversation: Option<String>,
    pub cwd: Option<PathBuf>,
    /// The last that changed something and was not undone, if absent.
    pub turn: Option<TurnNumber>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Undo {
    #[serde(flatten)]
    pub changes: Diff,
    /// Leaves out the files that cannot be taken back, rather than refusing everything.
    #[serde(default)]
    pub partial: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    pub conversation: String,
    /// Absent where no turn has changes on record.
    pub turn: Option<TurnNumber>,
    pub files: Vec<FileChange>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileChange {
    pub path: String,
    /// `added`, `modified` or `deleted`; after an undo, `restored` or `skipped`.
    pub status: String,
    /// In git's format.
    pub diff: String,
}

/// One of the files that `changes/diff` names.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ChangedFile {
    pub conversation: String,
    pub turn: TurnNumber,
    pub path: String,
}

/// Each is empty where there was no file, and absent where it was binary or too large to keep.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Versions {
    pub before: Option<String>,
    pub after: Option<String>,
}

/// The first answer wins. A later one is an error.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Approve {
    pub conversation: String,
    pub request: Seq,
    pub answer: Answer,
}

/// Returns the grants, after revoking these.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Grants {
    #[serde(default)]
    pub revoke: Vec<u64>,
}
