//! With `--wait`, a turn outlasts a spent quota or an ended login.

use std::time::{Duration, Instant};

use agentd_protocol::{
    entry::{Body, Status},
    rpc,
};
use anyhow::{Error, Result};
use tokio::time::sleep;

use super::{Conversation, Job};
use crate::provider::Failure;

/// Where the provider names no time, it is asked again at doubling intervals.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

/// One spell of waiting, through any number of attempts.
pub struct Parking {
    since: Instant,
    pause: Duration,
    reason: String,
}

pub fn status_of(error: &Error) -> Status {
    error.downcast_ref().map_or_else(|| rpc::status_of(error.chain()), Failure::status)
}

impl Parking {
    pub fn new() -> Self {
        Self { since: Instant::now(), pause: FIRST_PAUSE, reason: String::new() }
    }

    /// Returns once it is worth trying again, or the turn has to stop. Fails with `error` if it never will be.
    pub async fn wait(&mut self, conversation: &Conversation, job: &Job, error: Error) -> Result<()> {
        let left = Duration::from_secs(job.spec.permits.wait_secs.unwrap_or(0)).saturating_sub(self.since.elapsed());
        let named = error.downcast_ref::<Failure>().and_then(|failure| failure.upstream.as_ref()?.retry_after);
        let pause = match status_of(&error) {
            _ if left.is_zero() || named.is_some_and(|named| named > left) => return Err(error),
            Status::Quota => named.unwrap_or(self.pause).max(FIRST_PAUSE).min(left),
            // A helper program's login can come back without the daemon being told.
            Status::LoginNeeded => self.pause.min(left),
            _ => return Err(error),
        };
        self.pause = (self.pause * 2).min(MAX_PAUSE);

        let (services, reason) = (&conversation.services, format!("{error:#}"));
        let logged_in = services.models.logins.changed.notified();
        conversation.queue.lock().parked = Some(reason.clone());
        if std::mem::replace(&mut self.reason, reason.clone()) != reason {
            conversation.log.append(job.turn, Body::Parked { reason })?;
        }
        tokio::select! {
            () = sleep(pause) => {}
            () = logged_in => {}
            () = job.cancel.cancelled() => {}
            () = services.suspend.cancelled(), if !conversation.log.is_ephemeral() => {}
        }
        conversation.queue.lock().parked = None;
        Ok(())
    }
}
