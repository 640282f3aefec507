//! Asking a server how large a model's window is.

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
        // llama.cpp and Ollama tell it beside `/v1`, not under it.
        let beside = async |path| self.get_json(self.provider.base_url.join(path).ok()?).await.ok();
        if let Some(window) =
            beside("/props").await.and_then(|props| props["default_generation_settings"]["n_ctx"].as_u64())
        {
            return Some(window);
        }
        self.find_in(&beside("/api/ps").await?["models"])?["context_length"].as_u64()
    }

    fn find_in<'a>(&self, models: &'a Value) -> Option<&'a Value> {
        let is_ours = |name: &str| name.strip_suffix(":latest").unwrap_or(name) == self.name || name == self.name;
        models
            .as_array()?
            .iter()
            .find(|model| ["id", "slug", "name"].iter().filter_map(|key| model[key].as_str()).any(is_ours))
    }
}
