//! One turn on a terminal, for `send` and `attach`.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use agentd_protocol::{
    entry::{Body, Entry},
    method::{Delta, Receipt},
};
use rustix::{
    fs::{FileType, fstat},
    process::getpgrp,
    termios::tcgetpgrp,
};

use super::{FRAME, Line, Live, Look, Screen, TICK, Transcript};
use crate::render::{Message, Moment, RECONNECTING, Renderer};

pub struct TurnView {
    screen: Screen,
    transcript: Transcript,
    message: Message,
    drawn: Instant,
    is_paused: bool,
}

impl TurnView {
    /// `None` where other programs may be printing too, whose lines would be drawn over: in the
    /// background, and under `xargs` or a script's `&`, which give `/dev/null` as stdin.
    pub fn open(message: Message) -> Option<Self> {
        let is_device = fstat(io::stdin()).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_char_device());
        let has_terminal_alone = is_in_foreground() && (io::stdin().is_terminal() || !is_device);
        (super::is_capable() && has_terminal_alone).then(|| Self {
            screen: Screen::default(),
            transcript: Transcript::default(),
            message,
            drawn: Instant::now(),
            is_paused: false,
        })
    }

    fn draw(&mut self, mut rows: Vec<Line>) -> io::Result<()> {
        self.drawn = Instant::now();
        // The cursor rests below, where the shell's prompt belongs if this process is killed.
        rows.push(Line::default());
        let cursor = (rows.len() - 1, Line::default());
        self.screen.draw(&self.transcript.take_finished(), Live { rows, cursor })
    }
}

impl Renderer for TurnView {
    fn accepted(&mut self, receipt: &Receipt) {
        self.transcript.block([Line::new(Look::DIM, &format!("conversation {}", receipt.conversation))]);
    }

    fn reconnecting(&mut self) {
        self.transcript.reconnected();
        self.transcript.note(Look::YELLOW, RECONNECTING);
        let _ = self.draw(Vec::new());
    }

    fn delta(&mut self, delta: &Delta, _: &str) -> io::Result<()> {
        self.transcript.delta(delta);
        Ok(())
    }

    fn entry(&mut self, entry: &Entry, _: &str) -> io::Result<()> {
        if let Body::TurnStarted(spec) = &entry.body {
            spec.text.iter().filter(|_| self.message == Message::Shown).for_each(|text| self.transcript.message(text));
        }
        self.transcript.entry(entry.clone());
        Ok(())
    }

    fn finish(&mut self, entry: &Entry, raw: &str) -> io::Result<()> {
        self.entry(entry, raw)?;
        self.draw(Vec::new())
    }

    fn fail(&mut self, _: &anyhow::Error) {
        let _ = self.draw(Vec::new());
    }

    fn refresh(&mut self, moment: Moment) -> io::Result<Option<Duration>> {
        match moment {
            Moment::Asking if self.is_paused => {}
            Moment::Busy if self.drawn.elapsed() < FRAME => {}
            _ if moment == Moment::Asking || !is_in_foreground() => self.draw(Vec::new())?,
            _ => {
                let mut rows = self.transcript.live();
                rows.push(Line::default());
                rows.extend(self.transcript.work().chain(self.transcript.activity()));
                self.draw(rows)?;
            }
        }
        self.is_paused = moment == Moment::Asking;
        Ok(Some(TICK))
    }
}

fn is_in_foreground() -> bool {
    tcgetpgrp(io::stdout()) == Ok(getpgrp())
}
