//! What can complete the message, as a list below it.

use std::{collections::HashMap, path::Path};

use agentd_protocol::{method::WorkspaceFiles, paths::Paths, prompt::EFFORTS};
use anyhow::Result;

use super::commands;
use crate::{
    completions::{self, Choice},
    connection,
    view::{Line, Look},
};

const SHOWN: usize = 8;
const MAX_MATCHES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Commands,
    Files,
    Conversations,
    Models,
    Efforts,
    Sandboxes,
    History,
}

#[derive(Default)]
pub struct Menu {
    /// `None` while they are being loaded.
    pub loaded: HashMap<Source, Option<Vec<Choice>>>,
    /// Where the choices come from, and the text that they would replace.
    query: Option<(Source, String)>,
    matches: Vec<Choice>,
    selected: usize,
}

impl Source {
    /// What the text before the cursor asks for, and the part of it that has been typed.
    pub fn of(text: &str) -> Option<(Self, &str)> {
        let word = text.rsplit(char::is_whitespace).next()?;
        match text.strip_suffix(word)? {
            "" if word.starts_with('/') && !word[1..].contains('/') => Some((Self::Commands, word)),
            "/attach " | "/rm " => Some((Self::Conversations, word)),
            "/file " if !word.starts_with(['/', '~', '.']) => Some((Self::Files, word)),
            "/model " => Some((Self::Models, word)),
            "/effort " => Some((Self::Efforts, word)),
            "/sandbox " => Some((Self::Sandboxes, word)),
            _ => Some((Self::Files, word.strip_prefix('@')?)),
        }
    }

    /// This may be slow.
    pub fn load(self, paths: &Paths, workspace: Option<&Path>) -> Result<Vec<Choice>> {
        let plain = |values: &[&str]| values.iter().map(|value| (value.to_string(), String::new())).collect();
        Ok(match self {
            Self::Commands => commands::choices(),
            Self::Files => {
                let files = workspace
                    .map(|workspace| connection::query(paths, &WorkspaceFiles { workspace: workspace.into() }));
                files.transpose()?.into_iter().flatten().map(|path| (path, String::new())).collect()
            }
            Self::Conversations => completions::conversations(paths)?,
            Self::Models => completions::models(paths)?,
            Self::Efforts => plain(&EFFORTS),
            Self::Sandboxes => plain(&["read-only", "workspace", "off"]),
            Self::History => Vec::new(),
        })
    }
}

impl Menu {
    pub fn search(&mut self, query: Option<(Source, &str)>) {
        let query = query.map(|(source, typed)| (source, typed.to_owned()));
        if query != self.query {
            self.query = query;
            self.rank();
        }
    }

    pub fn fill(&mut self, source: Source, choices: Vec<Choice>) {
        self.loaded.insert(source, Some(choices));
        if self.query.as_ref().is_some_and(|(wanted, _)| *wanted == source) {
            self.rank();
        }
    }

    /// Its source, the text that it replaces, and its value.
    pub fn selection(&self) -> Option<(Source, &str, &str)> {
        let (source, typed) = self.query.as_ref()?;
        Some((*source, typed, &self.matches.get(self.selected)?.0))
    }

    pub fn move_by(&mut self, step: isize) {
        self.selected = (self.selected as isize + step).rem_euclid(self.matches.len().max(1) as isize) as usize;
    }

    pub fn rows(&self) -> Vec<Line> {
        let shown = self.matches.iter().enumerate().skip((self.selected + 1).saturating_sub(SHOWN)).take(SHOWN);
        let value = |number, value: &str| match number == self.selected {
            true => Line::new(Look::CYAN, "▸ ").with(Look::CYAN.and(Look::BOLD), value),
            false => Line::default().padded_to(2).with(Look::PLAIN, value),
        };
        let rows: Vec<_> = shown.map(|(number, (text, about))| (value(number, text), about)).collect();
        let width = rows.iter().map(|(value, _)| value.width()).max().unwrap_or(0) + 2;
        rows.into_iter().map(|(value, about)| value.padded_to(width).with(Look::DIM, about).trimmed()).collect()
    }

    fn rank(&mut self) {
        (self.selected, self.matches) = (0, Vec::new());
        let Some((source, typed)) = &self.query else { return };
        let Some(Some(choices)) = self.loaded.get(source) else { return };
        let typed = typed.to_lowercase();
        let mut ranked: Vec<_> =
            choices.iter().filter_map(|choice| Some((rank(*source, choice, &typed)?, choice))).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        self.matches = ranked.into_iter().take(MAX_MATCHES).map(|(_, choice)| choice.clone()).collect();
    }
}

/// Lower is better. Those of one rank stay in their order.
fn rank(source: Source, (value, about): &Choice, typed: &str) -> Option<u8> {
    let value = value.to_lowercase();
    let name = value.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let mut letters = value.chars();
    match source {
        Source::History => value.contains(typed).then_some(0),
        _ if value == typed => Some(0),
        _ if value.starts_with(typed) || name.starts_with(typed) => Some(1),
        _ if value.contains(typed) => Some(2),
        Source::Conversations => about.to_lowercase().contains(typed).then_some(3),
        Source::Files => typed.chars().all(|wanted| letters.any(|letter| letter == wanted)).then_some(3),
        _ => None,
    }
}
