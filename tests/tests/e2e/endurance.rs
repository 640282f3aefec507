//! Crashes at random moments, a provider that keeps failing, and input that nobody would write.
//!
//! These are the short forms. `contrib/endure` runs the long ones.

mod damage;
mod fuzz;
mod kills;
mod limits;
mod soak;

use agentd_tests::*;

#[track_caller]
fn assert_no_panic(world: &World) {
    let log = world.ctl(&["daemon", "logs"]).run().ok();
    assert_eq!(log.lines().find(|line| line.contains("panicked")), None);
}
