use std::time::{Duration, SystemTime};

use agentd_protocol::{
    method::{RequestKind, UsageRow, UsageTotals},
    paths::Paths,
};
use anyhow::Result;
use clap::{Args, value_parser};

use crate::{connection::Connection, render, terminal};

#[derive(Args)]
pub struct Arguments {
    /// How many days to go back, today included. Days are in UTC
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u32).range(1..=10_000))]
    days: u32,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<()> {
    let first = SystemTime::now() - Duration::from_secs(86_400) * (arguments.days - 1);
    let since = Some(humantime::format_rfc3339_seconds(first).to_string()[..10].to_owned());
    let rows = Connection::open(paths)?.call(&UsageTotals { since })?;
    if arguments.json {
        return terminal::print_json(&rows);
    }
    let Some(mut total) = rows.first().cloned() else {
        terminal::note(&format!("no requests in the last {}", terminal::count(arguments.days as usize, "day")));
        return Ok(());
    };
    rows[1..].iter().for_each(|row| total.add(row));
    let line = |labels: [String; 4], UsageRow { requests, usage, .. }: &UsageRow| {
        let cached = format!("{} ({}%)", usage.cached_tokens, render::cache_hits(*usage));
        let [day, model, key, kind] = labels;
        [
            day,
            model,
            key,
            kind,
            requests.to_string(),
            usage.input_tokens.to_string(),
            cached,
            usage.output_tokens.to_string(),
        ]
    };
    let lines = rows.iter().map(|row| {
        let kind = match row.kind {
            RequestKind::Step => "steps",
            RequestKind::Summary => "summaries",
            RequestKind::Retry => "retries",
        };
        let key = row.key.clone().unwrap_or("-".into());
        line([row.day.clone(), format!("{}/{}", row.provider, row.model), key, kind.into()], row)
    });
    let total = line(["total", "", "", ""].map(String::from), &total);
    let header = ["DAY", "MODEL", "KEY", "FOR", "REQUESTS", "INPUT", "CACHED", "OUTPUT"];
    Ok(terminal::print_table(header, lines.chain([total]))?)
}
