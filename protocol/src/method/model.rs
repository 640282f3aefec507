//! What was sent to models, what it cost, and how well they do.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Env;
use crate::entry::{Repair, Seq, TurnNumber, Usage};

super::methods! {
    "usage/totals": UsageTotals => Vec<UsageRow>,
    "context/requests": Requests => RequestPage,
    "probe/budget": ProbeBudget => u64,
    "probe/run": Probe => Scorecard,
}

/// Oldest first.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UsageTotals {
    /// The first day, as `2027-01-31`.
    pub since: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    /// In UTC.
    pub day: String,
    pub provider: String,
    pub model: String,
    /// The gateway key that sent them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub kind: RequestKind,
    pub requests: u64,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Step,
    Summary,
    /// It failed or was cancelled, so its reply was not used.
    Retry,
}

/// The requests that a conversation made, as its log implies them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Requests {
    pub conversation: String,
    pub from: Option<Seq>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RequestPage {
    pub requests: Vec<PastRequest>,
    /// Where the next page starts, if there is one.
    pub next: Option<Seq>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PastRequest {
    /// The entry that holds its outcome.
    pub seq: Seq,
    pub turn: TurnNumber,
    pub model: String,
    pub kind: RequestKind,
    /// It starts with this many items of the page's previous request with any. `items` holds the rest.
    pub unchanged: usize,
    pub items: Vec<RequestItem>,
    pub repairs: Vec<Repair>,
    /// As the provider counted.
    pub usage: Option<Usage>,
    pub error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RequestItem {
    /// As in [`ContextMessage`](super::ContextMessage).
    pub role: String,
    pub seq: Seq,
    pub chars: usize,
    /// Our own estimate.
    pub tokens: u64,
    pub preview: String,
}

/// Checks a probe's arguments, and returns the tokens after which a model gets no further request.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ProbeBudget {
    pub models: Vec<String>,
    pub steps: u32,
}

/// A `probe/progress` notification names each `criterion` as it begins. Hanging up stops the probe.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Probe {
    pub model: String,
    pub steps: u32,
    #[serde(default)]
    pub env: Env,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Scorecard {
    pub model: String,
    /// One for each criterion, in order.
    pub scores: Vec<Score>,
    pub calls: CallCounts,
    /// The share of the rules that was kept at each step.
    pub curve: Vec<f64>,
    /// The settings that are recommended.
    pub quirks: Map<String, Value>,
    /// They name another way of calling tools, and the probe has put that into the config.
    #[serde(default)]
    pub is_saved: bool,
    pub usage: Usage,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Score {
    pub criterion: Criterion,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Criterion {
    Login,
    Filter,
    Memory,
    Tools,
    Instructions,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    Skipped,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct CallCounts {
    pub attempted: usize,
    pub valid_as_sent: usize,
    pub valid_after_repair: usize,
}

impl Criterion {
    pub const ALL: [Self; 5] = [Self::Login, Self::Filter, Self::Memory, Self::Tools, Self::Instructions];
}

impl std::fmt::Display for Criterion {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl UsageRow {
    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.usage += other.usage;
    }
}
