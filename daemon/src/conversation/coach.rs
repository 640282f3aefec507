//! Keeps a small model on its task: it has to look before it answers, and may neither give up at the first
//! failure nor go round in circles.

use std::collections::HashSet;

use agentd_protocol::{
    entry::{Call, ToolResult},
    prompt::{Options, ToolChoice},
};

use crate::provider::Model;

/// A runaway reply of this length takes a processor under three minutes.
const MAX_REPLY_TOKENS: u64 = 2048;

/// Up to this many failed or repeated calls, a failure has to be followed by another call.
const MAX_RETRIED_SETBACKS: u32 = 2;

/// After this many, the model has to answer.
const MAX_SETBACKS: u32 = 5;

const REPEATED: &str = "You have already made this call, with the same result. Do something else, or answer.";
const TOO_LONG: &str = "That call was too long. Make a shorter one, and write a long file in parts.";
const STUCK: &str = "Make no more calls. Tell the user what is not done, and why.";

/// It lasts for one turn, or until the user steers.
pub struct Coach {
    max_reply_tokens: u64,
    /// False where the user's config sets one.
    sets_temperature: bool,
    /// Each call so far, with its result.
    made: HashSet<blake3::Hash>,
    setbacks: u32,
    tool_choice: ToolChoice,
}

impl Coach {
    /// A message that names a file is not to be answered without a call.
    pub fn new(model: &Model, window: u64, has_named_file: bool) -> Self {
        Self {
            max_reply_tokens: MAX_REPLY_TOKENS.min(window / 4),
            sets_temperature: !model.provider.options.contains_key("temperature"),
            made: HashSet::new(),
            setbacks: 0,
            tool_choice: if has_named_file { ToolChoice::Required } else { ToolChoice::Auto },
        }
    }

    pub fn direct(&self, options: &mut Options) {
        options.tool_choice = self.tool_choice.clone();
        options.max_output_tokens = Some(self.max_reply_tokens);
        if self.sets_temperature {
            // With any more, a small model that is stuck tries things like deleting the file.
            options.temperature = Some(0.0);
        }
    }

    /// Returns what the model should be told. `was_denied` says that the user has ruled something out.
    pub fn review(&mut self, call: &Call, result: &ToolResult, was_denied: bool) -> Option<&'static str> {
        let step = (&call.name, &call.arguments, &result.output, &result.note, result.exit_code);
        let has_repeated = !self.made.insert(blake3::hash(format!("{step:?}").as_bytes()));
        let has_failed = result.exit_code.map_or(result.note.is_some(), |code| code != 0);
        self.setbacks += u32::from(has_failed || has_repeated);
        if self.setbacks >= MAX_SETBACKS {
            self.demand_answer();
            return Some(STUCK);
        }
        // A note beside an exit code names what stopped the command: the sandbox, or a limit.
        let was_stopped = was_denied || (result.exit_code.is_some() && result.note.is_some());
        let must_retry = has_failed && !has_repeated && !was_stopped && self.setbacks <= MAX_RETRIED_SETBACKS;
        self.tool_choice = if must_retry { ToolChoice::Required } else { ToolChoice::Auto };
        has_repeated.then_some(REPEATED)
    }

    /// After a call that hit the output limit. That takes minutes, so a second one ends the work.
    pub fn review_cut(&mut self) -> &'static str {
        self.setbacks += MAX_SETBACKS.div_ceil(2);
        if self.setbacks >= MAX_SETBACKS {
            self.demand_answer();
            return STUCK;
        }
        self.tool_choice = ToolChoice::Auto;
        TOO_LONG
    }

    pub fn demand_answer(&mut self) {
        self.tool_choice = ToolChoice::None;
    }

    /// The user's word may make any reply the right one.
    pub fn start_over(&mut self) {
        self.made.clear();
        self.setbacks = 0;
        self.tool_choice = ToolChoice::Auto;
    }
}
