//! Asking a server what a model can do.

use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::time::sleep;

use super::{Failure, Kind, Model, listing};
use crate::config::{Api, ToolSupport};

const LOADING_POLL: Duration = Duration::from_millis(250);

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
    /// It cannot tell while it starts or loads the model, so this waits as a request would.
    pub(super) async fn discover_tool_support(&self) -> Result<bool, Failure> {
        let mut url = self.provider.base_url.clone();
        url.set_path("/props");
        let deadline = Instant::now() + self.provider.idle_timeout;
        let mut retries = 0;
        loop {
            let failure = match self.get_json(url.clone()).await {
                Ok(props) => return Ok(props["chat_template_caps"]["supports_tools"] != false),
                Err(failure) => failure,
            };
            match (failure.upstream.as_ref().map(|upstream| upstream.status), failure.kind) {
                (Some(503), _) if Instant::now() < deadline => sleep(LOADING_POLL).await,
                (Some(503) | None, Kind::Transient { .. }) => {
                    self.wait_to_retry(self.explain(failure), &mut retries, &mut ()).await?;
                }
                // It is some other server, which has no such page.
                _ => return Ok(true),
            }
        }
    }

    /// Whether the user runs its server: an Ollama, a llama-server, or any that is near and asks for no login.
    pub fn is_self_hosted(&self) -> bool {
        let provider = &self.provider;
        let is_near = provider.base_url.scheme() == "http" && provider.auth.is_none();
        is_near || provider.api == Api::Ollama || provider.quirks(&self.name).tools == ToolSupport::Detect
    }

    /// How many parameters the model has. Ollama and llama-server tell.
    pub async fn discover_size(&self) -> Option<u64> {
        if self.provider.api == Api::Ollama {
            return self.abilities(&self.name).await.ok()?.parameters;
        }
        let listed = self.get_json(self.provider.url("models")).await.ok()?;
        // llama-server answers to any name with the one model that it has.
        self.find_in(&listed["data"]).unwrap_or(&listed["data"][0])["meta"]["n_params"].as_u64()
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
