//! What `@packages` stands for: the registries, public or mirrored, that the user's own package
//! managers say that they use.

use anyhow::Result;
use reqwest::Url;
use serde_json::Value;

use super::CONNECT_TIMEOUT;
use crate::{
    config::sandbox::HostRule,
    sandbox::{Policy, own_roots, path_outside, run_once},
};

/// Prints addresses among other text. Each line fails quietly where its tool is missing. A cargo that has
/// no cache yet names its index as it fails to reach it.
const ASK_THE_TOOLS: &str = r#"exec 2> /dev/null
npm config get registry & yarn config get registry & go env GOPROXY &
python3 -c 'from pip._internal.models.index import PyPI as p; print(p.simple_url, "https://" + p.file_storage_domain)' &
python3 -m pip config list | grep index-url &
cargo_home=${CARGO_HOME:-~/.cargo}
for index in "$cargo_home"/registry/index/*/config.json; do
    folder=${index%/*} && folder=${folder##*/} && grep -o '"dl": *"[^"]*"' "$index" && echo "https://${folder%-*}"
done
test -e "$index" || CARGO_NET_RETRY=0 cargo info --registry crates-io any 2>&1
grep -hE '^(index|registry) =' "$cargo_home"/config.toml; grep -hE '^(index-)?url' ~/.config/uv/uv.toml
grep -h registry ~/.npmrc; printenv PIP_INDEX_URL PIP_EXTRA_INDEX_URL UV_DEFAULT_INDEX UV_INDEX_URL
wait"#;

/// The tools are asked in a container of their own, without the workspace or any program in it, so
/// that nothing which a command wrote can add a host.
pub async fn find(policy: &Policy) -> Vec<String> {
    let mut clean = Policy::bare(&policy.paths, policy.bubblewrap.clone());
    (clean.env, clean.has_user_tools) = (policy.env.clone(), policy.has_user_tools);
    clean.env.insert("PATH".into(), path_outside(&policy.env, &policy.writable()));

    let said = run_once(&clean, ASK_THE_TOOLS)
        .await
        .inspect_err(|error| tracing::warn!("cannot find the package registries: {error:#}"));
    let said = said.unwrap_or_default();
    let words = said.split(|c: char| c.is_whitespace() || "\"'`,|=+".contains(c));
    words.filter(|word| word.starts_with("http://") || word.starts_with("https://")).map(String::from).collect()
}

/// Where the crates of a cargo index that was never used come from, which only that index can say.
pub async fn download_hosts(addresses: &[String], policy: &Policy) -> Vec<String> {
    let ask = async |index: &str| -> Result<Value> {
        let index = Url::parse(index)?;
        let client = policy.upstream.client(&index, own_roots(&policy.env))?.timeout(CONNECT_TIMEOUT).build()?;
        Ok(serde_json::from_slice(&client.get(index).send().await?.bytes().await?)?)
    };
    let Some(index) = addresses.iter().find(|address| address.ends_with("/config.json")) else { return Vec::new() };
    ask(index).await.ok().and_then(|config| Some(config["dl"].as_str()?.to_owned())).into_iter().collect()
}

pub fn to_rules(addresses: &[String]) -> impl Iterator<Item = HostRule> {
    addresses.iter().filter_map(|address| address.clone().try_into().ok())
}
