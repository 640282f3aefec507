//! Showing the steps of a login, which the daemon leads, and passing back the answers.

use std::{
    env,
    io::{self, IsTerminal},
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Command, Stdio},
};

use agentd_protocol::{
    method::{LogIn, LoginAnswer, LoginStep},
    paths::Paths,
};
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    connection::{self, Connection},
    stdin,
    terminal::{self, Style},
};

const BAR: &str = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";

pub fn run(paths: &Paths, request: LogIn) -> Result<()> {
    let (mut daemon, has_browser) = (Connection::open(paths)?, request.has_browser);
    daemon.send(&LogIn { env: connection::environment(), ..request })?;
    let id = Some(daemon.last_id());
    let mut bar: Option<ProgressBar> = None;
    let mut open_question = None;
    loop {
        if let Some(id) = open_question
            && daemon.wait_beside(io::stdin().as_fd())?
        {
            open_question = None;
            answer(&mut daemon, id, stdin::read_line())?;
        }
        let message = daemon.receive()?;
        // The receipt for an answer may come after the next question, which it does not withdraw.
        if message.id != id && message.method.as_deref() != Some(LoginStep::NOTIFICATION) {
            continue;
        }
        if open_question.take().is_some() {
            terminal::progress(Style::Plain, "\n");
        }
        if message.id == id {
            return connection::result_of::<LogIn>(message).map(drop);
        }
        let step = serde_json::from_str(connection::params(&message));
        match step.context("a step of the login is unknown to this agentctl: upgrade it")? {
            LoginStep::Say { text } => terminal::progress(Style::Plain, &format!("{text}\n")),
            LoginStep::Open { url } => {
                terminal::progress(Style::Plain, &format!("Sign in at this address:\n\n  {url}\n\n"));
                if has_browser {
                    open_in_browser(&url);
                }
            }
            LoginStep::Progress { label, done_bytes, total_bytes } => {
                bar.get_or_insert_with(|| start_bar(&label, done_bytes, total_bytes)).set_position(done_bytes);
                bar.take_if(|_| done_bytes >= total_bytes);
            }
            LoginStep::Ask { id, question, choices, is_secret } => {
                for (number, choice) in (1..).zip(choices) {
                    terminal::progress(Style::Plain, &format!("{number:>3}  {}\n", choice.replace('\n', " ")));
                }
                terminal::progress(Style::Bold, &format!("{question}: "));
                match is_secret {
                    true => answer(&mut daemon, id, rpassword::read_password().ok())?,
                    false => open_question = Some(id),
                }
            }
        }
    }
}

fn answer(daemon: &mut Connection, id: u64, text: Option<String>) -> Result<()> {
    if text.is_none() || !io::stdin().is_terminal() {
        terminal::progress(Style::Plain, "\n");
    }
    daemon.send(&LoginAnswer { id, text })
}

/// Over SSH, a browser would open on the wrong machine.
pub fn has_browser() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_desktop = cfg!(target_os = "macos") || is_set("DISPLAY") || is_set("WAYLAND_DISPLAY");
    is_set("BROWSER") || (has_desktop && !is_set("SSH_CONNECTION"))
}

/// The address is printed too, so a failure needs no word.
fn open_in_browser(url: &str) {
    let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let program = env::var_os("BROWSER").filter(|program| !program.is_empty()).unwrap_or(opener.into());
    let mut command = Command::new(program);
    let _ = command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn();
}

fn start_bar(label: &str, done_bytes: u64, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(total_bytes)
        .with_style(style)
        .with_message(terminal::harmless(label))
        .with_position(done_bytes);
    bar.reset_eta();
    if bar.is_hidden() {
        terminal::note(&format!("downloading {label}"));
    }
    bar
}
