//! Asking a server what a model can do.

use serde_json::Value;

use super::{Model, listing};

impl Model {
    /// The window as the server runs the model, which may be smaller than the one it was trained with.
    pub async fn discover_window(&self) -> Option<u64> {
        let listed = self.get_json(self.provider.url("models")).await.unwrap_or_default();
        let entry = self.find_in(&listed["data"]).or(self.find_in(&listed["models"])).unwrap_or(&Value::Null);
        if let Some(window) = listing::window_in(entry) {
            return Some(window);
        }
        if let Some(window) =
            self.beside("/props").await.and_then(|props| props["default_generation_settings"]["n_ctx"].as_u64())
        {
            return Some(window);
        }
        self.find_in(&self.beside("/api/ps").await?["models"])?["context_length"].as_u64()
    }

    /// llama-server drops the tools without a word where the model's template has no place for them.
    pub(super) async fn discover_tool_support(&self) -> Option<bool> {
        self.beside("/props").await?["chat_template_caps"]["supports_tools"].as_bool()
    }

    /// llama.cpp and Ollama tell these things beside `/v1`, not under it.
    async fn beside(&self, path: &str) -> Option<Value> {
        self.get_json(self.provider.base_url.join(path).ok()?).await.ok()
    }

    fn find_in<'a>(&self, models: &'a Value) -> Option<&'a Value> {
        let is_ours = |name: &str| name.strip_suffix(":latest").unwrap_or(name) == self.name || name == self.name;
        models
            .as_array()?
            .iter()
            .find(|model| ["id", "slug", "name"].iter().filter_map(|key| model[key].as_str()).any(is_ours))
    }
}
