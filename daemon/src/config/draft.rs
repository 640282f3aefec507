//! Changes to `config.toml` that can be tried before they are saved. Comments and layout stay.

use agentd_protocol::{paths::Paths, rpc::RpcError};
use anyhow::{Context, Result};
use toml_edit::{DocumentMut, Item, Table, Value};

use super::{Config, ToolSupport};
use crate::files;

pub struct Draft {
    paths: Paths,
    /// Laid over the file as it is at each moment, since a login can take minutes.
    changes: Vec<(Vec<String>, Value)>,
    removed_servers: Vec<String>,
}

impl Draft {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone(), changes: Vec::new(), removed_servers: Vec::new() }
    }

    pub fn set_default_model(&mut self, model: &str) {
        self.changes.push((vec!["model".into()], model.into()));
    }

    /// `key` may be dotted, as in `auth.kind`.
    pub fn set(&mut self, provider: &str, key: &str, value: impl Into<Value>) {
        let path = ["providers", provider].into_iter().chain(key.split('.'));
        self.changes.push((path.map(String::from).collect(), value.into()));
    }

    pub fn set_tool_support(&mut self, provider: &str, model: &str, way: ToolSupport) {
        let path = ["providers", provider, "models", model, "quirks", "tools"];
        self.changes.push((path.map(String::from).into(), way.to_string().into()));
    }

    pub fn set_list<'a>(&mut self, provider: &str, key: &str, words: impl IntoIterator<Item = &'a str>) {
        self.set(provider, key, Value::from_iter(words));
    }

    pub fn set_for_server(&mut self, server: &str, key: &str, value: Value) {
        self.changes.push((["mcp", server, key].map(String::from).into(), value));
    }

    /// Takes an `[mcp.NAME]` table out, before the other changes are made.
    pub fn remove_server(&mut self, server: &str) {
        self.removed_servers.push(server.into());
    }

    pub fn config(&self) -> Result<Config, RpcError> {
        Config::from_text(&self.text()?, &self.paths)
    }

    pub fn save(&self) -> Result<()> {
        if self.changes.is_empty() && self.removed_servers.is_empty() {
            return Ok(());
        }
        let text = self.text()?;
        Config::from_text(&text, &self.paths)?;
        // A link into the user's dotfiles stays a link.
        let path = self.paths.config_file();
        let path = path.canonicalize().unwrap_or(path);
        files::replace_durably(&path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
    }

    fn text(&self) -> Result<String, RpcError> {
        let text = super::read(&self.paths)?;
        // Whoever loads the text next reports the mistake.
        let Ok(mut document) = text.parse::<DocumentMut>() else { return Ok(text) };
        if let Some(servers) = document.as_table_mut().get_mut("mcp").and_then(Item::as_table_like_mut) {
            self.removed_servers.iter().for_each(|server| drop(servers.remove(server)));
        }
        for (path, value) in &self.changes {
            set(document.as_item_mut(), path, value.clone());
        }
        Ok(document.to_string())
    }
}

fn set(item: &mut Item, path: &[String], mut value: Value) {
    let Some((key, rest)) = path.split_first() else {
        if let Some(old) = item.as_value() {
            *value.decor_mut() = old.decor().clone();
        }
        *item = Item::Value(value);
        return;
    };
    let mut empty = Table::new();
    empty.set_implicit(true);
    let empty = match item {
        Item::Table(_) if !rest.is_empty() => Item::Table(empty),
        _ => Item::Value(empty.into_inline_table().into()),
    };
    if let Some(table) = item.as_table_like_mut() {
        if !table.contains_key(key) {
            table.insert(key, empty);
        }
        if let Some(child) = table.get_mut(key) {
            set(child, rest, value);
        }
    }
}
