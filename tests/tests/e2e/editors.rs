//! Editors and other programs on the socket: ACP, the two plugins, and the protocol as it is documented.

mod acp;
mod acpx;
mod editor;
mod nvim;
mod protocol;
mod vscode;

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use agentd_tests::*;
use serde_json::json;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// A script that drives or checks a peer.
fn script(name: &str) -> PathBuf {
    in_repository("tests/tests/e2e/editors").join(name)
}

/// Where `contrib/peers/editors.sh` has installed something.
fn installed(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set: run contrib/check --real")).into()
}

/// A program that finds `agentctl` on its `PATH`.
fn beside_agentctl(world: &World, name: impl AsRef<Path>) -> Command {
    let mut command = world.command(name);
    command.env("PATH", format!("{}:/usr/bin:/bin", program("").display()));
    command
}

fn node(world: &World, script: PathBuf) -> Command {
    let mut command = beside_agentctl(world, installed("AGENTD_TEST_NODE"));
    command.arg(script).env("NODE_PATH", installed("AGENTD_TEST_NODE_MODULES"));
    command
}

/// A call that needs an approval.
fn outside(command: &str) -> Reply {
    Reply::call("shell", json!({"command": command, "outside_sandbox": true}))
}

fn edit(path: &str, old: &str, new: &str) -> Reply {
    Reply::call("edit", json!({"edits": [{"path": path, "old": old, "new": new}]}))
}

/// It prints `waiting`, and ends once the workspace has a file `go`.
const WAIT_FOR_GO: &str = "echo wait''ing; until [ -e go ]; do sleep 0.02; done";
