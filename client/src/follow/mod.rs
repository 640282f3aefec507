//! Following one turn to its end, through any restart of the daemon.

mod questions;

use std::{process::ExitCode, sync::mpsc, thread, time::Duration};

use agentd_protocol::{
    entry::{Body, Entry, Seq, Status},
    method::{Cancel, Delta, Event, Follow, Receipt, Submit, Target, notification},
    paths::Paths,
    rpc::{Message, RpcError},
};
use anyhow::{Context, Result, bail};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};

use self::questions::Questions;
use crate::{
    connection::{Connection, Lost, params},
    render::{Moment, Renderer},
    terminal,
};

/// In a row, with no new entry between them.
const MAX_RECONNECTS: u32 = 3;

pub enum Subject<'a> {
    /// A turn of our own, which Ctrl-C cancels. It is sent again after a restart: its key makes that safe.
    Submit(&'a Submit),
    /// Whatever this conversation is doing.
    Attach(&'a Follow),
}

pub enum Update {
    Entry(Box<Entry>),
    Delta(Delta),
}

pub fn follow(paths: &Paths, subject: &Subject<'_>, renderer: &mut dyn Renderer) -> Result<ExitCode> {
    let mut following = Following {
        paths,
        subject,
        renderer,
        receipt: None,
        seen: 0,
        on_receipt: None,
        questions: Questions::new(paths),
    };
    let mut reconnects = 0;
    loop {
        let seen = following.seen;
        match following.connect_and_follow() {
            Err(error) if error.is::<Lost>() => {
                if matches!(subject, Subject::Submit(submit) if submit.target == Target::Ephemeral) {
                    return Err(error.context("the ephemeral turn is lost"));
                }
                reconnects = if following.seen > seen { 0 } else { reconnects + 1 };
                if reconnects > MAX_RECONNECTS {
                    return Err(error);
                }
                following.renderer.reconnecting();
            }
            ended => return ended.map(|status| status.exit_code().into()),
        }
    }
}

struct Following<'a> {
    paths: &'a Paths,
    subject: &'a Subject<'a>,
    renderer: &'a mut dyn Renderer,
    receipt: Option<Receipt>,
    /// The last entry that was shown.
    seen: Seq,
    on_receipt: Option<mpsc::Sender<Receipt>>,
    questions: Questions,
}

impl Following<'_> {
    fn connect_and_follow(&mut self) -> Result<Status> {
        let mut connection = Connection::open(self.paths)?;
        let receipt = match self.subject {
            Subject::Submit(submit) => {
                if self.on_receipt.is_none() {
                    self.on_receipt = Some(cancel_on_signal(self.paths.clone())?);
                }
                connection.call(*submit)?
            }
            Subject::Attach(follow) => {
                let from = if self.seen > 0 { Some(self.seen + 1) } else { follow.from };
                connection.call(&Follow {
                    conversation: self
                        .receipt
                        .as_ref()
                        .map_or(&follow.conversation, |receipt| &receipt.conversation)
                        .clone(),
                    from,
                })?
            }
        };
        let conversation = receipt.conversation.clone();
        let turn = self
            .receipt
            .get_or_insert_with(|| {
                self.renderer.accepted(&receipt);
                self.on_receipt.iter().for_each(|canceller| drop(canceller.send(receipt.clone())));
                receipt
            })
            .turn;
        let is_attached = matches!(self.subject, Subject::Attach(_));
        let is_shown = |other| other == turn || is_attached;

        loop {
            self.wait_for_message(&connection)?;
            let message = connection.receive()?;
            match update_of(&message, &mut self.seen)? {
                Some(Update::Entry(entry)) => {
                    match &entry.body {
                        Body::TurnFinished(outcome) if entry.turn == turn => {
                            self.renderer.finish(&entry, params(&message))?;
                            return Ok(outcome.status);
                        }
                        _ if is_shown(entry.turn) => self.renderer.entry(&entry, params(&message))?,
                        _ => {}
                    }
                    self.questions.observe(&conversation, &entry);
                }
                Some(Update::Delta(delta)) if is_shown(delta.turn) => self.renderer.delta(&delta, params(&message))?,
                _ => {}
            }
        }
    }

    /// Keeps the screen up to date meanwhile.
    fn wait_for_message(&mut self, connection: &Connection) -> Result<()> {
        loop {
            let moment = match () {
                () if self.questions.is_asking() => Moment::Asking,
                () if connection.has_message() => Moment::Busy,
                () => Moment::Quiet,
            };
            if self.renderer.refresh(moment)?.is_none_or(|pause| connection.has_message_within(pause)) {
                return Ok(());
            }
        }
    }
}

/// What a message tells, unless that is an entry up to `seen` or of a kind that this version does not know.
pub fn update_of(message: &Message, seen: &mut Seq) -> Result<Option<Update>> {
    Ok(match message.method.as_deref() {
        Some(notification::ENTRY) => {
            let entry: Box<Entry> = serde_json::from_str(params(message)).context("an entry is malformed")?;
            (entry.seq > *seen).then(|| {
                *seen = entry.seq;
                Update::Entry(entry)
            })
        }
        Some(notification::DELTA) => serde_json::from_str(params(message)).ok().map(Update::Delta),
        Some(notification::CLOSED) => bail!(serde_json::from_str::<Event<RpcError>>(params(message))?.inner),
        _ => None,
    })
}

/// Makes SIGINT and SIGTERM cancel the turn whose receipt is sent to the returned channel. The main
/// thread then sees the turn end as usual.
fn cancel_on_signal(paths: Paths) -> Result<mpsc::Sender<Receipt>> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (sender, receipts) = mpsc::channel::<Receipt>();
    thread::spawn(move || {
        signals.forever().next();
        if let Ok(Receipt { conversation, turn, .. }) = receipts.recv_timeout(Duration::from_secs(3)) {
            thread::spawn(move || {
                let cancelled = Connection::open(&paths)
                    .and_then(|mut daemon| daemon.call(&Cancel { conversation, turn: Some(turn) }));
                cancelled.inspect_err(|error| terminal::error(&format!("cannot cancel: {error:#}")))
            });
            // `timeout` and others signal twice at once. Only a later signal means "do not wait".
            thread::sleep(Duration::from_secs(1));
            signals.pending().for_each(drop);
            signals.forever().next();
        }
        std::process::exit(Status::Cancelled.exit_code().into());
    });
    Ok(sender)
}
