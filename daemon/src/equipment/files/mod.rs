//! Files into and out of a conversation's data folder.

mod content;
mod inbox;
mod shelf;
pub mod tree;

use std::path::Path;

pub use self::{
    content::{Content, Kind, image_type},
    inbox::Inbox,
    shelf::{Given, Shelf},
    tree::Destination,
};

/// The name itself, and then `name-2.ext`, `name-3.ext` and so on.
pub fn alternatives(name: &str) -> impl Iterator<Item = String> {
    let stem = Path::new(name).file_stem().map_or(name.len(), |stem| stem.len());
    let (stem, extension) = name.split_at(stem);
    [name.to_owned()].into_iter().chain((2u64..).map(move |number| format!("{stem}-{number}{extension}")))
}
