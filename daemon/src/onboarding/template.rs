//! The chat template that Ollama is given for a model in which it finds none.

use serde_json::{Value, json};

/// Each reply opens with an empty block of reasoning, which tells a model that can think not to.
const CHATML: &str = include_str!("chatml.template");
const NO_THINKING: &str = "<think>\n\n</think>\n";
const MARKERS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];

pub struct Template {
    pub text: String,
    /// Where a reply ends.
    pub stop: Value,
}

impl Template {
    /// The markers in a model's vocabulary show which form it was trained on.
    pub fn for_vocabulary(tokens: &[Value]) -> Option<Self> {
        let has = |marker: &str| tokens.iter().any(|token| token == marker);
        MARKERS.into_iter().all(has).then(|| Self::chatml(has("<think>")))
    }

    pub fn chatml(can_think: bool) -> Self {
        let text = if can_think { CHATML.to_owned() } else { CHATML.replace(NO_THINKING, "") };
        Self { text, stop: json!(MARKERS) }
    }
}
