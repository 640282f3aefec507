//! The entries of a conversation's log.
//!
//! They are stored as this JSON too, so a field may be added with a default, but never renamed or
//! given another meaning.

mod reply;
mod spec;

use std::{fmt, ops::AddAssign, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::IntoDeserializer};

pub use self::{reply::*, spec::*};
use crate::{
    approval::{Answer, Denial, Subject},
    equipment::Produced,
    prompt::{Image, Tool},
};

/// An entry's place in its log, counted from 1.
pub type Seq = u64;

/// A turn's place in its conversation, counted from 1.
pub type TurnNumber = u32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub seq: Seq,
    pub turn: TurnNumber,
    /// Milliseconds since the Unix epoch.
    pub time: u64,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    /// What came with the turn's message: the text of small files, and images.
    Attached {
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
    },
    /// The user said this during a turn. A `steered` follows once the model gets it.
    SteerQueued {
        text: String,
    },
    Steered {
        queued: Seq,
        text: String,
    },
    /// The daemon tells the model what is wrong with its answer, and it answers again.
    Correction {
        text: String,
    },
    /// What the daemon tells a small model of its folder, or of its last call. The user need not see it.
    Hint {
        text: String,
    },
    /// The turn waits for a quota or a login. Any later entry of the turn ends that.
    Parked {
        reason: String,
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
    /// The images before this entry are no longer sent, since the provider refused them.
    ImagesDropped,
    /// The shape of the instructions for this model, from here on.
    Reshaped {
        shape: Shape,
        model: String,
    },
    /// The tools from here on, where they are not the daemon's usual ones.
    Offered {
        tools: Option<Vec<Tool>>,
    },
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    /// Our own prompt. It is logged so that an upgrade does not rewrite a cached prefix.
    General,
    /// The workspace and what the sandbox allows.
    Environment,
    /// The skills that the model can read.
    Skills,
    /// The staged files, their tables, and the secrets' names.
    Data,
    /// The AGENTS.md files.
    Project,
}

/// How the instructions are put to a model. Each is plainer than the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    #[default]
    AsWritten,
    /// With brackets for XML-like tags.
    Untagged,
    /// And with a shorter prompt of our own.
    Plain,
    /// And with the outline and path of a long AGENTS.md.
    Outline,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlanStep {
    pub text: String,
    #[serde(default)]
    pub status: Progress,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Pending,
    InProgress,
    Completed,
}

/// Replaces the entries before `before` in the context. The log keeps them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    #[default]
    Model,
    /// Built by code, since the model gave no usable summary.
    Digest,
    Provider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Kept {
    pub seq: Seq,
    /// Set where only a head and tail of this many characters fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chars: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    pub status: Status,
    /// The final answer, or as much of it as there is.
    pub text: String,
    pub usage: Usage,
    pub denied: Vec<Denial>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<Produced>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    Timeout,
    /// The answer does not fit the schema.
    SchemaMismatch,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    /// Cached tokens included.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    /// Reasoning tokens included.
    pub output_tokens: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub reasoning_tokens: u64,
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
        Self { status, text: String::new(), usage: Usage::default(), denied: Vec::new(), files: Vec::new(), error }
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
            Self::StepLimit | Self::OutputLimit | Self::ContextLimit | Self::Timeout => 5,
            Self::SchemaMismatch => 6,
            Self::Cancelled => 130,
        }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}

pub(crate) fn is_zero(count: &u64) -> bool {
    *count == 0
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

named_as_in_json!(Author, GitAccess, Repair, SandboxMode, Section, Status);
