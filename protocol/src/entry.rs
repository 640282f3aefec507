//! The entries of a conversation's log.
//!
//! They are stored as this JSON too, so a field may be added with a default, but never renamed or
//! given another meaning.

use std::{collections::BTreeMap, fmt, ops::AddAssign, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize, de::IntoDeserializer};
use serde_json::{Map, Value};

use crate::approval::{Answer, Denial, Subject};

/// An entry's place in its log, counted from 1.
pub type Seq = u64;

/// A turn's place in its conversation, counted from 1.
pub type TurnNumber = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub seq: Seq,
    pub turn: TurnNumber,
    /// Milliseconds since the Unix epoch.
    pub time: u64,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    /// The turn waits for an earlier one. Its `turn_started` follows.
    TurnQueued(TurnSpec),
    TurnStarted(TurnSpec),
    /// The daemon set the turn aside between two steps, in order to restart.
    TurnSuspended,
    /// A new daemon has taken up the turn.
    TurnRecovered,
    TurnFinished(Outcome),
    /// The text of one section of the instructions, from here on.
    Instructions {
        section: Section,
        text: String,
        /// The files are too long for the window, so this holds their headings and paths.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        outline: bool,
    },
    /// A rule that is sent word for word until an `unpinned` names this entry.
    Pinned {
        text: String,
    },
    Unpinned {
        pin: Seq,
    },
    Reply(Reply),
    ToolResult(ToolResult),
    /// A request failed and is sent again. Its deltas are void.
    Retry {
        reason: String,
        delay_ms: u64,
    },
    /// Something for the user to know. The model does not see it.
    Notice {
        text: String,
    },
    Compaction(Compaction),
    /// Tool results before this entry number are one-line stubs in the context.
    Stubs {
        before: Seq,
    },
    /// The provider's own state on earlier entries is no longer sent back.
    StateDropped,
    /// The turn waits for an answer, which names this entry.
    ApprovalRequested {
        subject: Subject,
    },
    ApprovalAnswered {
        request: Seq,
        answer: Answer,
    },
    Denied(Denial),
    /// A command asked the proxy for a connection.
    Network {
        host: String,
        allowed: bool,
    },
    /// What the turn changed in the workspace. `paths` holds the first of `count`.
    FilesChanged {
        paths: Vec<String>,
        count: usize,
    },
    /// The user took back that turn's changes.
    Undone {
        undone_turn: TurnNumber,
        paths: Vec<String>,
    },
    /// An entry of a newer daemon.
    #[serde(other)]
    Unknown,
}

/// What a turn was asked to do, and under which settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    pub max_steps: u32,
    /// The allow-listed part of the client's environment, `PATH` included.
    pub env: BTreeMap<String, String>,
    pub umask: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GitAccess {
    Read,
    Write,
}

/// Ordered from the strictest to the widest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SandboxMode {
    ReadOnly,
    #[default]
    Workspace,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    /// Our own prompt. It is logged so that an upgrade does not rewrite a cached prefix.
    General,
    /// The workspace and what the sandbox allows.
    Environment,
    /// The AGENTS.md files.
    Project,
}

/// One answer of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub parts: Vec<Part>,
    /// The endpoint and model that wrote it. Only they get the parts' `state` back.
    pub issuer: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<Cut>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    #[serde(flatten)]
    pub content: Content,
    /// Ids, signatures and encrypted reasoning, as the provider sent them.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub state: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Content {
    Text {
        text: String,
    },
    Reasoning {
        text: String,
    },
    Call(Call),
    /// The provider's own summary of everything before it.
    Compaction,
    /// Something that only its issuer understands.
    #[serde(other)]
    Opaque,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which need not be JSON.
    pub arguments: String,
}

/// Why a reply is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    OutputLimit,
    Interrupted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolResult {
    pub call_id: String,
    /// The tool.
    #[serde(default)]
    pub name: String,
    /// The head and tail that the model gets.
    pub output: String,
    /// How much is missing between the two.
    #[serde(default)]
    pub omitted_bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// What the daemon adds: an error, a timeout, processes left running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// What an edit changed, for clients to show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
    /// The model's plan from here on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<Vec<PlanStep>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanStep {
    pub text: String,
    #[serde(default)]
    pub status: Progress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Pending,
    InProgress,
    Completed,
}

/// Replaces the entries before `before` in the context. The log keeps them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Compaction {
    pub before: Seq,
    pub summary: String,
    pub author: Author,
    /// The provider's own items for those entries. The summary is then only a digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<Reply>,
    /// The instructions, pins, plan and user messages that stay word for word.
    pub kept: Vec<Kept>,
    /// The latest commands, a line each.
    pub commands: Vec<String>,
    /// The files that were changed, the latest last.
    #[serde(default)]
    pub files: Vec<String>,
    /// The compaction before this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Seq>,
    pub tokens_before: u64,
    #[serde(default)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    #[default]
    Model,
    /// Built by code, since the model gave no usable summary.
    Digest,
    Provider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    pub seq: Seq,
    /// Set where only a head and tail of this many characters fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chars: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub status: Status,
    /// The final answer, or as much of it as there is.
    pub text: String,
    pub usage: Usage,
    pub denied: Vec<Denial>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Completed,
    Cancelled,
    /// The daemon stopped or died.
    Interrupted,
    /// The request or the config is wrong.
    Invalid,
    LoginNeeded,
    ContentFilter,
    Quota,
    StepLimit,
    OutputLimit,
    ContextLimit,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Cached tokens included.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

impl Reply {
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.parts.iter().filter_map(|part| match &part.content {
            Content::Call(call) => Some(call),
            _ => None,
        })
    }

    /// All that the reply says to the user.
    pub fn text(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| match &part.content {
            Content::Text { text } => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

impl From<Content> for Part {
    fn from(content: Content) -> Self {
        Self { content, state: Map::new() }
    }
}

impl Call {
    /// The call as a person would write it: the command itself, for the shell.
    pub fn describe(&self) -> String {
        let arguments: Value = serde_json::from_str(&self.arguments).unwrap_or_default();
        match arguments["command"].as_str() {
            Some(command) if self.name == "shell" => format!("$ {command}"),
            _ if self.name == "edit" => {
                let edits = arguments["edits"].as_array().map_or(std::slice::from_ref(&arguments), Vec::as_slice);
                let mut paths: Vec<_> = edits.iter().filter_map(|edit| edit["path"].as_str()).collect();
                paths.dedup();
                format!("edit {}", paths.join(" "))
            }
            _ if self.name == "plan" => "plan".into(),
            _ => format!("{} {}", self.name, self.arguments),
        }
    }
}

impl fmt::Display for PlanStep {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.status {
            Progress::Pending => ' ',
            Progress::InProgress => '>',
            Progress::Completed => 'x',
        };
        write!(formatter, "[{mark}] {}", self.text)
    }
}

impl Outcome {
    pub fn new(status: Status, error: Option<String>) -> Self {
        Self { status, text: String::new(), usage: Usage::default(), denied: Vec::new(), error }
    }
}

impl Status {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Completed => 0,
            Self::Failed | Self::Interrupted => 1,
            Self::Invalid => 2,
            Self::LoginNeeded => 3,
            Self::ContentFilter | Self::Quota => 4,
            Self::StepLimit | Self::OutputLimit | Self::ContextLimit => 5,
            Self::Cancelled => 130,
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }
}

/// Prints and parses plain enums by their JSON names.
macro_rules! named_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(formatter)
            }
        }

        impl FromStr for $name {
            type Err = serde::de::value::Error;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                Self::deserialize(name.into_deserializer())
            }
        }
    )*};
}

named_as_in_json!(Author, GitAccess, SandboxMode, Section, Status);
