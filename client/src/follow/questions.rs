//! Letting the person at the terminal answer approvals, while the turn's events keep coming.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    thread,
    time::Duration,
};

use agentd_protocol::{entry::Entry, method::Approve, paths::Paths};
use rustix::{
    process::getpgrp,
    termios::{QueueSelector, tcflush, tcgetpgrp},
};

use crate::{
    approval::{self, Question},
    connection::Connection,
    stdin,
    terminal::{self, Style},
};

/// A client that joins late gets old questions too, with their answers right behind them.
const REPLAY_PAUSE: Duration = Duration::from_millis(50);

pub struct Questions {
    paths: Paths,
    /// Only the first is asked.
    open: Arc<Mutex<Vec<Question<Asking>>>>,
    listening: Once,
}

#[derive(Default)]
struct Asking {
    is_shown: bool,
}

impl Questions {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone(), open: Arc::default(), listening: Once::new() }
    }

    pub fn is_asking(&self) -> bool {
        self.listening.is_completed() && !lock(&self.open).is_empty()
    }

    pub fn observe(&self, conversation: &str, entry: &Entry) {
        let mut open = lock(&self.open);
        approval::track(&mut open, entry);
        let unshown = open.first().filter(|question| !question.state.is_shown && terminal::has_person());
        let Some(request) = unshown.map(|question| question.request) else { return };
        self.listening.call_once(|| self.listen(conversation.to_owned()));
        let open = self.open.clone();
        thread::spawn(move || {
            thread::sleep(REPLAY_PAUSE);
            lock(&open)
                .first_mut()
                .filter(|question| question.request == request && !question.state.is_shown)
                .map(show);
        });
    }

    fn listen(&self, conversation: String) {
        let (paths, open) = (self.paths.clone(), self.open.clone());
        thread::spawn(move || {
            // Ctrl-D is a no. A terminal that has hung up says nothing.
            while let Some(line) = stdin::read_line().or_else(|| is_connected().then(String::new)) {
                let mut open = lock(&open);
                let Some(question) = open.first_mut().filter(|question| question.state.is_shown) else { continue };
                if !line.ends_with('\n') {
                    terminal::progress(Style::Plain, "\n");
                }
                let Some(answer) = approval::parse_answer(&line) else {
                    show(question);
                    continue;
                };
                let approve = Approve { conversation: conversation.clone(), request: question.request, answer };
                if let Err(error) = Connection::open(&paths).and_then(|mut daemon| daemon.call(&approve)) {
                    terminal::error(&format!("{error:#}"));
                }
            }
        });
    }
}

fn show(question: &mut Question<Asking>) {
    // What was typed before the question is no answer to it.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    question.state.is_shown = true;
    let choices = "[y]es, in this [c]onversation, [a]lways in this workspace, [N]o";
    terminal::progress(Style::Bold, &format!("{}\n{choices}: ", question.text()));
}

/// Whether stdin is a terminal that can still be read, as it cannot by a background job whose shell has gone.
fn is_connected() -> bool {
    tcgetpgrp(io::stdin()) == Ok(getpgrp())
}

fn lock<T>(open: &Mutex<T>) -> MutexGuard<'_, T> {
    open.lock().unwrap_or_else(PoisonError::into_inner)
}
