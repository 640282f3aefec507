//! The `[gateway]` table.

use std::{
    collections::BTreeMap,
    num::{NonZeroU16, NonZeroU32},
};

use serde::Deserialize;

use super::matches;

const DEFAULT_KEEP_DAYS: u32 = 30;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gateway {
    /// Without it, a free one is chosen once and remembered.
    pub port: Option<NonZeroU16>,
    keep_days: Option<NonZeroU32>,
    /// From a name that tools ask for, in which `*` stands for anything, to `PROVIDER/MODEL`.
    #[serde(default)]
    aliases: BTreeMap<String, String>,
}

impl Gateway {
    /// How long a stored response lasts.
    pub fn keep_secs(&self) -> u64 {
        u64::from(self.keep_days.map_or(DEFAULT_KEEP_DAYS, NonZeroU32::get)) * 86_400
    }

    /// What the most specific alias makes of a name. `PROVIDER/*` keeps the name, at that provider.
    pub fn alias(&self, name: &str) -> Option<String> {
        let fitting = self.aliases.iter().filter(|(pattern, _)| matches(pattern, name));
        let (_, model) = fitting.max_by_key(|(pattern, _)| (*pattern == name, pattern.len()))?;
        Some(model.strip_suffix('*').map_or_else(|| model.clone(), |provider| format!("{provider}{name}")))
    }

    pub fn exact_aliases(&self) -> impl Iterator<Item = &str> {
        self.aliases.keys().map(String::as_str).filter(|pattern| !pattern.contains('*'))
    }
}
