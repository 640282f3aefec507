//! The front matter of a `SKILL.md`, read as leniently as other agents read it.

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

use crate::text;

const MAX_NAME_CHARS: usize = 64;

#[derive(Clone)]
pub struct Manifest {
    /// Safe as a file's name.
    pub name: String,
    pub description: String,
    /// Left out of the catalog unless the user names it.
    pub is_manual: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct FrontMatter {
    name: Option<String>,
    description: Option<String>,
    disable_model_invocation: Option<bool>,
}

impl Manifest {
    /// More than any front matter needs.
    pub const MAX_BYTES: usize = 64 << 10;

    /// A skill that states no name gets that of its folder.
    pub fn parse(bytes: &[u8], folder_name: &str) -> Result<Self> {
        let text = text::decode_file(&bytes[..bytes.len().min(Self::MAX_BYTES)]);
        let is_fence = |line: &str| line.trim_end() == "---";
        let mut lines = text.trim_start().lines();
        lines
            .next()
            .filter(|line| is_fence(line))
            .context("it must start with front matter between two `---` lines")?;
        let lines: Vec<_> = lines.take_while(|line| !is_fence(line)).collect();
        let quoted = || lines.iter().map(|line| quote_value(line)).collect::<Vec<_>>().join("\n");
        let front: FrontMatter = serde_saphyr::from_str(&lines.join("\n"))
            .or_else(|error| serde_saphyr::from_str(&quoted()).map_err(|_| error))
            .map_err(|error| {
                anyhow!("its front matter is not valid YAML: {}", error.to_string().lines().next().unwrap_or_default())
            })?;

        let description = front.description.filter(|text| !text.trim().is_empty());
        let name = [front.name.as_deref().unwrap_or_default(), folder_name].map(normal_name);
        Ok(Self {
            description: description.context("its front matter has no description")?.trim().to_owned(),
            name: name.into_iter().find(|name| !name.is_empty()).context("its front matter has no name")?,
            is_manual: front.disable_model_invocation == Some(true),
        })
    }
}

/// Lower-case words between hyphens.
pub fn normal_name(name: &str) -> String {
    let name = text::head(name, MAX_NAME_CHARS).to_lowercase();
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-")
}

/// People write `description: Use when: asked`, which YAML forbids.
fn quote_value(line: &str) -> String {
    match line.split_once(": ") {
        Some((key, value)) if !key.starts_with(' ') && !value.trim_start().starts_with(['"', '\'', '>', '|']) => {
            let is_flag = value.trim().parse::<bool>().is_ok();
            if is_flag { line.to_owned() } else { format!("{key}: '{}'", value.trim().replace('\'', "''")) }
        }
        _ => line.to_owned(),
    }
}
