//! What a model wrote, in no provider's dialect.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Usage;

/// One answer of the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reply {
    pub parts: Vec<Part>,
    /// The endpoint and model that wrote it. Only they get the parts' `state` back.
    pub issuer: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<Cut>,
    /// What the daemon changed in the request and in the reply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repairs: Vec<Repair>,
    /// Why the text ends in a call that was not made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flaw: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    UntaggedInstructions,
    PlainInstructions,
    OutlinedRules,
    ToolsInPrompt,
    GuidedReply,
    MergedMessages,
    ImagesLeftOut,
    TextCall,
    Json,
    CallIds,
    LeakedReasoning,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    #[serde(flatten)]
    pub content: Content,
    /// Ids, signatures and encrypted reasoning, as the provider sent them.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub state: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which need not be JSON.
    pub arguments: String,
}

/// Why a reply is not whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    OutputLimit,
    Interrupted,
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
            _ if self.name == "edit" || self.name == "write" => {
                let edits = arguments["edits"].as_array().map_or(std::slice::from_ref(&arguments), Vec::as_slice);
                let mut paths: Vec<_> = edits.iter().filter_map(|edit| edit["path"].as_str()).collect();
                paths.dedup();
                format!("{} {}", self.name, paths.join(" "))
            }
            _ if self.name == "plan" => "plan".into(),
            _ => format!("{} {}", self.name, self.arguments),
        }
    }
}
