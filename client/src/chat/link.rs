//! The chat's tie to one conversation, which outlasts any restart of the daemon.

use agentd_protocol::{
    entry::Seq,
    method::{Follow, Receipt, Submit},
    paths::Paths,
};
use anyhow::Result;

use crate::{
    connection::Connection,
    follow::{self, Update},
};

/// How many entries before its last turn are shown of a conversation that is opened.
const REPLAYED_ENTRIES: Seq = 60;

pub struct Link {
    pub name: String,
    /// Absent while the daemon is away.
    pub connection: Option<Connection>,
    /// The last entry that was read.
    pub seen: Seq,
}

impl Link {
    /// Starts a conversation. It is followed from the same request on, so no question finds nobody there.
    pub fn create(paths: &Paths, submit: Submit) -> Result<(Self, Receipt)> {
        let mut connection = Connection::open(paths)?;
        let receipt = connection.call(&Submit { follow: true, ..submit })?;
        Ok((Self { name: receipt.conversation.clone(), connection: Some(connection), seen: 0 }, receipt))
    }

    /// Follows a conversation from a little before its last turn.
    pub fn open(paths: &Paths, name: &str) -> Result<Self> {
        let mut probe = Connection::open(paths)?;
        let last = probe.call(&Follow { conversation: name.to_owned(), from: Some(Seq::MAX) })?;
        let mut link =
            Self { name: last.conversation, connection: None, seen: last.seq.saturating_sub(REPLAYED_ENTRIES) };
        link.connect(paths).map(|()| link)
    }

    /// Starts the daemon if need be.
    pub fn connect(&mut self, paths: &Paths) -> Result<()> {
        let mut connection = Connection::open(paths)?;
        connection.call(&Follow { conversation: self.name.clone(), from: Some(self.seen + 1) })?;
        self.connection = Some(connection);
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Option<Update>> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        let message = connection.receive().inspect_err(|_| self.connection = None)?;
        follow::update_of(&message, &mut self.seen)
    }
}
