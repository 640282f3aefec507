//! What `@packages` stands for: the registries, public or mirrored, that the user's own package
//! managers say that they use.

use std::{env, path::Path};

use crate::{
    config::sandbox::HostRule,
    sandbox::{Policy, run_once},
};

/// Prints addresses among other text. Each line fails quietly where its tool is missing.
const ASK_THE_TOOLS: &str = r#"exec 2> /dev/null
npm config get registry & yarn config get registry & go env GOPROXY &
python3 -c 'from pip._internal.models.index import PyPI as p; print(p.simple_url, "https://" + p.file_storage_domain)' &
python3 -m pip config list | grep index-url &
cargo_home=${CARGO_HOME:-~/.cargo}
for index in "$cargo_home"/registry/index/*/config.json; do
    folder=${index%/*} && folder=${folder##*/} && grep -o '"dl": *"[^"]*"' "$index" && echo "https://${folder%-*}"
done
grep -hE '^(index|registry) =' "$cargo_home"/config.toml; grep -hE '^(index-)?url' ~/.config/uv/uv.toml
grep -h registry ~/.npmrc; printenv PIP_INDEX_URL PIP_EXTRA_INDEX_URL UV_DEFAULT_INDEX UV_INDEX_URL
wait"#;

/// The tools are asked in a container of their own, without the workspace or any program in it, so
/// that nothing which a command wrote can add a host.
pub async fn find(policy: &Policy) -> Vec<HostRule> {
    let mut clean = Policy::bare(&policy.paths, policy.bubblewrap.clone());
    clean.env = policy.env.clone();
    let writable = policy.workspace.iter().chain(&policy.write);
    let is_writable = |folder: &Path| {
        writable
            .clone()
            .any(|root| folder.starts_with(root) || folder.canonicalize().is_ok_and(|real| real.starts_with(root)))
    };
    let path = env::split_paths(policy.env.get("PATH").map_or("", String::as_str))
        .filter(|folder| folder.is_absolute() && !is_writable(folder));
    clean.env.insert("PATH".into(), env::join_paths(path).unwrap_or_default().to_string_lossy().into());

    let said = run_once(&clean, ASK_THE_TOOLS)
        .await
        .inspect_err(|error| tracing::warn!("cannot find the package registries: {error:#}"));
    let said = said.unwrap_or_default();
    let words = said.split(|c: char| c.is_whitespace() || "\"',|=+".contains(c));
    words
        .filter(|word| word.starts_with("http://") || word.starts_with("https://"))
        .filter_map(|address| address.to_owned().try_into().ok())
        .collect()
}
