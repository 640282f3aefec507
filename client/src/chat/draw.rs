//! The chat's own rows, below the transcript.

use std::io;

use super::{Chat, input::MenuMode};
use crate::view::{self, Line, Live, Look};

impl Chat<'_> {
    pub(super) fn draw(&mut self) -> io::Result<()> {
        let choices = self.approvals.rows(self.editor.text());
        let is_asked = !choices.is_empty();
        let activity = self.transcript.activity();
        let placeholder = match () {
            () if self.menu_mode == MenuMode::SearchingHistory => "Search earlier messages",
            () if is_asked => "Type a letter or choose with ↑ ↓, then Enter",
            () if activity.is_some() => "Type to steer it",
            () => "Ask anything",
        };

        // Nothing comes between a question and its answers.
        let mut rows = if is_asked { choices } else { self.transcript.live() };
        if let Some(activity) = activity.filter(|_| !is_asked) {
            rows.extend([Line::default(), activity.with(Look::DIM, " · Esc cancels")]);
        }
        rows.push(Line::default());
        let editor = self.editor.draw(placeholder, view::size().1 / 2);
        let cursor = (rows.len() + editor.cursor.0, editor.cursor.1);
        rows.extend(editor.rows);
        match self.menu.rows() {
            menu if !menu.is_empty() => rows.extend(menu),
            _ if self.warns_of_leaving => rows.push(Line::new(Look::YELLOW, "  Ctrl-C again leaves")),
            _ => rows.push(self.status.line(&self.next, self.name().ok().as_deref(), self.transcript.work())),
        }
        self.screen.draw(&self.transcript.take_finished(), Live { rows, cursor })
    }

    /// Leaves the cursor below the transcript, for whoever prints next.
    pub(super) fn erase_live_rows(&mut self) -> io::Result<()> {
        self.screen.draw(&self.transcript.take_finished(), Live::default())
    }

    pub(super) fn greet(&mut self) {
        let folder = self.status.workspace(&self.next).map(|folder| {
            let in_home = self.paths.user_home.as_ref().and_then(|home| folder.strip_prefix(home).ok());
            in_home.map_or_else(|| folder.display().to_string(), |folder| format!("~/{}", folder.display()))
        });
        let title = Line::new(Look::BOLD, "agentd").with(Look::DIM, concat!(" ", env!("CARGO_PKG_VERSION"), "  "));
        let hints = Line::new(Look::DIM, "/ for commands · @ for files · /help for keys");
        self.transcript.block([title.with(Look::PLAIN, &folder.unwrap_or_default()), hints]);
    }
}
