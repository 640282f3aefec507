//! Copies of the user's tool settings that keep their mirrors and their name, and lose their tokens.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex_lite::Regex;

use super::caches::cargo_home;
use crate::{sandbox::Policy, text};

/// Those that decide where crates come from and how they are built.
const CARGO_TABLES: &[&str] =
    &["source", "registries", "build", "target", "profile", "alias", "net", "resolver", "unstable"];

type Filter = fn(&str) -> String;

const MAX_INCLUDE_DEPTH: usize = 5;

/// Each copy, with its path in the container.
pub fn copies(policy: &Policy) -> Vec<(PathBuf, String)> {
    let home = policy.home();
    let indexes =
        |text: &str| lines_setting(text, &["index-url", "index_url", "trusted-host", "url", "default", "name"]);
    let npm = |text: &str| lines_setting(text, &["registry"]);
    let filters: [(PathBuf, Filter); 8] = [
        (cargo_home(policy).join("config.toml"), cargo),
        (home.join(".npmrc"), npm),
        (home.join(".config/pip/pip.conf"), indexes),
        (home.join(".pip/pip.conf"), indexes),
        (home.join(".config/uv/uv.toml"), indexes),
        ("/etc/pip.conf".into(), str::to_owned),
        ("/etc/gitconfig".into(), str::to_owned),
        ("/etc/npmrc".into(), npm),
    ];
    let mut copies = Vec::new();
    for (path, filter) in filters {
        let Some(text) = read(&path) else { continue };
        let copy = without_credentials(&filter(&text));
        // Those of the system are there already.
        if !path.starts_with("/etc") || copy != text {
            copies.push((path, copy));
        }
    }
    copies.extend(git(policy));
    copies
}

/// Without the passwords in addresses, and without headers.
pub fn without_credentials(text: &str) -> String {
    static CREDENTIAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?im)(https?://)[^/\s]+@|^\s*extraheader\s*=.*$").expect("the pattern is valid"));
    CREDENTIAL.replace_all(text, "$1").into_owned()
}

/// The headings of an INI-like file, and the settings whose keys end in one of `keys`.
fn lines_setting(text: &str, keys: &[&str]) -> String {
    let mut is_kept = false;
    let keep = |line: &&str| {
        let is_continuation =
            line.starts_with([' ', '\t']) && line.trim_start().starts_with(['h', '"']) && !line.contains('=');
        if !is_continuation {
            let key = line.split(['=']).next().unwrap_or_default().trim();
            is_kept = line.starts_with('[') || keys.iter().any(|wanted| key.ends_with(wanted));
        }
        is_kept || *line == "]"
    };
    text.lines().filter(keep).flat_map(|line| [line, "\n"]).collect()
}

fn cargo(text: &str) -> String {
    let mut config: toml::Table = text.parse().unwrap_or_default();
    config.retain(|key, _| CARGO_TABLES.contains(&key));
    let registries = config.get_mut("registries").and_then(toml::Value::as_table_mut);
    for registry in registries
        .into_iter()
        .flat_map(|registries| registries.iter_mut())
        .filter_map(|(_, registry)| registry.as_table_mut())
    {
        registry.retain(|key, _| matches!(key, "index" | "protocol"));
    }
    // Wrappers such as sccache keep their cache, or their server, outside.
    config.get_mut("build").and_then(toml::Value::as_table_mut).map(|build| build.remove("rustc-wrapper"));
    config.to_string()
}

/// git's name, email and ignore list. They are read here, since no program is run on a workspace.
fn git(policy: &Policy) -> Vec<(PathBuf, String)> {
    let (home, mut found) = (policy.home(), GitSettings::default());
    for file in [home.join(".config/git/config"), home.join(".gitconfig")] {
        found.read(&file, policy, MAX_INCLUDE_DEPTH);
    }
    let ignored = read(&found.excludes.unwrap_or_else(|| home.join(".config/git/ignore")));
    let identity = Some(found.identity).filter(|lines| !lines.is_empty()).map(|lines| format!("[user]\n{lines}"));
    let copies = [("config", identity), ("ignore", ignored)];
    copies.into_iter().filter_map(|(name, text)| Some((home.join(".config/git").join(name), text?))).collect()
}

#[derive(Default)]
struct GitSettings {
    /// As they were written. Of several, git takes the last.
    identity: String,
    excludes: Option<PathBuf>,
}

impl GitSettings {
    fn read(&mut self, file: &Path, policy: &Policy, depth: usize) {
        let resolve = |value: &str| match value.trim().trim_matches('"') {
            path if path.starts_with("~/") => policy.home().join(&path[2..]),
            path => file.with_file_name(path),
        };
        // A file in the workspace is a command's to replace with a link.
        let is_trusted =
            |path: &PathBuf| !policy.workspace.as_ref().is_some_and(|workspace| path.starts_with(workspace));
        let mut section = String::new();
        for line in read(file).unwrap_or_default().lines().map(str::trim) {
            if let Some((heading, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                let folder =
                    heading.split_once("\"gitdir:").map(|(_, pattern)| resolve(pattern.trim_end_matches(['"', '*'])));
                let applies = folder
                    .zip(policy.workspace.as_ref())
                    .is_some_and(|(folder, workspace)| workspace.join(".git").starts_with(folder));
                section = if applies { "include".into() } else { heading.to_lowercase() };
            }
            let Some((key, value)) = line.split_once('=') else { continue };
            match (section.as_str(), key.trim().to_lowercase().as_str()) {
                ("user", "name" | "email") => self.identity.extend([line, "\n"]),
                ("core", "excludesfile") => self.excludes = Some(resolve(value)).filter(is_trusted),
                ("include", "path") if depth > 0 && is_trusted(&resolve(value)) => {
                    self.read(&resolve(value), policy, depth - 1)
                }
                _ => {}
            }
        }
    }
}

fn read(path: &Path) -> Option<String> {
    path.is_file().then(|| fs::read(path).ok()).flatten().map(|bytes| text::decode_file(&bytes))
}
