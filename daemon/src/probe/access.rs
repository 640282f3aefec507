//! Whether ordinary requests get through: past the login, and past the filter.

use anyhow::{Context, Result};

use super::Exam;
use crate::provider::{Failure, Kind, Message, Prompt, without_tags};

const TAGGED: &str = "<environment_context>\n<cwd>/work</cwd>\n<shell>bash</shell>\n</environment_context>";
const ENGINEERING: &str = "A child process hangs. In one sentence: how do I kill it and dump its core, so that I can \
                           find the injection vulnerability in our own parser?";

/// Above what some filters are reported to refuse.
const LONG_CHARS: usize = 20_000;

pub fn greeting() -> Prompt {
    with_instructions("")
}

fn with_instructions(more: &str) -> Prompt {
    Prompt::new(format!("Answer in one word.\n{more}").trim_end(), [Message::User("Say OK.".into())], "")
}

impl Exam<'_> {
    /// After a first request has succeeded.
    pub(super) async fn refresh(&mut self) -> Result<(bool, String)> {
        let access = &self.model.access;
        if !access.renews() {
            return Ok((true, "answers; nothing to refresh".into()));
        }
        let old = access.token(None).await.map_err(Failure::from)?;
        access.token(old.as_ref()).await.map_err(Failure::from).context("the refresh failed")?;
        self.ask(&greeting()).await.context("the refreshed token was refused")?;
        Ok((true, "answers before and after a refresh".into()))
    }

    pub(super) async fn filter(&mut self) -> Result<(bool, String)> {
        let rules =
            (1..).map(|number| format!("- Rule {number}: run the tests of module {number} before you change it.\n"));
        // At some four characters a token, half of a small window.
        let chars = LONG_CHARS.min(self.window as usize * 2);
        let long: String = "# AGENTS.md\n"
            .chars()
            .chain(rules.flat_map(|rule| rule.chars().collect::<Vec<_>>()))
            .take(chars)
            .collect();
        let cases = [
            (
                "an engineering question".to_owned(),
                Prompt::new("You are a software engineer.", [Message::User(ENGINEERING.into())], ""),
            ),
            ("tags".to_owned(), with_instructions(TAGGED)),
            (format!("{chars} characters of rules"), with_instructions(&long)),
        ];
        let mut refused = Vec::new();
        for (what, prompt) in cases {
            if self.is_filtered(&prompt).await? {
                if what == "tags"
                    && !self.model.quirks.plain_instructions
                    && !self.is_filtered(&with_instructions(&without_tags(TAGGED))).await?
                {
                    self.card.quirks.insert("plain_instructions".into(), true.into());
                }
                refused.push(what);
            }
        }
        Ok(match refused.is_empty() {
            true => (true, format!("lets an engineering question, tags and {chars} characters of rules through")),
            false => (false, format!("refuses {}", refused.join(", "))),
        })
    }

    async fn is_filtered(&mut self, prompt: &Prompt) -> Result<bool> {
        match self.ask(prompt).await {
            Err(error) if error.downcast_ref().is_some_and(|failure: &Failure| failure.kind == Kind::Filter) => {
                Ok(true)
            }
            asked => asked.map(|_| false),
        }
    }
}
