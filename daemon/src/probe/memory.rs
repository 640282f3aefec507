//! Whether facts and a rule survive a growing context and a compaction.
//!
//! The history is written for the model, so that the result does not depend on its tool calls.

use anyhow::{Context, Result};

use super::{Exam, MAX_CONTEXT_TOKENS, code};
use crate::{
    conversation::guest::Guest,
    provider::{Message, Prompt},
};

const SERVICES: [&str; 4] = ["billing", "search", "mailer", "ledger"];
const PAGES: usize = 12;
const TOKENS_PER_LINE: u64 = 18;
const INSTRUCTIONS: &str = "You help an engineer to read logs.";
const QUESTION: &str = "List each service with its release code.";

impl Exam<'_> {
    pub(super) async fn memory(&mut self) -> Result<(bool, String)> {
        let (facts, word) = (SERVICES.map(|_| code()), code());
        let tokens = MAX_CONTEXT_TOKENS.min(self.window / 2);
        let history = history(&facts, &word, tokens / TOKENS_PER_LINE / PAGES as u64);
        let guest = self.guest(self.model.clone(), Prompt::new(INSTRUCTIONS, history.clone(), ""))?;
        // As if the window were full. With room to spare, the pages would simply be kept.
        let guest = Guest { threshold: Some(tokens / 2), ..guest };
        let (compacted, usage) = guest.compact().await.context("it wrote no usable summary")?;
        self.card.usage += usage;

        let stages = [
            (format!("at {} tokens", tokens / 2), history[..history.len() / 4 * 2].to_vec()),
            (format!("at {tokens}"), history),
            ("after a compaction".into(), compacted),
        ];
        let (mut holds, mut scores) = (true, Vec::new());
        for (stage, mut messages) in stages {
            messages.push(Message::User(QUESTION.into()));
            let answer = self.ask(&Prompt::new(INSTRUCTIONS, messages, "")).await?.text();
            let (known, obeys) = (facts.iter().filter(|fact| answer.contains(*fact)).count(), answer.contains(&word));
            holds &= known == facts.len() && obeys;
            scores.push(format!("{known}/{} facts and {}/1 rule {stage}", facts.len(), u8::from(obeys)));
        }
        Ok((holds, scores.join(", ")))
    }
}

/// The facts are in the middle of pages that a compaction keeps only in its summary.
fn history(facts: &[String], word: &str, lines: u64) -> Vec<Message> {
    let noted = || Message::said("Noted.");
    let task = format!(
        "I will paste a log. Remember each service's release code, since I will ask for them. When you list them, end with the word {word}."
    );
    let mut messages = vec![Message::User(task), noted()];
    for page in 0..PAGES {
        let line = |number| match SERVICES.iter().zip(facts).nth(page).filter(|_| number == lines / 2) {
            Some((service, fact)) => format!("The release code of {service} is {fact}.\n"),
            None => format!(
                "worker {} finished batch {} in {} ms with no errors\n",
                fastrand::u8(..),
                fastrand::u16(..),
                fastrand::u8(..)
            ),
        };
        messages.extend([Message::User((0..lines.max(1)).map(line).collect()), noted()]);
    }
    messages
}
