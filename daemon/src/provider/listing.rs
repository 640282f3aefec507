//! The models that a provider offers.

use agentd_protocol::method::ModelInfo;
use serde_json::Value;

use super::{Failure, Model};
use crate::config::Api;

/// Where the entries name it: OpenRouter, vLLM, Groq and ChatGPT, Mistral, Anthropic.
const WINDOW_FIELDS: [&str; 5] =
    ["context_length", "max_model_len", "context_window", "max_context_length", "max_input_tokens"];

impl Model {
    /// In the provider's own order, and without those that are known not to chat.
    pub async fn list(&self) -> Result<Vec<ModelInfo>, Failure> {
        let is_ollama = self.provider.api == Api::Ollama;
        let path = self.provider.models_path.as_deref().unwrap_or(if is_ollama { "api/tags" } else { "models" });
        let listed = self.get_json(self.provider.url(path)).await.map_err(|failure| self.explain(failure))?;
        let mut models = Vec::new();
        for entry in [&listed["data"], &listed["models"]].into_iter().find_map(Value::as_array).into_iter().flatten() {
            let Some(name) = self.name_in(entry) else { continue };
            let context_window = match is_ollama {
                true => match self.abilities(name).await {
                    Ok(abilities) if !abilities.chats => continue,
                    abilities => abilities.ok().map(|abilities| abilities.window),
                },
                false => self.provider.context_window(name).or_else(|| window_in(entry)),
            };
            models.push(ModelInfo { provider: self.provider.name.clone(), name: name.to_owned(), context_window });
        }
        Ok(models)
    }

    fn name_in<'a>(&self, entry: &'a Value) -> Option<&'a str> {
        let is_hidden = entry["visibility"].as_str().is_some_and(|visibility| visibility != "list");
        let name = ["id", "slug", "name"].iter().find_map(|key| entry[key].as_str()).filter(|_| !is_hidden)?;
        match (self.provider.api, name.split_once("://")) {
            (Api::Gigachat, _) => (entry["type"] == "chat").then_some(name),
            (Api::Ollama, _) => Some(name.strip_suffix(":latest").unwrap_or(name)),
            (_, Some((scheme, path))) if self.access.folder.is_some() => {
                (scheme == "gpt").then_some(path.split_once('/')?.1)
            }
            _ => Some(name),
        }
    }
}

pub(super) fn window_in(entry: &Value) -> Option<u64> {
    WINDOW_FIELDS.iter().find_map(|field| entry[field].as_u64())
}
