//! The keys and values in sled.
//!
//! A value is the format byte, a checksum and flat bincode. bincode cannot skip or default a field,
//! so any change to these types or to [`Header`] is a new format, with a migration and a fixture.

use std::{ffi::OsStr, path::Path};

use agentd_protocol::entry::{Seq, TurnNumber};
use anyhow::{Context, Result, ensure};
use bincode::config::{self, Config};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Header, Id};

pub const FORMAT: u8 = 1;

/// sled keeps several rows in a page, and puts large pages in files that it never syncs.
pub const MAX_INLINE_BYTES: usize = 2048;

pub type KeyHash = [u8; 16];
type Checksum = [u8; 4];

#[derive(Serialize, Deserialize)]
pub struct Row {
    /// The entry's JSON.
    pub entry: Stored,
    /// A command's whole output, where the entry has only its head and tail.
    pub output: Option<Stored>,
    /// The submit that this entry acknowledged.
    pub submit: Option<KeyHash>,
}

#[derive(Serialize, Deserialize)]
pub enum Stored {
    Inline(Vec<u8>),
    File { offset: u64, length: u32, checksum: Checksum },
}

/// What a submit's key stands for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Submitted {
    pub conversation: Id,
    pub turn: TurnNumber,
    pub seq: Seq,
    /// Tells a resend from another request under the same key.
    pub request: KeyHash,
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let body = bincode::serde::encode_to_vec(value, encoding())?;
    Ok([&[FORMAT][..], &checksum(&body), &body].concat())
}

pub fn decode<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    let ([format, stored @ ..], body) = row.split_first_chunk::<5>().context("a row is cut short")?;
    ensure!(*format == FORMAT && *stored == checksum(body), "a row was altered");
    Ok(bincode::serde::decode_from_slice(body, encoding())?.0)
}

/// Without a limit, a damaged length would abort the process.
fn encoding() -> impl Config {
    config::standard().with_limit::<{ 1 << 20 }>()
}

pub fn checksum(bytes: &[u8]) -> Checksum {
    let [a, b, c, d, ..] = *blake3::hash(bytes).as_bytes();
    [a, b, c, d]
}

/// The rows that make a header findable, derived from it alone so that they cannot drift.
pub fn indexes(header: &Header) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let id = encode(&header.id)?;
    let mut rows = Vec::new();
    if let Some(name) = &header.name {
        rows.push((key::name(name), id.clone()));
        let order = [header.submitted.to_be_bytes(), header.id.0.to_be_bytes()].concat();
        let path = header.workspace.as_deref().unwrap_or(Path::new("")).as_os_str();
        for workspace in [path].into_iter().chain(header.workspace_id.as_deref().map(OsStr::new)) {
            rows.push(([&key::workspace(workspace)[..], &order].concat(), id.clone()));
        }
        if !header.open_turns.is_empty() {
            rows.push((key::unfinished(header.id), id));
        }
    }
    if let Some((parent, seq)) = header.parent {
        rows.push(([key::forks(parent), header.id.0.to_be_bytes().into()].concat(), encode(&seq)?));
    }
    Ok(rows)
}

/// Everything is in one tree, since a batch is atomic only within a tree.
pub mod key {
    use std::ffi::OsStr;

    use super::{Id, KeyHash, Seq};

    pub const HEADER: u8 = b'h';
    pub const UNFINISHED: u8 = b'u';
    pub const COMMITS: u8 = b'c';
    /// Those of [`indexes`](super::indexes).
    pub const INDEXES: [u8; 4] = [b'n', b'w', UNFINISHED, b'f'];

    pub fn header(id: Id) -> Vec<u8> {
        tagged(HEADER, &id.0.to_be_bytes())
    }

    pub fn entry(id: Id, seq: Seq) -> Vec<u8> {
        tagged(b'e', &[id.0.to_be_bytes(), seq.to_be_bytes()].concat())
    }

    pub fn name(name: &str) -> Vec<u8> {
        tagged(b'n', name.as_bytes())
    }

    pub fn submit(hash: &KeyHash) -> Vec<u8> {
        tagged(b'k', hash)
    }

    pub fn workspace(path_or_id: &OsStr) -> Vec<u8> {
        tagged(b'w', &blake3::hash(path_or_id.as_encoded_bytes()).as_bytes()[..16])
    }

    pub fn unfinished(id: Id) -> Vec<u8> {
        tagged(UNFINISHED, &id.0.to_be_bytes())
    }

    pub fn forks(parent: Id) -> Vec<u8> {
        tagged(b'f', &parent.0.to_be_bytes())
    }

    fn tagged(tag: u8, rest: &[u8]) -> Vec<u8> {
        [&[tag], rest].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the checksum made to fit, so that the decoder itself meets the damage.
    #[test]
    fn a_damaged_row_is_refused_or_read_and_never_aborts_the_process() {
        let mut random = fastrand::Rng::with_seed(1);
        let row = Row { entry: Stored::Inline(vec![7; 40]), output: None, submit: Some([1; 16]) };
        let rows = [encode(&row).unwrap(), encode(&Header::new("name".into())).unwrap()];
        let mut refused = 0;
        for _ in 0..50_000 {
            let whole = &rows[random.usize(..2)];
            let mut body = whole[5..].to_vec();
            let start = random.usize(..body.len());
            body[start] ^= random.u8(1..);
            assert!(decode::<()>(&[&whole[..5], &body].concat()).is_err());

            body.splice(start..start, std::iter::repeat_n(random.u8(250..), random.usize(..9)));
            let fitted = [&[FORMAT][..], &checksum(&body), &body].concat();
            refused += usize::from(decode::<Row>(&fitted).is_err() & decode::<Header>(&fitted).is_err());
        }
        assert!(refused > 1000);
    }
}
