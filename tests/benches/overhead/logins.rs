//! Handing out a token.

use agentd_tests::*;

use crate::{report_times, time, world};

pub fn run() {
    let mock = Mock::answering("OK").lax();
    let world = world(&mock, "auth = { kind = \"command\", command = [\"echo\", \"a-token-that-is-renewed\"] }");
    time(&mut world.ctl(&["login", "mock"]));
    let repeat = |arguments: &[&str]| (0..300).map(|_| time(&mut world.ctl(arguments))).collect::<Vec<_>>();
    report_times("Warm token", &repeat(&["token", "mock"]));
    report_times("Warm send with that login", &repeat(&["send", "hi"]));
}
