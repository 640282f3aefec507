//! The `[compaction]` table.

use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Compaction {
    /// Past this size, a summary is requested in the background.
    pub threshold: Option<Size>,
    /// No request is larger than this.
    pub limit: Size,
    /// Writes the summaries in place of the conversation's own model.
    pub model: Option<String>,
}

/// A fraction of the usable window, or a number of tokens.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Size(f64);

impl Default for Compaction {
    fn default() -> Self {
        Self { threshold: None, limit: Size(0.9), model: None }
    }
}

impl Size {
    pub fn tokens(self, usable: u64) -> u64 {
        let tokens = if self.0 <= 1.0 { self.0 * usable as f64 } else { self.0 };
        usable.min(tokens as u64)
    }
}

impl TryFrom<f64> for Size {
    type Error = &'static str;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        // A number up to 100 is most likely meant as a percentage.
        if (value > 0.0 && value <= 1.0) || value > 100.0 {
            Ok(Self(value))
        } else {
            Err("expected a fraction such as 0.6, or a number of tokens above 100")
        }
    }
}

impl From<u64> for Size {
    fn from(tokens: u64) -> Self {
        Self(tokens.max(2) as f64)
    }
}
