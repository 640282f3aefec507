//! Text and command output that are still being written.
//!
//! Followers read previews at their own pace rather than being sent to, so a slow one costs neither
//! time nor memory.

use std::sync::Arc;

use agentd_protocol::{
    entry::{Seq, TurnNumber},
    method::{Delta, Source},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::store::Log;

/// At least this much of the end of a command's output is kept.
const OUTPUT_TAIL_BYTES: usize = 64 << 10;

/// The open previews. Changes to any of them are announced here.
#[derive(Default)]
pub struct Previews(watch::Sender<Vec<Arc<Preview>>>);

pub struct Preview {
    turn: TurnNumber,
    pub source: Source,
    /// The last entry before it began.
    pub after: Seq,
    buffer: Mutex<Buffer>,
}

#[derive(Default)]
struct Buffer {
    dropped_bytes: u64,
    text: String,
}

/// Drop it before appending the entry that replaces it, so that no delta can follow that entry.
pub struct PreviewWriter<'a> {
    previews: &'a Previews,
    preview: Arc<Preview>,
}

impl Previews {
    pub fn open(&self, log: &Log, turn: TurnNumber, source: Source) -> PreviewWriter<'_> {
        let preview = Arc::new(Preview { turn, source, after: log.last_seq(), buffer: Mutex::default() });
        self.0.send_modify(|open| open.push(preview.clone()));
        PreviewWriter { previews: self, preview }
    }

    pub fn watch(&self) -> watch::Receiver<Vec<Arc<Preview>>> {
        self.0.subscribe()
    }
}

impl Preview {
    pub fn text(&self) -> String {
        self.buffer.lock().text.clone()
    }

    /// What was written from byte `position` on, which then moves to the end.
    pub fn read(&self, position: &mut u64) -> Option<Delta> {
        let buffer = self.buffer.lock();
        let text = &buffer.text[position.saturating_sub(buffer.dropped_bytes) as usize..];
        let skipped_bytes = buffer.dropped_bytes.saturating_sub(*position);
        *position = buffer.dropped_bytes + buffer.text.len() as u64;
        (!text.is_empty()).then(|| Delta {
            turn: self.turn,
            source: self.source.clone(),
            text: text.to_owned(),
            skipped_bytes,
        })
    }
}

impl PreviewWriter<'_> {
    pub fn push(&self, text: &str) {
        let mut buffer = self.preview.buffer.lock();
        buffer.text.push_str(text);
        if matches!(self.preview.source, Source::Output { .. }) && buffer.text.len() > 2 * OUTPUT_TAIL_BYTES {
            let excess = buffer.text.floor_char_boundary(buffer.text.len() - OUTPUT_TAIL_BYTES);
            buffer.text.drain(..excess);
            buffer.dropped_bytes += excess as u64;
        }
        drop(buffer);
        self.previews.0.send_modify(|_| {});
    }

    pub fn text(&self) -> String {
        self.preview.text()
    }
}

impl Drop for PreviewWriter<'_> {
    fn drop(&mut self) {
        self.previews.0.send_modify(|open| open.retain(|preview| !Arc::ptr_eq(preview, &self.preview)));
    }
}
