//! The parts of a request to a model that clients name and logs keep, in no provider's dialect.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// How hard a model can be asked to think.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    /// A `data:` address with base64, or one that the provider fetches.
    pub url: String,
}

/// How the model is to answer. What is absent is left to the provider.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Options {
    /// How hard to think: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub effort: Option<String>,
    pub format: Option<Format>,
    pub tool_choice: ToolChoice,
    /// `false` holds a model to one call a reply. `true` counts only for one that is known to handle more.
    pub parallel_calls: Option<bool>,
    pub max_output_tokens: Option<u64>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub stop: Vec<String>,
    /// Further fields of the request, which only a caller that speaks the provider's dialect can give.
    pub extra: Map<String, Value>,
}

/// An answer in JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Format {
    pub name: String,
    /// Any object will do, if absent.
    pub schema: Option<Value>,
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl Image {
    pub fn from_base64(media_type: &str, data: &str) -> Self {
        Self { url: format!("data:{media_type};base64,{data}") }
    }

    /// The media type and the data, unless the image is elsewhere.
    pub fn base64(&self) -> Option<(&str, &str)> {
        self.url.strip_prefix("data:")?.split_once(";base64,")
    }
}
