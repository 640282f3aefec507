//! A conversation on a terminal, as `chat`, `send` and `attach` show it.

mod calls;
mod highlight;
mod markdown;
mod screen;
mod table;
mod text;
mod transcript;
mod turn;

use std::time::Duration;

pub use self::{
    highlight::diff_look,
    screen::{Live, Screen, is_capable, size},
    text::{Line, Look, breaks},
    transcript::Transcript,
    turn::TurnView,
};

/// How often a spinner moves.
pub const TICK: Duration = Duration::from_millis(100);

/// How often the screen is drawn while events come faster than they are shown.
pub const FRAME: Duration = Duration::from_millis(30);

const METER_CELLS: usize = 10;

pub fn meter(look: Look, percent: usize) -> Line {
    let filled = (percent * METER_CELLS).div_ceil(100).min(METER_CELLS);
    Line::new(look, &"━".repeat(filled))
        .with(Look::DIM, &"─".repeat(METER_CELLS - filled))
        .with(Look::DIM, &format!(" {percent}%"))
}

fn elapsed(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
