use agentd_protocol::{entry::Seq, method::Pins, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{connection::Connection, terminal};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// The rule to add. Without it, the pins are listed
    rule: Vec<String>,
    /// Remove the pin with this number
    #[arg(long, value_name = "N")]
    remove: Option<Seq>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, Arguments { name, rule, remove, json }: Arguments) -> Result<()> {
    let add = (!rule.is_empty()).then(|| rule.join(" "));
    let pins = Connection::open(paths)?.call(&Pins { conversation: name, add, remove })?;
    if json {
        return terminal::print_json(&pins);
    }
    if pins.is_empty() {
        terminal::note("there are no pins");
        return Ok(());
    }
    Ok(terminal::print_table(["PIN", "RULE"], pins.into_iter().map(|pin| [pin.seq.to_string(), pin.text]))?)
}
