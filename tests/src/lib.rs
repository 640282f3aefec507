//! What the tests and the benchmark share: the real binaries in a scratch home, and a scripted provider.

pub mod chance;
pub mod gateway;
pub mod mock;
mod process;
mod world;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use self::{
    mock::{Api, Gate, Http, Mock, Reply, Request, query_of, visit},
    process::{Finished, Run, Running, memory_mib, processes_matching},
    world::{Socket, World, program},
};

/// How long anything may take before its test fails rather than hangs.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits for something that gives no event, such as the end of a process that is not our child.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: impl AsRef<str>) {
    let (text, part) = (text.as_ref(), part.as_ref());
    assert!(text.contains(part), "{part:?} is not in:\n{}", &text[..text.floor_char_boundary(6000)]);
}

#[track_caller]
pub fn assert_lacks(text: impl AsRef<str>, part: impl AsRef<str>) {
    let (text, part) = (text.as_ref(), part.as_ref());
    assert!(!text.contains(part), "{part:?} is in:\n{}", &text[..text.floor_char_boundary(6000)]);
}
