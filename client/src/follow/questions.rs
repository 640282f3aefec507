//! Letting the person at the terminal answer approvals, while the turn's events keep coming.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError},
    thread,
    time::Duration,
};

use agentd_protocol::{
    approval::{Answer, Subject},
    entry::{Body, Entry, Seq},
    method::Approve,
    paths::Paths,
};
use rustix::termios::{QueueSelector, tcflush};

use crate::{
    connection::Connection,
    terminal::{self, Style},
};

/// A client that joins late gets old questions too, with their answers right behind them.
const REPLAY_PAUSE: Duration = Duration::from_millis(50);

pub struct Questions {
    paths: Paths,
    /// Oldest first. Only that one is asked.
    open: Arc<Mutex<VecDeque<Question>>>,
    listening: Once,
}

struct Question {
    conversation: String,
    request: Seq,
    subject: Subject,
    is_shown: bool,
}

impl Questions {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone(), open: Arc::default(), listening: Once::new() }
    }

    pub fn is_asking(&self) -> bool {
        !lock(&self.open).is_empty()
    }

    pub fn observe(&self, conversation: &str, entry: &Entry) {
        match &entry.body {
            Body::ApprovalRequested { subject } if terminal::has_person() => {
                let question = Question {
                    conversation: conversation.into(),
                    request: entry.seq,
                    subject: subject.clone(),
                    is_shown: false,
                };
                lock(&self.open).push_back(question);
                self.listening.call_once(|| self.listen());
            }
            Body::ApprovalAnswered { request, .. } => lock(&self.open).retain(|question| question.request != *request),
            Body::TurnRecovered => lock(&self.open).clear(),
            _ => return,
        }
        let open = self.open.clone();
        thread::spawn(move || {
            thread::sleep(REPLAY_PAUSE);
            lock(&open).front_mut().filter(|question| !question.is_shown).map(Question::show);
        });
    }

    fn listen(&self) {
        let (paths, open) = (self.paths.clone(), self.open.clone());
        thread::spawn(move || {
            for line in io::stdin().lines().map_while(Result::ok) {
                let mut open = lock(&open);
                let Some(question) = open.front_mut().filter(|question| question.is_shown) else { continue };
                let Some(answer) = parse_answer(&line) else {
                    question.show();
                    continue;
                };
                let approve =
                    Approve { conversation: question.conversation.clone(), request: question.request, answer };
                if let Err(error) = Connection::open(&paths).and_then(|mut daemon| daemon.call(&approve)) {
                    terminal::error(&format!("{error:#}"));
                }
            }
        });
    }
}

impl Question {
    fn show(&mut self) {
        // What was typed before the question is no answer to it.
        let _ = tcflush(io::stdin(), QueueSelector::IFlush);
        self.is_shown = true;
        let subject = on_one_line(&self.subject);
        let choices = "[y]es, in this [c]onversation, [a]lways in this workspace, [N]o";
        terminal::progress(Style::Bold, &format!("Allow it to {subject}?\n{choices}: "));
    }
}

/// So that no part of a command can be scrolled out of sight.
pub fn on_one_line(subject: &Subject) -> String {
    subject.to_string().replace('\n', "\\n").replace('\r', "\\r")
}

pub fn parse_answer(line: &str) -> Option<Answer> {
    match line.trim().to_lowercase().as_str() {
        "y" | "yes" => Some(Answer::Once),
        "c" | "conversation" => Some(Answer::Conversation),
        "a" | "always" => Some(Answer::Always),
        "" | "n" | "no" => Some(Answer::No),
        _ => None,
    }
}

fn lock(open: &Mutex<VecDeque<Question>>) -> MutexGuard<'_, VecDeque<Question>> {
    open.lock().unwrap_or_else(PoisonError::into_inner)
}
