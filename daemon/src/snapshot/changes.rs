//! The difference that one turn made, as it is saved and shown.

use std::{
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
};

use agentd_protocol::{
    entry::TurnNumber,
    method::{FileChange, Versions},
};
use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    cache::{Hash, Node, Snapshot, Stamp},
    decode, encode,
};
use crate::{files, sandbox::Folders, text};

const KEPT_TURNS: usize = 20;

/// Of file contents, for one turn.
const MAX_BYTES: u64 = 128 << 20;

#[derive(Serialize, Deserialize)]
pub struct Recorded {
    pub(super) workspace: PathBuf,
    pub turn: TurnNumber,
    /// Each folder comes before what is in it.
    pub(super) changes: Vec<Change>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Change {
    pub path: OsString,
    pub before: Side,
    pub after: Side,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Side {
    pub state: State,
    /// A file's, unless it was too large.
    pub content: Option<Vec<u8>>,
}

/// Enough to tell whether something is the same as it was.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum State {
    Absent,
    Folder { mode: u32 },
    Link { target: OsString },
    File { mode: u32, hash: Hash },
    UncopiedFile { mode: u32, size: u64, modified: (i64, u32) },
}

pub(super) type Changed<'a> = (&'a OsStr, Option<&'a Node>, Option<&'a Node>);

pub(super) fn between<'a>(before: &'a Snapshot, after: &'a Snapshot) -> Vec<Changed<'a>> {
    let (old, new) = (&before.manifest, &after.manifest);
    let kept_or_added = new.iter().map(|(path, node)| (path.as_os_str(), old.get(path), Some(node)));
    let is_out_of_sight =
        |path: &OsStr| Path::new(path).ancestors().any(|folder| new.get(folder.as_os_str()) == Some(&Node::Ignored));
    let deleted = old
        .iter()
        .filter(|(path, _)| !new.contains_key(*path) && !is_out_of_sight(path))
        .map(|(path, node)| (path.as_os_str(), Some(node), None));
    let mut changed: Vec<_> = kept_or_added.chain(deleted).filter(|(_, old, new)| differs(*old, *new)).collect();
    changed.sort_unstable_by_key(|(path, ..)| Path::new(*path));
    changed
}

fn differs(old: Option<&Node>, new: Option<&Node>) -> bool {
    match (old, new) {
        (Some(Node::Ignored), _) | (_, Some(Node::Ignored)) => false,
        // Which files are copied can change with the room that is left.
        (
            Some(Node::File { mode, stamp, content }),
            Some(Node::File { mode: new_mode, stamp: new_stamp, content: new_content }),
        ) if content.is_none() || new_content.is_none() => {
            State::uncopied(*mode, stamp) != State::uncopied(*new_mode, new_stamp)
        }
        _ => State::of(old) != State::of(new),
    }
}

pub(super) fn file_names(changed: &[Changed<'_>]) -> Vec<String> {
    let is_file = |node: &Option<&Node>| matches!(node, Some(Node::File { .. } | Node::Link { .. }));
    changed
        .iter()
        .filter(|(_, old, new)| is_file(old) || is_file(new))
        .map(|(path, ..)| path.to_string_lossy().into_owned())
        .collect()
}

impl State {
    fn of(node: Option<&Node>) -> Self {
        match node {
            None | Some(Node::Ignored) => Self::Absent,
            Some(Node::Folder { mode }) => Self::Folder { mode: *mode },
            Some(Node::Link { target }) => Self::Link { target: target.clone() },
            Some(Node::File { mode, content: Some(extent), .. }) => Self::File { mode: *mode, hash: extent.hash },
            Some(Node::File { mode, stamp, content: None }) => Self::uncopied(*mode, stamp),
        }
    }

    pub fn uncopied(mode: u32, stamp: &Stamp) -> Self {
        Self::UncopiedFile { mode, size: stamp.size, modified: stamp.modified }
    }

    /// As git writes it. It has none for a folder.
    fn git_mode(&self) -> Option<u32> {
        match self {
            Self::Absent | Self::Folder { .. } => None,
            Self::Link { .. } => Some(0o120_000),
            Self::File { mode, .. } | Self::UncopiedFile { mode, .. } => Some(0o100_000 | mode),
        }
    }
}

impl Recorded {
    pub(super) fn new(
        workspace: &Path,
        turn: TurnNumber,
        changed: &[Changed<'_>],
        before: &Snapshot,
        after: &Snapshot,
    ) -> Self {
        let mut room = MAX_BYTES;
        let mut side = |node: Option<&Node>, snapshot: &Snapshot| {
            let extent = node.and_then(Node::content).filter(|extent| extent.length <= room);
            room -= extent.map_or(0, |extent| extent.length);
            Side { state: State::of(node), content: extent.and_then(|extent| snapshot.read(extent)) }
        };
        // What an undo needs gets the room first.
        let befores: Vec<_> = changed.iter().map(|(_, old, _)| side(*old, before)).collect();
        let changes = changed.iter().zip(befores).map(|((path, _, new), before)| Change {
            path: path.into(),
            before,
            after: side(*new, after),
        });
        Self { workspace: workspace.to_owned(), turn, changes: changes.collect() }
    }

    pub(super) fn save(&self, folders: &Folders) -> Result<()> {
        files::replace_durably(&folders.changes.join(self.turn.to_string()), &encode(self)?)?;
        let turns = recorded_turns(folders)?;
        turns
            .iter()
            .rev()
            .skip(KEPT_TURNS)
            .try_for_each(|turn| fs::remove_file(folders.changes.join(turn.to_string())))?;
        Ok(())
    }

    /// That turn's changes, or else the latest.
    pub fn load(folders: &Folders, turn: Option<TurnNumber>) -> Result<Option<Self>> {
        let found = recorded_turns(folders)?.into_iter().rfind(|recorded| turn.is_none_or(|turn| turn == *recorded));
        found.map(|turn| decode(&folders.changes.join(turn.to_string()))).transpose()
    }

    pub fn diff(&self) -> Vec<FileChange> {
        self.changes.iter().filter_map(Change::diff).collect()
    }

    pub fn versions(&self, path: &str) -> Option<Versions> {
        let Change { before, after, .. } = self.changes.iter().find(|change| change.name() == path)?;
        Some(Versions { before: before.text().map(String::from), after: after.text().map(String::from) })
    }
}

fn recorded_turns(folders: &Folders) -> Result<Vec<TurnNumber>> {
    let files = files::if_present(fs::read_dir(&folders.changes))?.into_iter().flatten().flatten();
    let mut turns: Vec<_> = files.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect();
    turns.sort_unstable();
    Ok(turns)
}

impl Change {
    pub fn name(&self) -> String {
        self.path.to_string_lossy().into_owned()
    }

    fn diff(&self) -> Option<FileChange> {
        let path = self.name();
        let [old_name, new_name] = ["a", "b"].map(|side| quote(&format!("{side}/{path}")));
        let mut diff = format!("diff --git {old_name} {new_name}\n");
        let (status, modes, old_name, new_name) = match (self.before.state.git_mode(), self.after.state.git_mode()) {
            (None, None) => return None,
            (None, Some(mode)) => ("added", format!("new file mode {mode:o}\n"), "/dev/null".into(), new_name),
            (Some(mode), None) => ("deleted", format!("deleted file mode {mode:o}\n"), old_name, "/dev/null".into()),
            (Some(old), Some(new)) if old != new => {
                ("modified", format!("old mode {old:o}\nnew mode {new:o}\n"), old_name, new_name)
            }
            (Some(_), Some(_)) => ("modified", String::new(), old_name, new_name),
        };
        diff += &modes;
        match self.before.text().zip(self.after.text()) {
            Some((old, new)) => diff += &text::unified_diff(old, new, &old_name, &new_name),
            None if self.before.content.is_some() && self.before.content == self.after.content => {}
            None => diff += &format!("Binary files {old_name} and {new_name} differ\n"),
        }
        Some(FileChange { path, status: status.into(), diff })
    }
}

impl Side {
    fn text(&self) -> Option<&str> {
        match &self.state {
            State::Absent | State::Folder { .. } => Some(""),
            State::Link { target } => target.to_str(),
            State::File { .. } | State::UncopiedFile { .. } => {
                str::from_utf8(self.content.as_ref()?).ok().filter(|text| !text.contains('\0'))
            }
        }
    }
}

/// As git does, so that no name can pass for a further line of the diff.
fn quote(name: &str) -> String {
    if !name.contains(|c: char| c.is_ascii_control() || c == '"' || c == '\\') {
        return name.to_owned();
    }
    let escape =
        |c: char| if c.is_ascii_control() || c == '"' || c == '\\' { format!("\\{:03o}", c as u8) } else { c.into() };
    format!("\"{}\"", name.chars().map(escape).collect::<String>())
}
