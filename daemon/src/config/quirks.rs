//! The ways in which models differ, as settings. Nothing else in the daemon asks who a provider is.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Api;

/// docs/models.md describes each.
#[derive(Clone, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quirks {
    pub tools: ToolSupport,
    pub lean: bool,
    pub text_calls: TextCalls,
    pub parallel_calls: bool,
    pub native_shell: bool,
    pub tool_namespace: bool,
    pub short_call_ids: bool,
    pub images: bool,
    pub structured_output: bool,
    pub reasoning_effort: bool,
    pub default_effort: Option<String>,
    pub sampling: bool,
    pub output_limit: bool,
    pub max_output_tokens: Option<u64>,
    pub max_completion_tokens: bool,
    pub cache_hints: bool,
    pub plain_instructions: bool,
    pub alternate_roles: bool,
    pub echo_reasoning: bool,
    pub thought_signatures: bool,
    pub starts_thinking: bool,
}

#[derive(Clone, Copy, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToolSupport {
    Native,
    /// Described in the instructions, and called in the text.
    Prompt,
    /// Described in the instructions, and the server holds each reply to a schema of one call or the answer.
    Guided,
    /// `native` or `prompt`, as the server says of the model.
    Detect,
    None,
}

/// Which calls in a reply's text count as calls.
#[derive(Clone, Copy, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TextCalls {
    Off,
    /// Those in a model family's own markers.
    Marked,
    /// Also those in a code fence, which look just like an example.
    Fenced,
}

/// The quirks that one `quirks` table names.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct QuirkTable(pub(super) Map<String, Value>);

impl Default for Quirks {
    fn default() -> Self {
        Self {
            tools: ToolSupport::Native,
            lean: true,
            text_calls: TextCalls::Marked,
            parallel_calls: false,
            native_shell: false,
            tool_namespace: false,
            short_call_ids: false,
            images: true,
            structured_output: true,
            reasoning_effort: true,
            default_effort: None,
            sampling: true,
            output_limit: true,
            max_output_tokens: None,
            max_completion_tokens: false,
            cache_hints: true,
            plain_instructions: false,
            alternate_roles: false,
            echo_reasoning: false,
            thought_signatures: false,
            starts_thinking: false,
        }
    }
}

impl Quirks {
    /// A later table wins, and any wins over the dialect's default.
    pub(super) fn from_tables<'a>(api: Api, tables: impl Iterator<Item = &'a QuirkTable>) -> Self {
        // GigaChat takes an image only as a file that was uploaded before.
        let defaults = (api == Api::Gigachat).then(|| ("images".to_owned(), false.into()));
        let named = defaults.into_iter().chain(tables.flat_map(|table| table.0.clone()));
        Self::deserialize(Value::Object(named.collect())).unwrap_or_default()
    }
}

impl fmt::Display for ToolSupport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl TryFrom<Map<String, Value>> for QuirkTable {
    type Error = String;

    fn try_from(table: Map<String, Value>) -> Result<Self, String> {
        serde_path_to_error::deserialize::<_, Quirks>(Value::Object(table.clone()))
            .map_err(|error| error.to_string())?;
        Ok(Self(table))
    }
}

/// Whether a model's name fits a pattern, in which `*` stands for anything.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let rest = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    rest.and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}
