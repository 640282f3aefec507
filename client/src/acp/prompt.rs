//! What the editor sends along, in the daemon's terms.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use agentd_protocol::{
    equipment::{InputFile, McpServer},
    text::fenced,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// Where a session works, and with which of the editor's servers.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    pub cwd: PathBuf,
    #[serde(default)]
    mcp_servers: Vec<Server>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Server {
    name: String,
    command: Option<String>,
    args: Vec<String>,
    env: Vec<Pair>,
    url: Option<String>,
    headers: Vec<Pair>,
}

#[derive(Deserialize)]
struct Pair {
    name: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum Block {
    Text { text: String },
    Image { data: String, mime_type: String },
    ResourceLink { uri: String },
    Resource { resource: Resource },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Resource {
    Text { uri: String, text: String },
    Blob { uri: String, blob: String },
}

#[derive(Default)]
pub struct Prompt {
    pub text: String,
    pub files: Vec<InputFile>,
}

impl Place {
    pub fn servers(&self) -> BTreeMap<String, McpServer> {
        let map = |pairs: &[Pair]| pairs.iter().map(|pair| (pair.name.clone(), pair.value.clone())).collect();
        let convert = |server: &Server| McpServer {
            command: server.command.clone(),
            args: server.args.clone(),
            env: map(&server.env),
            url: server.url.clone(),
            headers: map(&server.headers),
        };
        self.mcp_servers.iter().map(|server| (server.name.clone(), convert(server))).collect()
    }
}

impl Prompt {
    /// Each mention is named where it stands in the sentence. Embedded text follows the message.
    pub fn of(blocks: Vec<Block>, workspace: &Path) -> Self {
        let (mut prompt, mut embedded) = (Self::default(), String::new());
        for block in blocks {
            let words = match block {
                Block::Text { text } => text,
                Block::Image { data, mime_type } => {
                    let extension = mime_type.rsplit('/').next().unwrap_or_default();
                    prompt.attach(format!("image-{:08x}.{extension}", fastrand::u32(..)), data)
                }
                Block::ResourceLink { uri } => {
                    // The sandbox shows nothing outside the workspace, so such a file has to be handed in.
                    let outside = path_of(&uri).filter(|path| !path.starts_with(workspace) && path.is_file());
                    prompt.files.extend(outside.map(InputFile::Path));
                    name_of(&uri, workspace)
                }
                Block::Resource { resource: Resource::Text { uri, text } } => {
                    let name = name_of(&uri, workspace);
                    embedded += &format!("\n\n{name}:\n{}\n", fenced("", &text));
                    name
                }
                Block::Resource { resource: Resource::Blob { uri, blob } } => {
                    prompt.attach(name_of(&uri, workspace).rsplit('/').next().unwrap_or_default().to_owned(), blob)
                }
            };
            if prompt.text.ends_with(|c: char| !c.is_whitespace())
                && words.starts_with(|c: char| c.is_alphanumeric() || c == '/')
            {
                prompt.text.push(' ');
            }
            prompt.text += &words;
        }
        prompt.text += &embedded;
        prompt
    }

    fn attach(&mut self, name: String, base64: String) -> String {
        self.files.push(InputFile::Inline { name: name.clone(), base64 });
        name
    }
}

fn path_of(uri: &str) -> Option<PathBuf> {
    let path = uri.strip_prefix("file://")?.split(['?', '#']).next()?;
    Some(OsString::from_vec(percent_decode_str(path).collect()).into())
}

/// A file by its path in the workspace, with the lines that the address names.
fn name_of(uri: &str, workspace: &Path) -> String {
    let Some(path) = path_of(uri) else { return uri.to_owned() };
    let inside = path.strip_prefix(workspace).ok().filter(|inside| !inside.as_os_str().is_empty());
    format!("{}{}", inside.unwrap_or(&path).display(), uri.find('#').map_or("", |start| &uri[start..]))
}
