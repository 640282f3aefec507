//! What each key does.

use agentd_protocol::{
    approval::Answer,
    method::{Approve, Cancel, RecentPrompts},
};
use anyhow::Result;

use super::{Chat, Done, commands, keys::Key, menu::Source};
use crate::connection::{self, Connection};

/// The menu follows the message unless the user has said otherwise.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum MenuMode {
    #[default]
    Completing,
    Dismissed,
    SearchingHistory,
}

impl Chat<'_> {
    pub(super) fn press(&mut self, key: Key) -> Result<()> {
        let was_warned = std::mem::take(&mut self.warns_of_leaving);
        if self.menu_mode == MenuMode::Dismissed && !matches!(key, Key::Enter) {
            self.menu_mode = MenuMode::Completing;
        }
        let (has_menu, is_empty) = (self.menu.selection().is_some(), self.editor.text().is_empty());
        let is_asked = self.approvals.request().is_some();
        let step = if matches!(key, Key::Up | Key::Ctrl('p')) { -1 } else { 1 };
        match key {
            Key::Up | Key::Down | Key::Ctrl('p' | 'n' | 'r') if has_menu => self.menu.move_by(step),
            Key::Tab if has_menu => drop(self.complete()),
            Key::Enter if has_menu && !self.complete() => {}
            Key::Escape if has_menu || self.menu_mode == MenuMode::SearchingHistory => {
                self.menu_mode = MenuMode::Dismissed
            }

            Key::Up | Key::Down if is_asked && is_empty => self.approvals.move_by(step),
            Key::Escape if is_asked => self.answer(Answer::No)?,
            Key::Enter if let Some(answer) = self.approvals.answer(self.editor.text()) => {
                self.editor.set("");
                self.answer(answer)?;
            }

            Key::Enter if self.editor.before_cursor().ends_with('\\') => {
                [Key::Backspace, Key::NewLine].into_iter().for_each(|key| self.editor.press(key));
            }
            Key::Enter => self.enter_message()?,
            Key::Ctrl('c') if !is_empty => self.clear_message(),
            Key::Escape | Key::Ctrl('c') if let Some(turn) = self.own_turn.or(self.transcript.running_turn()) => {
                let request = Cancel { conversation: self.name()?, turn: Some(turn) };
                self.spawn(move |paths| connection::query(paths, &request).map(|_| Done::Nothing));
            }
            Key::Ctrl('c') => (self.is_leaving, self.warns_of_leaving) = (was_warned, true),
            Key::Ctrl('d') if is_empty => self.is_leaving = true,
            Key::Ctrl('o') => self.transcript.unfold(),
            Key::Ctrl('l') => self.screen.clear()?,
            Key::Ctrl('z') => self.erase_live_rows().and_then(|()| self.tty.suspend())?,
            Key::Ctrl('g') => {
                self.erase_live_rows()?;
                self.editor.set(&self.tty.edit(&self.editor.message())?);
            }
            Key::Ctrl('r') => {
                self.load_history()?;
                let newest_first = self.editor.history.iter().rev().map(|text| (text.clone(), String::new()));
                self.menu.fill(Source::History, newest_first.collect());
                self.menu_mode = MenuMode::SearchingHistory;
            }
            Key::Up | Key::Ctrl('p') => {
                self.load_history()?;
                self.editor.press(key);
            }
            key => self.editor.press(key),
        }
        self.update_menu();
        Ok(())
    }

    fn update_menu(&mut self) {
        let query = match self.menu_mode {
            MenuMode::SearchingHistory => Some((Source::History, self.editor.text())),
            // A menu would take the arrows that go through the history.
            MenuMode::Completing if !self.editor.is_recalling() => Source::of(self.editor.before_cursor()),
            _ => None,
        };
        self.menu.search(query);
        let Some((source, _)) = query.filter(|(source, _)| !self.menu.loaded.contains_key(source)) else { return };
        self.menu.loaded.insert(source, None);
        let workspace = self.status.workspace(&self.next).map(ToOwned::to_owned);
        self.spawn(move |paths| Ok(Done::Choices(source, source.load(paths, workspace.as_deref())?)));
    }

    /// Puts the selected choice into the message, and says whether Enter should go on to send it.
    fn complete(&mut self) -> bool {
        let Some((source, typed, value)) = self.menu.selection() else { return true };
        let end = self.editor.before_cursor().len();
        let (text, is_ready) = match source {
            Source::History => {
                self.editor.set(value);
                self.menu_mode = MenuMode::Dismissed;
                return false;
            }
            Source::Files if value.ends_with('/') => (value.to_owned(), typed == value),
            Source::Files if value.contains(' ') => (format!("\"{value}\" "), false),
            Source::Files => (format!("{value} "), typed == value),
            Source::Commands => (format!("{value} "), !commands::needs_argument(&value[1..])),
            // Nothing is deleted by a name that the user has not seen in full.
            _ => (value.to_owned(), typed == value || !self.editor.text().starts_with("/rm ")),
        };
        self.editor.replace(end - typed.len()..end, &text);
        is_ready
    }

    /// A message that cannot be sent stays in the editor.
    fn enter_message(&mut self) -> Result<()> {
        let message = self.editor.message();
        match commands::parse(&message).filter(|_| self.editor.text().starts_with('/')) {
            Some((name, "")) if commands::needs_argument(name) => {
                self.editor.set(&format!("/{name} "));
                return Ok(());
            }
            Some((name, argument)) => {
                self.clear_message();
                return self.command(name, argument);
            }
            None if message.trim().is_empty() => {}
            None => self.say(message.trim_end().to_owned())?,
        }
        self.clear_message();
        Ok(())
    }

    fn clear_message(&mut self) {
        self.editor.clear();
        self.menu_mode = MenuMode::Completing;
        self.menu = Default::default();
    }

    fn answer(&mut self, answer: Answer) -> Result<()> {
        let Some(request) = self.approvals.request() else { return Ok(()) };
        Connection::open(self.paths)?.call(&Approve { conversation: self.name()?, request, answer })?;
        self.approvals.settle(request);
        Ok(())
    }

    fn load_history(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_history, true) {
            let workspace = self.status.workspace(&self.next).map(ToOwned::to_owned);
            let mut earlier = connection::query(self.paths, &RecentPrompts { workspace })?;
            earlier.retain(|text| !self.editor.history.contains(text));
            self.editor.history.splice(..0, earlier);
        }
        Ok(())
    }
}
