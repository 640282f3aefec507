//! The daemon's handle on one running command. Dropping it stops the command.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf, pipe},
    },
    time::sleep,
};

use super::wire::Exit;

pub struct Process {
    /// Until the command's processes have all closed it.
    output: Option<pipe::Receiver>,
    pub input: Option<pipe::Sender>,
    answers: Lines<BufReader<OwnedReadHalf>>,
    requests: OwnedWriteHalf,
    buffer: Vec<u8>,
}

impl Process {
    pub(super) fn new(channel: UnixStream, output: pipe::Receiver, input: Option<pipe::Sender>) -> Self {
        let (answers, requests) = channel.into_split();
        Self {
            output: Some(output),
            input,
            answers: BufReader::new(answers).lines(),
            requests,
            buffer: vec![0; 64 << 10],
        }
    }

    /// Passes on the output until the command's shell exits. It may be cancelled and called again.
    pub async fn wait(&mut self, mut on_output: impl FnMut(&[u8])) -> Result<Exit> {
        let answer = loop {
            let read = async { self.output.as_mut()?.read(&mut self.buffer).await.into() };
            tokio::select! {
                Some(read) = read => match read? {
                    0 => self.output = None,
                    count => on_output(&self.buffer[..count]),
                },
                answer = self.answers.next_line() => break answer.ok().flatten().context("the container stopped")?,
            }
        };
        let exit = serde_json::from_str::<Result<Exit, String>>(&answer)?.map_err(|problem| anyhow!(problem))?;
        let Some(mut output) = self.output.take() else { return Ok(exit) };

        // Only what is in the pipe by now, since a process in the background may write for ever.
        let mut unread = rustix::io::ioctl_fionread(&output)? as usize;
        while unread > 0
            && let Ok(count @ 1..) = rustix::io::read(&output, &mut self.buffer)
        {
            on_output(&self.buffer[..count]);
            unread = unread.saturating_sub(count);
        }
        if !exit.left_running.is_empty() {
            // A closed pipe would kill those processes. The pause keeps a chatty one cheap.
            let mut buffer = std::mem::take(&mut self.buffer);
            tokio::spawn(async move {
                while let Ok(1..) = output.read(&mut buffer).await {
                    sleep(Duration::from_millis(10)).await;
                }
            });
        }
        Ok(exit)
    }

    /// Has all of the command's processes ended. [`Self::wait`] then returns.
    pub async fn stop(&mut self) {
        let _ = self.requests.shutdown().await;
    }
}
