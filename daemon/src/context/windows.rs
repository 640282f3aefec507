//! How large each model's window is.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::provider::Model;

/// Assumed where nothing says otherwise. A smaller model corrects it with its first overflow.
const DEFAULT_WINDOW: u64 = 128_000;

#[derive(Default)]
pub struct Windows {
    /// What overflow errors have named, by issuer.
    learned: Mutex<HashMap<String, u64>>,
}

impl Windows {
    pub fn get(&self, model: &Model) -> u64 {
        let learned = self.learned.lock().get(&model.issuer).copied();
        model.provider.context_window(&model.name).into_iter().chain(learned).min().unwrap_or(DEFAULT_WINDOW)
    }

    pub fn learn(&self, model: &Model, window: u64) {
        self.learned.lock().insert(model.issuer.clone(), window);
    }
}
