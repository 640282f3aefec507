use std::iter;

use agentd_protocol::{
    method::{Criterion, Probe, ProbeBudget, Scorecard, Verdict},
    paths::Paths,
};
use anyhow::Result;
use clap::Args;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use crate::{
    connection::{self, Connection},
    terminal,
};

const LEVELS: [char; 4] = ['▁', '▃', '▆', '█'];

#[derive(Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "PROVIDER/MODEL")]
    models: Vec<String>,
    /// The length of the longest task
    #[arg(long, value_name = "N", default_value_t = 12)]
    steps: u32,
    /// Print a JSON array, with a scorecard for each model
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { models, steps, json }: Arguments) -> Result<()> {
    let mut daemon = Connection::open(paths)?;
    let tokens = daemon.call(&ProbeBudget { models: models.clone(), steps })?;
    terminal::note(&format!("the budget is {tokens} tokens for each model; Ctrl-C stops the probe"));
    let mut cards = Vec::new();
    for model in models {
        daemon.send(&Probe { model: model.clone(), steps, env: connection::environment() })?;
        cards.push(loop {
            let message = daemon.receive()?;
            if message.id == Some(daemon.last_id()) {
                break connection::result_of::<Probe>(message)?;
            }
            let begun: Value = serde_json::from_str(connection::params(&message))?;
            terminal::note(&format!("{model}: testing {}", begun["criterion"].as_str().unwrap_or_default()));
        });
    }
    if json {
        terminal::print_json(&cards)?;
    } else {
        terminal::print(&terminal::harmless(
            &iter::once(side_by_side(&cards)).chain(cards.iter().map(details)).collect::<String>(),
        ))?;
    }
    Ok(())
}

fn side_by_side(cards: &[Scorecard]) -> String {
    let row = |label: &str, cell: &dyn Fn(&Scorecard) -> String| {
        let cells =
            cards.iter().map(|card| format!("{:1$}", cell(card), card.model.width().max(card.curve.len()).max(7) + 2));
        format!("{label:14}{}", cells.collect::<String>()).trim_end().to_owned() + "\n"
    };
    let verdicts = Criterion::ALL.iter().enumerate().map(|(index, criterion)| {
        row(&criterion.to_string(), &|card| match card.scores[index].verdict {
            Verdict::Pass => "pass".into(),
            Verdict::Fail => "FAIL".into(),
            Verdict::Skipped => "-".into(),
        })
    });
    let curve = row("  by step", &|card| {
        card.curve.iter().map(|share| LEVELS[((share * 3.0).round() as usize).min(3)]).collect()
    });
    let tokens = row("tokens", &|card| (card.usage.input_tokens + card.usage.output_tokens).to_string());
    iter::once(row("", &|card| card.model.clone())).chain(verdicts).chain([curve, tokens]).collect()
}

fn details(card: &Scorecard) -> String {
    let mut text = format!("\n{}\n", card.model);
    text.extend(card.scores.iter().map(|score| format!("  {:14}{}\n", score.criterion.to_string(), score.detail)));
    let Some((provider, model)) = card.model.split_once('/').filter(|_| !card.quirks.is_empty()) else {
        return text + "  No change to its quirks is recommended.\n";
    };
    let heading = if card.is_saved {
        "Recommended, of which `tools` is now in config.toml"
    } else {
        "Recommended, for config.toml"
    };
    text += &format!("  {heading}:\n\n[providers.{}.models.{}.quirks]\n", Value::from(provider), Value::from(model));
    text.extend(card.quirks.iter().map(|(name, value)| format!("{name} = {value}\n")));
    text
}
