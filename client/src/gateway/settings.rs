//! What common tools have to be told in order to use the gateway. None of it holds a key.

use agentd_protocol::method::Endpoint;
use clap::ValueEnum;
use serde_json::json;

use super::KEY_VARIABLE;

/// What a tool may ask for in one reply. Few models refuse this much.
const MAX_OUTPUT_TOKENS: u64 = 16_384;

#[derive(Clone, Copy, ValueEnum)]
pub enum Tool {
    Codex,
    Claude,
    Opencode,
    Pi,
    /// The variables that the SDKs and most other tools read
    Env,
}

impl Tool {
    pub fn advice(self) -> &'static str {
        match self {
            Self::Codex => "Save this as ~/.codex/agentd.config.toml, and run `agentctl exec -- codex -p agentd`.",
            Self::Claude => "Save this as agentd.json, and run `agentctl exec -- claude --settings agentd.json`.",
            Self::Opencode => "Merge this into ~/.config/opencode/opencode.json, and run `agentctl exec -- opencode`.",
            Self::Pi => "Merge this into ~/.pi/agent/models.json, and run `agentctl exec -- pi --provider agentd`.",
            Self::Env => "Source this where the key from `agentctl gateway add NAME` is exported as AGENTD_KEY.",
        }
    }

    pub fn settings(self, Endpoint { url, model, context_window: window, sees_images }: &Endpoint) -> String {
        let base = format!("{url}/v1");
        let output = MAX_OUTPUT_TOKENS.min(window / 4);
        let input = if *sees_images { json!(["text", "image"]) } else { json!(["text"]) };
        let settings = match self {
            // A JSON string is a TOML string too.
            Self::Codex => {
                return format!(
                    "model = {}\nmodel_provider = \"agentd\"\nmodel_context_window = {window}\n\
                     model_auto_compact_token_limit = {}\n{}\n[model_providers.agentd]\nname = \"agentd\"\n\
                     base_url = \"{base}\"\nenv_key = \"{KEY_VARIABLE}\"\nwire_api = \"responses\"\n",
                    json!(model),
                    (window - output).min(window / 10 * 9),
                    if *sees_images { "" } else { "\n[features]\nview_image = false\n" },
                );
            }
            Self::Env => {
                return format!(
                    "export OPENAI_BASE_URL={base} OPENAI_API_KEY=\"${KEY_VARIABLE}\"\n\
                     export ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY=\"${KEY_VARIABLE}\"\n"
                );
            }
            Self::Claude => json!({"env": {
                "ANTHROPIC_BASE_URL": url,
                "ANTHROPIC_MODEL": model,
                "ANTHROPIC_DEFAULT_HAIKU_MODEL": model,
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": window.to_string(),
                "CLAUDE_CODE_MAX_OUTPUT_TOKENS": output.to_string(),
            }}),
            Self::Opencode => json!({"model": format!("agentd/{model}"), "provider": {"agentd": {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": base, "apiKey": format!("{{env:{KEY_VARIABLE}}}")},
                "models": {model: {
                    "limit": {"context": window, "output": output},
                    "modalities": {"input": input, "output": ["text"]},
                }},
            }}}),
            Self::Pi => json!({"providers": {"agentd": {
                "baseUrl": base,
                "api": "openai-completions",
                "apiKey": format!("${KEY_VARIABLE}"),
                "models": [{"id": model, "contextWindow": window, "maxTokens": output, "input": input}],
            }}}),
        };
        format!("{settings:#}\n")
    }
}
