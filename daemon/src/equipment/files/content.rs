//! What a file is, and as much of it as could go into a context.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::{tables, text};

/// With base64, the most that every provider takes.
const MAX_IMAGE_BYTES: u64 = 3750 << 10;

const SAMPLE_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Text,
    /// CSV or TSV, by its name.
    Delimited,
    Workbook,
    Database,
    /// With its media type.
    Image(&'static str),
    Binary,
}

pub struct Content {
    pub kind: Kind,
    pub bytes: u64,
    /// Of text or an image. It is the whole file, unless that is too large.
    pub start: Vec<u8>,
    /// Text that is a table by its looks alone, as Excel's "Unicode text" and a pipe's output may be.
    pub may_be_table: bool,
}

impl Content {
    pub fn read(file: File, name: &str, max_text_bytes: u64) -> io::Result<Self> {
        let (bytes, mut start) = (file.metadata()?.len(), Vec::new());
        (&file).take(SAMPLE_BYTES).read_to_end(&mut start)?;
        let extension = Path::new(name).extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let sample = text::decode_file(&start);
        let kind = match (image_type(&start), extension.as_str()) {
            (Some(media_type), _) => Kind::Image(media_type),
            _ if start.starts_with(b"SQLite format 3\0") => Kind::Database,
            (_, "csv" | "tsv") => Kind::Delimited,
            (_, extension) if tables::WORKBOOK_EXTENSIONS.contains(&extension) => Kind::Workbook,
            _ if sample.contains('\0') || start.starts_with(b"%PDF-") => Kind::Binary,
            _ => Kind::Text,
        };
        let limit = match kind {
            Kind::Text | Kind::Delimited => max_text_bytes,
            Kind::Image(_) if bytes <= MAX_IMAGE_BYTES => bytes,
            _ => 0,
        };
        file.take(limit.saturating_sub(SAMPLE_BYTES)).read_to_end(&mut start)?;
        start.truncate(limit as usize);
        let has_no_telling_name = kind == Kind::Text && ["", "txt", "tab", "dat"].contains(&extension.as_str());
        Ok(Self { kind, bytes, start, may_be_table: has_no_telling_name && tables::looks_delimited(&sample) })
    }

    pub fn is_whole(&self) -> bool {
        self.start.len() as u64 == self.bytes
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Delimited => "CSV",
            Self::Workbook => "spreadsheet",
            Self::Database => "SQLite",
            Self::Image(_) => "image",
            Self::Binary => "binary",
        }
    }
}

/// The media type, by how the file starts.
pub fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', _, b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}
