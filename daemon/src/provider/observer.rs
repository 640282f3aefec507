//! Hearing how a request is going.

use std::time::Duration;

use agentd_protocol::method::Source;

use super::Failure;

/// `()` does not listen.
pub trait Observer: Send {
    fn delta(&mut self, _source: Source, _text: &str) {}

    /// More of the arguments of the reply's call number `index`, before any repair. Its id may yet change.
    fn call(&mut self, _index: usize, _id: &str, _name: &str, _arguments: &str) {}

    /// An event of the stream as it came, unless it is an error.
    fn event(&mut self, _data: &str) {}

    /// All that has arrived has been told.
    fn pause(&mut self) {}

    /// Whether the rest of the reply is of no use, so that the request can be dropped.
    fn has_had_enough(&self) -> bool {
        false
    }

    /// The deltas so far are void, and the request is sent again after `delay`.
    fn retry(&mut self, _failure: &Failure, _delay: Duration) {}
}

impl Observer for () {}

/// Tells the deltas that arrive together as one, since each wakes a conversation's followers.
pub struct Bursts<'a> {
    observer: &'a mut dyn Observer,
    source: Source,
    text: String,
}

impl<'a> Bursts<'a> {
    pub fn new(observer: &'a mut dyn Observer) -> Self {
        Self { observer, source: Source::Text, text: String::new() }
    }
}

impl Observer for Bursts<'_> {
    fn delta(&mut self, source: Source, text: &str) {
        if source != self.source {
            self.pause();
            self.source = source;
        }
        self.text.push_str(text);
    }

    fn call(&mut self, index: usize, id: &str, name: &str, arguments: &str) {
        self.pause();
        self.observer.call(index, id, name, arguments);
    }

    fn pause(&mut self) {
        if !self.text.is_empty() {
            self.observer.delta(self.source.clone(), &self.text);
            self.text.clear();
        }
    }
}

impl Drop for Bursts<'_> {
    fn drop(&mut self) {
        self.pause();
    }
}
