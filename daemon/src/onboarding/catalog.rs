//! The local models that `login` offers, and where any other one comes from.

use std::{fs, path::PathBuf};

use agentd_protocol::rpc::RpcError;
use serde_json::{Value, json};

const GB: u64 = 1_000_000_000;
const SAFETENSORS: [&str; 4] = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];

#[derive(Clone)]
pub struct Recipe {
    /// Its name in Ollama, and after `local/`.
    pub name: String,
    pub source: Source,
    /// What it takes to run, with its default window.
    pub memory_bytes: u64,
    /// For safetensors, which Ollama converts.
    pub quantize: Option<&'static str>,
    pub template: Option<&'static str>,
    pub parameters: Value,
    pub caveat: &'static str,
}

#[derive(Clone)]
pub enum Source {
    Hub { repository: String, revision: &'static str, files: Vec<String> },
    Path(PathBuf),
}

/// The best first. Only what was downloaded and run is pinned to a commit.
pub fn built_in() -> [Recipe; 3] {
    let hub = |repository: &str, revision, files: &[&str]| Source::Hub {
        repository: repository.to_owned(),
        revision,
        files: files.iter().map(ToString::to_string).collect(),
    };
    [
        Recipe {
            memory_bytes: 6 * GB,
            // Ollama finds no template for this file, and parses calls only with one that has them.
            template: Some(include_str!("qwen3.template")),
            parameters: json!({"stop": ["<|im_start|>", "<|im_end|>"], "temperature": 0.7, "top_p": 0.8, "top_k": 20}),
            caveat: "It is made to call tools, but is untested with agentd.",
            ..Recipe::new("qwen3-4b", hub("Qwen/Qwen3-4B-GGUF", "main", &["Qwen3-4B-Q4_K_M.gguf"]))
        },
        Recipe {
            memory_bytes: 3 * GB,
            quantize: Some("q4_K_M"),
            parameters: json!({"temperature": 0.2, "top_p": 0.9}),
            caveat: "It can only chat.",
            ..Recipe::new(
                "smollm2-1.7b",
                hub("HuggingFaceTB/SmolLM2-1.7B-Instruct", "31b70e2e869a7173562077fd711b654946d38674", &SAFETENSORS),
            )
        },
        Recipe {
            quantize: Some("q8_0"),
            parameters: json!({"temperature": 0.2, "top_p": 0.9}),
            caveat: "It can only chat, and is often wrong.",
            ..Recipe::new(
                "smollm2-135m",
                hub("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", &SAFETENSORS),
            )
        },
    ]
}

impl Recipe {
    /// For a built-in name, an absolute path, `OWNER/REPOSITORY/FILE.gguf` or `OWNER/REPOSITORY`.
    pub fn named(wanted: &str) -> Result<Self, RpcError> {
        if let Some(recipe) = built_in().into_iter().find(|recipe| recipe.name == wanted) {
            return Ok(recipe);
        }
        let parts: Vec<_> = wanted.trim_end_matches('/').split('/').collect();
        let is_plain =
            |part: &&str| part.starts_with(char::is_alphanumeric) && !part.contains(['?', '#', '%', ':', '\\']);
        let hub = |files| Source::Hub { repository: parts[..2].join("/"), revision: "main", files };
        let source = match parts.as_slice() {
            ["", ..] => Source::Path(wanted.into()),
            [_, _] if parts.iter().all(is_plain) && !wanted.ends_with(".gguf") => {
                hub(SAFETENSORS.map(String::from).into())
            }
            [_, _, path @ ..] if parts.iter().all(is_plain) && !path.is_empty() && wanted.ends_with(".gguf") => {
                hub(vec![path.join("/")])
            }
            _ => {
                let names = built_in().map(|recipe| recipe.name).join(", ");
                return Err(RpcError::invalid(format!(
                    "`{wanted}` is no model: name one of {names}, a GGUF file that exists, or OWNER/REPOSITORY/FILE.gguf on Hugging Face"
                )));
            }
        };
        let stem = parts.last().unwrap_or(&"").trim_end_matches(".gguf").to_lowercase();
        let name = stem.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
        let name = name.trim_matches(['-', '.']);
        Ok(Self::new(if name.is_empty() { "model" } else { name }, source))
    }

    fn new(name: &str, source: Source) -> Self {
        Self {
            name: name.to_owned(),
            source,
            memory_bytes: 0,
            quantize: None,
            template: None,
            parameters: json!({}),
            caveat: "",
        }
    }
}

/// What is free now, within this container's limit. Only Linux says.
pub fn available_memory() -> Option<u64> {
    let report = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 =
        report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?.parse().ok()?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    limits.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).chain([kibibytes << 10]).min()
}

pub fn size(bytes: u64) -> String {
    if bytes >= GB {
        format!("{:.1} GB", bytes as f64 / GB as f64)
    } else {
        format!("{} MB", bytes.div_ceil(1_000_000))
    }
}
