//! Ubuntu 24.04 and later let only programs with an AppArmor profile create user namespaces.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

use crate::{
    stdin,
    terminal::{self, Style},
};

pub const PROFILE: &str = include_str!("agentd-bwrap.apparmor");
pub const CAUSE: &str = "AppArmor keeps bubblewrap from creating the user namespace that the sandbox needs";

/// The parser reads the profile before it is put in place, so one that it refuses is never installed.
const INSTALL: &str = r#"p=$(cat) && echo "$p" | apparmor_parser -r && echo "$p" >/etc/apparmor.d/agentd-bwrap"#;

pub fn restricts_namespaces() -> bool {
    fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").is_ok_and(|value| value.trim() == "1")
}

pub fn command_line() -> String {
    format!("agentctl doctor --apparmor-profile | sudo sh -c '{INSTALL}'")
}

/// Asks a person, and returns whether the profile is installed.
pub fn offer() -> Result<bool> {
    if !terminal::has_person() {
        return Ok(false);
    }
    terminal::progress(
        Style::Plain,
        &format!("{CAUSE}. This profile allows it, for any program that runs bwrap:\n\n{PROFILE}\n"),
    );
    terminal::progress(Style::Bold, "Install it with sudo? [y/N]: ");
    if !stdin::read_line().is_some_and(|answer| ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())) {
        return Ok(false);
    }
    let mut sudo =
        Command::new("sudo").args(["sh", "-c", INSTALL]).stdin(Stdio::piped()).spawn().context("cannot run sudo")?;
    // A sudo that refuses says so itself.
    let _ = sudo.stdin.take().map(|mut stdin| stdin.write_all(PROFILE.as_bytes()));
    Ok(sudo.wait()?.success())
}
