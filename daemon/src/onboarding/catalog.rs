//! The local models that `login` offers, and where any other one comes from.

use std::{
    fs,
    path::{Path, PathBuf},
};

use agentd_protocol::rpc::RpcError;
use serde_json::{Value, json};

const GB: u64 = 1_000_000_000;

#[derive(Clone)]
pub struct Recipe {
    /// Its name in Ollama, and after `local/`.
    pub name: String,
    pub source: Source,
    /// What it takes to run, with its default window.
    pub memory_bytes: u64,
    /// For weights that come at full precision.
    pub quantize: Option<&'static str>,
    /// Ollama runs its architecture, but cannot import its safetensors.
    pub needs_converter: bool,
    /// It gets our template, whatever Ollama would guess.
    pub is_chatml: bool,
    pub parameters: Value,
    pub caveat: &'static str,
}

#[derive(Clone)]
pub enum Source {
    Hub { repository: String, revision: &'static str, weights: Weights },
    Path(PathBuf),
}

#[derive(Clone, PartialEq)]
pub enum Weights {
    /// By its path in the repository.
    Gguf(String),
    Safetensors,
}

/// The best first. A model with two sources stands twice. Only what was downloaded and run is pinned to a commit.
pub fn built_in() -> Vec<Recipe> {
    let gguf = |repository: &str, file: &str| Source::Hub {
        repository: repository.into(),
        revision: "main",
        weights: Weights::Gguf(file.into()),
    };
    let safetensors = |repository: &str, revision| Source::Hub {
        repository: repository.into(),
        revision,
        weights: Weights::Safetensors,
    };
    let smollm3 = Recipe {
        memory_bytes: 4 * GB,
        is_chatml: true,
        parameters: json!({"temperature": 0.6, "top_p": 0.95}),
        ..Recipe::new("smollm3-3b", gguf("ggml-org/SmolLM3-3B-GGUF", "SmolLM3-Q4_K_M.gguf"))
    };
    vec![
        Recipe {
            memory_bytes: 6 * GB,
            is_chatml: true,
            parameters: json!({"temperature": 0.7, "top_p": 0.8, "top_k": 20}),
            caveat: "It is made to call tools, but is untested with agentd.",
            ..Recipe::new("qwen3-4b", gguf("Qwen/Qwen3-4B-GGUF", "Qwen3-4B-Q4_K_M.gguf"))
        },
        smollm3.clone(),
        Recipe {
            source: safetensors("HuggingFaceTB/SmolLM3-3B", "fcdab600285a1a9288ed2b08a38e2499bb9cca79"),
            quantize: Some("q4_K_M"),
            needs_converter: true,
            caveat: "It is converted on this machine, and kept as 1.9 GB.",
            ..smollm3
        },
        Recipe {
            memory_bytes: 3 * GB,
            quantize: Some("q4_K_M"),
            parameters: json!({"temperature": 0.2, "top_p": 0.9}),
            caveat: "It can only chat.",
            ..Recipe::new(
                "smollm2-1.7b",
                safetensors("HuggingFaceTB/SmolLM2-1.7B-Instruct", "31b70e2e869a7173562077fd711b654946d38674"),
            )
        },
        Recipe {
            quantize: Some("q8_0"),
            parameters: json!({"temperature": 0.2, "top_p": 0.9}),
            caveat: "It can only chat, and is often wrong.",
            ..Recipe::new(
                "smollm2-135m",
                safetensors("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
            )
        },
    ]
}

impl Recipe {
    /// The ways to get a built-in name, an absolute path, `OWNER/REPOSITORY/FILE.gguf` or `OWNER/REPOSITORY`.
    pub fn named(wanted: &str) -> Result<Vec<Self>, RpcError> {
        let namesakes: Vec<_> = built_in().into_iter().filter(|recipe| recipe.name == wanted).collect();
        if !namesakes.is_empty() {
            return Ok(namesakes);
        }
        let parts: Vec<_> = wanted.trim_end_matches('/').split('/').collect();
        let is_plain =
            |part: &&str| part.starts_with(char::is_alphanumeric) && !part.contains(['?', '#', '%', ':', '\\']);
        let hub = |weights| Source::Hub { repository: parts[..2].join("/"), revision: "main", weights };
        let source = match parts.as_slice() {
            ["", ..] => Source::Path(wanted.into()),
            [_, _] if parts.iter().all(is_plain) && !wanted.ends_with(".gguf") => hub(Weights::Safetensors),
            [_, _, path @ ..] if parts.iter().all(is_plain) && !path.is_empty() && wanted.ends_with(".gguf") => {
                hub(Weights::Gguf(path.join("/")))
            }
            _ => {
                let mut names: Vec<_> = built_in().into_iter().map(|recipe| recipe.name).collect();
                names.dedup();
                let names = names.join(", ");
                return Err(RpcError::invalid(format!(
                    "`{wanted}` is no model: name one of {names}, a GGUF file that exists, or OWNER/REPOSITORY/FILE.gguf on Hugging Face"
                )));
            }
        };
        let stem = parts.last().unwrap_or(&"").trim_end_matches(".gguf").to_lowercase();
        let name = stem.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
        let name = name.trim_matches(['-', '.']);
        Ok(vec![Self::new(if name.is_empty() { "model" } else { name }, source)])
    }

    fn new(name: &str, source: Source) -> Self {
        Self {
            name: name.to_owned(),
            source,
            memory_bytes: 0,
            quantize: None,
            needs_converter: false,
            is_chatml: false,
            parameters: json!({}),
            caveat: "",
        }
    }
}

/// What is free now, within this container's limit. Only Linux says, and with a graphics card it is no measure.
pub fn available_memory() -> Option<u64> {
    if ["/dev/nvidia0", "/dev/kfd"].iter().any(|card| Path::new(card).exists()) {
        return None;
    }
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
