//! The thread that brings a session its conversation's events, through any restart of the daemon.

use std::{
    io::PipeReader,
    os::fd::AsFd,
    thread::{self, Thread},
    time::Duration,
};

use agentd_protocol::{
    PROTOCOL_VERSION,
    entry::Seq,
    method::{Follow, Hello},
};
use anyhow::Result;

use super::session::Shared;
use crate::{
    connection::{self, Connection, Lost},
    follow::{Update, update_of},
};

const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Follows until the other end of `closing` is closed.
pub fn spawn(session: Shared, from: Option<Seq>, closing: PipeReader) -> Thread {
    let run = move || {
        while !session.lock().is_closed() {
            match connect_and_follow(&session, from, &closing) {
                Err(error) if error.is::<Lost>() => thread::park_timeout(RECONNECT_PAUSE),
                Err(error) => {
                    let mut session = session.lock();
                    session.updates.warn(&format!("{error:#}"));
                    session.close(&error);
                }
                Ok(()) => {}
            }
        }
    };
    thread::spawn(run).thread().clone()
}

fn connect_and_follow(shared: &Shared, from: Option<Seq>, closing: &PipeReader) -> Result<()> {
    let session = shared.lock();
    let (paths, conversation, seen) = (session.paths.clone(), session.name(), session.seen);
    let (submits, has_open_turn) = (session.unfinished_submits(), session.running.is_some());
    drop(session);

    // An idle editor leaves a stopped daemon stopped.
    let has_work = has_open_turn || !submits.is_empty();
    let mut daemon =
        if has_work { Connection::open(&paths)? } else { Connection::open_if_running(&paths)?.ok_or(Lost)? };
    daemon.call(&Hello { protocol: PROTOCOL_VERSION, interactive: true })?;
    if seen > 0 {
        // Their keys keep them from running twice, and a new daemon needs their variables and servers.
        submits.iter().try_for_each(|submit| connection::query(&paths, submit).map(drop))?;
    }
    daemon.call(&Follow { conversation, from: if seen > 0 { Some(seen + 1) } else { from } })?;

    while !daemon.wait_beside(closing.as_fd())? {
        let (message, mut session) = (daemon.receive()?, shared.lock());
        if session.is_closed() {
            break;
        }
        match update_of(&message, &mut session.seen)? {
            Some(Update::Entry(entry)) => session.take_entry(&entry),
            Some(Update::Delta(delta)) => session.updates.delta(&delta),
            None => {}
        }
    }
    Ok(())
}
