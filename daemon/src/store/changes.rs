//! Which conversations have changed, for those who keep something about every one of them.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;

use super::Id;

#[derive(Clone, Default)]
pub struct Changes(Arc<Mutex<Option<HashSet<Id>>>>);

impl Changes {
    /// The conversations that were written or deleted since the last call, or `None` if any may have been.
    /// Call it before reading them, so that a change in between is seen again next time.
    pub fn take(&self) -> Option<HashSet<Id>> {
        self.0.lock().replace(HashSet::new())
    }

    /// For when what was taken has not been put to use.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn note(&self, ids: &[Id]) {
        self.0.lock().iter_mut().for_each(|known| known.extend(ids));
    }
}
