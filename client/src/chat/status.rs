//! The line under the message: the model, how full its window is, and where the chat works.

use std::path::{Path, PathBuf};

use agentd_protocol::{
    entry::{Body, Reply, SandboxMode},
    method::{Submit, Window, WindowOf},
    paths::Paths,
};

use crate::{
    connection,
    view::{self, Line, Look},
};

#[derive(Default)]
pub struct Status {
    /// Of the last turn.
    model: Option<String>,
    workspace: Option<PathBuf>,
    window: Option<Window>,
    /// A turn may have taught the daemon the window's real size.
    is_window_current: bool,
    pub tokens: Option<u64>,
    /// The last reply's count no longer holds.
    pub needs_count: bool,
}

impl Status {
    pub fn observe(&mut self, body: &Body) {
        match body {
            Body::TurnStarted(spec) => {
                (self.model, self.workspace) = (Some(spec.model.clone()), spec.workspace.clone());
                self.forget_window();
            }
            Body::Reply(reply) if let Some(usage) = reply.usage => {
                self.is_window_current &= self.tokens.is_some();
                (self.tokens, self.needs_count) = (Some(usage.input_tokens.saturating_add(usage.output_tokens)), false);
            }
            Body::Reply(Reply { cut: None, .. }) | Body::Compaction(_) | Body::Stubs { .. } => self.needs_count = true,
            _ => {}
        }
    }

    pub fn forget_window(&mut self) {
        self.is_window_current = false;
    }

    pub fn refresh(&mut self, paths: &Paths, next: &Submit) {
        if !std::mem::replace(&mut self.is_window_current, true) {
            let model = next.model.clone().or_else(|| self.model.clone());
            self.window = connection::query(paths, &WindowOf { model }).ok();
        }
    }

    pub fn model(&self) -> &str {
        self.window.as_ref().map(|window| &window.model).or(self.model.as_ref()).map_or("no model", String::as_str)
    }

    /// Where the next turn will work.
    pub fn workspace<'a>(&'a self, next: &'a Submit) -> Option<&'a Path> {
        next.workspace.as_deref().or(self.workspace.as_deref()).or(next.cwd.as_deref())
    }

    /// The most important first, since a narrow terminal cuts the end.
    pub fn line(&self, next: &Submit, name: Option<&str>, work: impl Iterator<Item = Line>) -> Line {
        let dim = |text: &str| Line::new(Look::DIM, text);
        let meter = self.tokens.zip(self.window.as_ref()).map(|(tokens, window)| {
            let percent = tokens.saturating_mul(100).div_ceil(window.tokens.max(1)).min(100) as usize;
            dim("context ").then(&view::meter(if percent < 75 { Look::GREEN } else { Look::YELLOW }, percent))
        });
        let sandbox = next.sandbox.map(|mode| {
            Line::new(if mode == SandboxMode::Off { Look::RED } else { Look::DIM }, &format!("sandbox {mode}"))
        });
        let parts = [Some(dim(self.model())), next.terms.effort.as_deref().map(dim), sandbox, meter];
        let parts = parts.into_iter().flatten().chain(work).chain(name.map(dim));
        parts.fold(Line::default(), |line, part| {
            let separator = if line.is_empty() { "  " } else { " · " };
            line.with(Look::DIM, separator).then(&part)
        })
    }
}
