//! A scorecard of how well a model holds the agent loop. Code checks every criterion; no model judges.

mod access;
mod memory;
mod tasks;

use std::sync::Arc;

use agentd_protocol::{
    entry::{Reply, Usage},
    method::{Criterion, Probe, Score, Scorecard, Verdict},
    prompt::Options,
};
use anyhow::{Result, ensure};

use crate::{
    config::Config,
    conversation::{Registry, Services, guest::Guest},
    provider::{Model, Prompt, Purpose},
};

pub const MAX_STEPS: u32 = 200;

/// The largest context that the memory test builds.
const MAX_CONTEXT_TOKENS: u64 = 12_000;

pub struct Prober<'a> {
    pub registry: &'a Arc<Registry>,
    pub services: &'a Services,
    pub config: Arc<Config>,
    pub request: &'a Probe,
    /// Hears each criterion as it begins.
    pub progress: &'a (dyn Fn(Criterion) + Sync),
}

/// One model's examination.
struct Exam<'a> {
    prober: &'a Prober<'a>,
    model: Arc<Model>,
    window: u64,
    card: Scorecard,
}

/// No request starts once a model has used this many tokens.
pub fn budget(steps: u32) -> u64 {
    let steps = u64::from(steps);
    let (filter, memory, trials) = (8000, 4 * MAX_CONTEXT_TOKENS, 20_000);
    filter + memory + trials + 600 * steps + 50 * steps * steps
}

impl Prober<'_> {
    pub async fn run(&self) -> Scorecard {
        let card = Scorecard { model: self.request.model.clone(), ..Scorecard::default() };
        let model = match self.connect().await {
            Ok(model) => Arc::new(model),
            Err(error) => {
                return skip_the_rest(Scorecard { scores: vec![score(Criterion::Login, Err(error))], ..card });
            }
        };
        self.services.windows.discover(&model).await;
        let mut exam = Exam { prober: self, window: self.services.windows.get(&model), model, card };
        match exam.ask(&access::greeting()).await {
            Ok(_) => exam.examine().await,
            Err(error) => exam.card.scores.push(score(Criterion::Login, Err(error))),
        }
        skip_the_rest(exam.card)
    }

    async fn connect(&self) -> Result<Model> {
        self.services.models.connect(&self.config, &self.request.model, &self.request.env).await
    }
}

impl Exam<'_> {
    async fn examine(&mut self) {
        let progress = self.prober.progress;
        progress(Criterion::Filter);
        let filter = score(Criterion::Filter, self.filter().await);
        progress(Criterion::Memory);
        let memory = score(Criterion::Memory, self.memory().await);
        progress(Criterion::Tools);
        let [calls, rules] = self.tasks().await;
        // Last, since a refresh that fails can end the login.
        progress(Criterion::Login);
        let login = score(Criterion::Login, self.refresh().await);
        self.card.scores = vec![login, filter, memory, calls, rules];
    }

    async fn ask(&mut self, prompt: &Prompt) -> Result<Reply> {
        let prompt = self.guest(self.model.clone(), prompt.clone())?.prompt;
        let reply = self.model.ask(&prompt, Purpose::Step, &mut ()).await?;
        self.card.usage += reply.usage.unwrap_or_default();
        Ok(reply)
    }

    /// Every request passes through here, so that none starts past the budget and no reply runs away.
    fn guest(&self, model: Arc<Model>, mut prompt: Prompt) -> Result<Guest> {
        let Usage { input_tokens, output_tokens, .. } = self.card.usage;
        ensure!(input_tokens + output_tokens < budget(self.prober.request.steps), "the token budget is spent");
        prompt.options = Options { max_output_tokens: Some((self.window / 16).min(4000)), ..Options::default() }.into();
        prompt.cache_key = "probe".into();
        Ok(Guest {
            registry: self.prober.registry.clone(),
            config: self.prober.config.clone(),
            model,
            prompt,
            threshold: None,
        })
    }
}

/// From whether a criterion holds, and the figures behind that.
fn score(criterion: Criterion, result: Result<(bool, String)>) -> Score {
    let (holds, detail) = result.unwrap_or_else(|error| (false, format!("{error:#}")));
    Score { criterion, verdict: if holds { Verdict::Pass } else { Verdict::Fail }, detail }
}

fn skip_the_rest(mut card: Scorecard) -> Scorecard {
    let rest = Criterion::ALL[card.scores.len()..].iter();
    card.scores.extend(rest.map(|criterion| Score {
        criterion: *criterion,
        verdict: Verdict::Skipped,
        detail: "the model was not reached".into(),
    }));
    card
}

/// New for each run, so that no model can know or guess it.
fn code() -> String {
    format!("{}{}{}", fastrand::uppercase(), fastrand::uppercase(), fastrand::u32(1000..10_000))
}
