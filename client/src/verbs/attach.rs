use std::process::ExitCode;

use agentd_protocol::{method::Follow, paths::Paths};
use anyhow::Result;
use clap::Args;

use crate::{
    follow::{Subject, follow},
    render::{self, Message},
};

#[derive(Args)]
pub struct Arguments {
    name: String,
    /// Print one JSON event a line; the last is turn_finished
    #[arg(long)]
    json: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<ExitCode> {
    let mut renderer = render::for_output(arguments.json, Some(arguments.name.clone()), Message::Shown);
    let subject = Follow { conversation: arguments.name.clone(), from: None };
    follow(paths, &Subject::Attach(&subject), &mut *renderer).inspect_err(|error| renderer.fail(error))
}
