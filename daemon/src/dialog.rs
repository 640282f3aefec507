//! Talking to whoever signs in. The daemon leads, so every client gets the same logins.

use agentd_protocol::{
    method::{LoginAnswer, LoginStep},
    rpc::{self, RpcError},
};
use reqwest::Url;
use tokio::sync::{mpsc, watch};

pub struct Dialog {
    /// Without a person, a choice takes its default or fails.
    pub is_person: bool,
    pub lines: mpsc::Sender<Vec<u8>>,
    pub answers: watch::Receiver<Option<LoginAnswer>>,
}

impl Dialog {
    pub async fn say(&self, text: impl Into<String>) {
        self.send(&LoginStep::Say { text: text.into() }).await;
    }

    pub async fn open(&self, url: &Url) {
        self.send(&LoginStep::Open { url: url.to_string() }).await;
    }

    pub async fn progress(&self, label: &str, done_bytes: u64, total_bytes: u64) {
        self.send(&LoginStep::Progress { label: label.to_owned(), done_bytes, total_bytes }).await;
    }

    /// A line, which a script may give too. `None` at the end of its input.
    pub async fn read(&self, question: &str) -> Option<String> {
        self.answer_to(question, &[], false).await
    }

    /// A line from a person. `instead` tells a script what to do.
    pub async fn ask(&self, question: &str, instead: &str) -> Result<String, RpcError> {
        self.ask_person(question, &[], false, instead).await
    }

    pub async fn ask_secret(&self, question: &str, instead: &str) -> Result<String, RpcError> {
        self.ask_person(question, &[], true, instead).await
    }

    /// The number of a choice, or whatever else the person types.
    pub async fn suggest(
        &self,
        question: &str,
        choices: &[String],
        instead: &str,
    ) -> Result<Result<usize, String>, RpcError> {
        let answer = self.ask_person(question, choices, false, instead).await?;
        let by_number =
            answer.parse().ok().filter(|number| (1..=choices.len()).contains(number)).map(|number: usize| number - 1);
        let by_name = || choices.iter().position(|choice| choice.split_whitespace().next() == Some(&answer));
        Ok(by_number.or_else(by_name).ok_or(answer))
    }

    /// One of the choices, by its number or first word. Enter takes `default`, if there is one.
    pub async fn choose(
        &self,
        question: &str,
        choices: &[String],
        default: Option<usize>,
        instead: &str,
    ) -> Result<usize, RpcError> {
        let question = default.map_or_else(|| question.to_owned(), |default| format!("{question} [{}]", default + 1));
        loop {
            match (self.suggest(&question, choices, instead).await?, default) {
                (Ok(index), _) => return Ok(index),
                (Err(answer), Some(default)) if answer.is_empty() => return Ok(default),
                _ => self.say(format!("Type a number from 1 to {}.", choices.len())).await,
            }
        }
    }

    /// Enter means yes. Nobody at all means `unattended`.
    pub async fn confirm(&self, question: &str, unattended: bool) -> bool {
        if !self.is_person {
            return unattended;
        }
        let answer = self.read(&format!("{question} [Y/n]")).await;
        answer.is_some_and(|answer| ["", "y", "yes"].contains(&answer.to_lowercase().as_str()))
    }

    async fn ask_person(
        &self,
        question: &str,
        choices: &[String],
        is_secret: bool,
        instead: &str,
    ) -> Result<String, RpcError> {
        let answer = if self.is_person { self.answer_to(question, choices, is_secret).await } else { None };
        answer.ok_or_else(|| RpcError::invalid(instead))
    }

    async fn answer_to(&self, question: &str, choices: &[String], is_secret: bool) -> Option<String> {
        let id = fastrand::u64(..1 << 53);
        self.send(&LoginStep::Ask { id, question: question.to_owned(), choices: choices.to_vec(), is_secret }).await;
        let mut answers = self.answers.clone();
        let answer = answers.wait_for(|answer| answer.as_ref().is_some_and(|answer| answer.id == id)).await.ok()?;
        Some(answer.as_ref()?.text.as_ref()?.trim().to_owned())
    }

    async fn send(&self, step: &LoginStep) {
        // A client that has gone ends the login by itself.
        let _ = self.lines.send(rpc::call(None, LoginStep::NOTIFICATION, step).unwrap_or_default()).await;
    }
}
