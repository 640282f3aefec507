//! How Yandex's own models are reported to misbehave.

use super::Request;

/// The filter refuses a message before the first reply from this length on.
const MAX_PREFIX_CHARS: usize = 18_000;

pub const REFUSAL: &str = "Я не могу обсуждать эту тему.";

pub fn is_filtered(request: &Request) -> bool {
    let is_separate = |(index, message): (usize, &super::Message)| {
        message.role == "developer" || (message.role == "system" && index > 0)
    };
    let mut prefix = request.messages().iter().take_while(|message| !["assistant", "call"].contains(&message.role));
    request.messages().iter().enumerate().any(is_separate)
        || request.texts("system").iter().any(|text| text.contains("<shell>"))
        || prefix.any(|message| message.text.chars().count() >= MAX_PREFIX_CHARS)
}

/// A call as text, in one of two forms, with its apostrophes escaped as JSON does not allow.
pub fn leaked(name: &str, arguments: &str, is_fenced: bool) -> String {
    let arguments = arguments.replace('\'', "\\'").replace("\\n", "\n");
    if is_fenced { format!("\n```\n{name}\n{arguments}\n```") } else { format!("[TOOL_CALL_START]{name}\n{arguments}") }
}
