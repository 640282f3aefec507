//! The models that an Ollama has: what one can do, and adding one.

use std::{collections::BTreeMap, path::PathBuf};

use futures_util::StreamExt;
use reqwest::{Body, RequestBuilder};
use serde_json::{Value, json};
use tokio::fs::File;
use tokio_util::io::ReaderStream;

use crate::provider::{Failure, Kind, Model, Purpose, dialect};

/// Where the config names none. Memory grows with the window, and a processor slows.
const DEFAULT_WINDOW: u64 = 16_384;

const BARE_TEMPLATE: &str = "{{ .Prompt }}";

pub struct Abilities {
    pub window: u64,
    /// An embedding model does not.
    pub chats: bool,
    pub has_tools: bool,
    pub sees_images: bool,
    pub thinks: bool,
    pub parameters: Option<u64>,
}

pub struct Import<'a> {
    pub name: &'a str,
    /// By the name that tells Ollama what each is, with its SHA-256.
    pub files: BTreeMap<String, (PathBuf, String)>,
    pub quantize: Option<&'a str>,
    pub parameters: &'a Value,
}

impl Model {
    pub(in crate::provider) async fn abilities(&self, name: &str) -> Result<Abilities, Failure> {
        let shown = self.json(self.post_json("api/show", &json!({"model": name}))).await.map_err(|failure| {
            if !failure.message.contains(&format!("'{name}' not found")) {
                return failure;
            }
            let fix = match self.access.local_model() {
                Some(_) => format!("agentctl login {} --model {name}", self.provider.name),
                None => format!("ollama pull {name}"),
            };
            Failure::new(Kind::Rejected, format!("Ollama has no model `{name}`: run `{fix}`"))
        })?;
        let info = &shown["model_info"];
        let trained =
            info[format!("{}.context_length", info["general.architecture"].as_str().unwrap_or_default())].as_u64();
        let can = |what| shown["capabilities"].as_array().is_none_or(|all| all.contains(&json!(what)));
        Ok(Abilities {
            window: self.provider.context_window(name).unwrap_or(DEFAULT_WINDOW).min(trained.unwrap_or(u64::MAX)),
            chats: can("completion"),
            has_tools: can("tools"),
            sees_images: can("vision"),
            thinks: can("thinking"),
            parameters: info["general.parameter_count"].as_u64(),
        })
    }

    /// Hands Ollama the files of a model, which it converts and keeps.
    pub async fn import(&self, import: &Import<'_>) -> Result<(), Failure> {
        let _server = self.lease_server().await?;
        let created = self.upload_and_create(import).await;
        if let Some(server) = &self.server {
            server.remove_leftovers();
        }
        created.map_err(|failure| self.explain(failure))
    }

    /// Replaces any model that has the new name.
    pub async fn rename(&self, name: &str, new_name: &str) -> Result<(), Failure> {
        self.create(&json!({"model": new_name, "from": name})).await?;
        self.remove(name).await;
        Ok(())
    }

    /// Takes back an import. What went wrong with the model matters more than a failure of this.
    pub async fn remove(&self, name: &str) {
        let request = self.client.delete(self.provider.url("api/delete")).body(json!({"model": name}).to_string());
        if let Err(failure) = self.send(request).await {
            tracing::warn!("cannot remove the model {name}: {failure}");
        }
    }

    /// False where Ollama would hand the model its messages with no marks between them.
    pub async fn has_template(&self, name: &str) -> Result<bool, Failure> {
        let shown = self.json(self.post_json("api/show", &json!({"model": name}))).await?;
        let has_renderer = shown["modelfile"].as_str().is_some_and(|file| file.contains("\nRENDERER "));
        Ok(shown["template"] != BARE_TEMPLATE || has_renderer)
    }

    pub async fn vocabulary(&self, name: &str) -> Result<Vec<Value>, Failure> {
        let mut shown = self.json(self.post_json("api/show", &json!({"model": name, "verbose": true}))).await?;
        match shown["model_info"]["tokenizer.ggml.tokens"].take() {
            Value::Array(tokens) => Ok(tokens),
            _ => Ok(Vec::new()),
        }
    }

    pub async fn set_template(&self, name: &str, template: &str, stop: &Value) -> Result<(), Failure> {
        self.create(&json!({"model": name, "from": name, "template": template, "parameters": {"stop": stop}})).await
    }

    /// Starts the selected model, which proves that it runs here and spares the first turn the wait.
    pub async fn load(&self) -> Result<(), Failure> {
        let mut options = self.provider.options.clone();
        options.insert("num_ctx".into(), json!(self.provider.context_window(&self.name)));
        options.insert("num_predict".into(), json!(1));
        let messages = json!([{"role": "user", "content": "Say OK."}]);
        let body =
            json!({"model": self.name, "messages": messages, "stream": false, "shift": false, "options": options});
        let _server = self.lease_server().await?;
        self.json(self.post_json("api/chat", &body)).await.map(drop).map_err(|failure| self.explain(failure))
    }

    pub(in crate::provider) fn ollama_advice(&self) -> String {
        match &self.server {
            Some(server) => format!("; Ollama's log is {}", server.log_file().display()),
            None => "; check that Ollama is running (`ollama serve`)".into(),
        }
    }

    async fn upload_and_create(&self, import: &Import<'_>) -> Result<(), Failure> {
        let mut files = BTreeMap::new();
        for (name, (path, sha256)) in &import.files {
            let file = File::open(path)
                .await
                .map_err(|error| Failure::new(Kind::Rejected, format!("cannot read {}: {error}", path.display())))?;
            let body = Body::wrap_stream(ReaderStream::with_capacity(file, 1 << 20));
            let (digest, url) = (format!("sha256:{sha256}"), self.provider.url(&format!("api/blobs/sha256:{sha256}")));
            // Given a file that it has, Ollama answers without reading it, which breaks the upload.
            if self.send(self.client.head(url.clone())).await.is_err() {
                self.send(self.client.post(url).body(body)).await?;
            }
            files.insert(name, digest);
        }
        let Import { name, quantize, parameters, .. } = import;
        self.create(&json!({"model": name, "files": files, "quantize": quantize, "parameters": parameters})).await
    }

    async fn create(&self, request: &Value) -> Result<(), Failure> {
        let _server = self.lease_server().await?;
        let mut events = self.events(self.post_json("api/create", request)).await?;
        while let Some(data) = events.next().await.transpose()? {
            let event = dialect::parse_value(&data)?;
            if event["status"] == "success" {
                return Ok(());
            } else if let Some(error) = event["error"].as_str() {
                return Err(Failure::new(Kind::Rejected, format!("Ollama cannot import the model: {error}")));
            }
        }
        Err(Failure::unfinished())
    }

    fn post_json(&self, path: &str, body: &Value) -> RequestBuilder {
        self.post(path, body.to_string().into(), Purpose::Step)
    }
}
