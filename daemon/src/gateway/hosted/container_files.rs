//! A container's files. Commands can put anything in their place, so no link there is followed.
//!
//! A file's id is its path. Beside the data folder, `sources` has a mark with the name of each upload.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use axum::{
    extract::{FromRequest, Path, Request},
    http::header,
    response::Response,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rustix::fs::{AtFlags, unlinkat};
use serde_json::{Value, json};
use tempfile::TempPath;
use tokio::task::block_in_place;

use super::{
    Container,
    files::{Form, MAX_UPLOAD_BYTES, download},
};
use crate::{
    equipment::files::{alternatives, tree},
    gateway::{Caller, delivery::Json, error::ApiError, fields::Fields, page::Page, unix_secs},
    sandbox::beneath,
};

const ID_PREFIX: &str = "cfile_";
const MAX_LISTED: usize = 10_000;

impl Container {
    /// Copies a file of `/v1/files` in, unless it is there already.
    pub(super) fn add_uploaded(&self, caller: &Caller, id: &str) -> Result<Value, ApiError> {
        let mark = self.mark(id.as_ref());
        if let Some(shown) = fs::read_to_string(&mark).ok().and_then(|name| self.show(name.as_ref()).ok()) {
            return Ok(shown);
        }
        let (name, copy) = caller.copy_file(id)?;
        let name = self.add(&name, copy)?;
        fs::write(mark, &name)?;
        self.show(name.as_ref())
    }

    /// The paths of those that were uploaded and are still there.
    pub(super) fn uploaded(&self) -> BTreeSet<PathBuf> {
        let marks = fs::read_dir(self.folder.join("sources")).into_iter().flatten().flatten();
        let names = marks.filter_map(|mark| fs::read_to_string(mark.path()).ok());
        names
            .filter(|name| self.open(name.as_ref()).is_ok())
            .map(|name| self.computer.policy.data_folder().join(name))
            .collect()
    }

    /// In order of their paths.
    fn files(&self) -> Vec<Value> {
        let is_hidden = |name: &OsStr| name.as_bytes().starts_with(b".");
        block_in_place(|| {
            tree::walk(self.data(), is_hidden).keys().take(MAX_LISTED).filter_map(|path| self.show(path).ok()).collect()
        })
    }

    /// Returns its name there, which is another if that one is taken.
    fn add(&self, name: &str, mut content: TempPath) -> Result<String, ApiError> {
        let name = name
            .rsplit(['/', '\\'])
            .next()
            .filter(|name| !["", ".", ".."].contains(name) && name.len() < 240 && !name.contains('\0'));
        let name = name.ok_or_else(|| ApiError::invalid("the file's name is missing or too long"))?;
        fs::create_dir_all(self.folder.join("sources"))?;
        for free in alternatives(name) {
            match content.persist_noclobber(self.data().join(&free)) {
                Ok(()) => return Ok(fs::write(self.mark(free.as_ref()), &free).map(|()| free)?),
                Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => content = taken.path,
                Err(failed) => return Err(failed.error.into()),
            }
        }
        unreachable!("the names never end")
    }

    fn show(&self, path: &std::path::Path) -> Result<Value, ApiError> {
        let metadata = self.open(path)?.metadata()?;
        Ok(json!({
            "id": format!("{ID_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(path.as_os_str().as_bytes())),
            "object": "container.file",
            "container_id": self.id,
            "path": self.computer.policy.data_folder().join(path).to_string_lossy(),
            "bytes": metadata.len(),
            "created_at": unix_secs(metadata.modified()?),
            "source": if self.mark(path).exists() { "user" } else { "assistant" },
        }))
    }

    fn open(&self, path: &std::path::Path) -> Result<File, ApiError> {
        tree::open(self.data(), path).map_err(|_| ApiError::not_found("the container has no such file"))
    }

    fn data(&self) -> &std::path::Path {
        &self.computer.policy.folders.data
    }

    fn mark(&self, name: &std::path::Path) -> PathBuf {
        self.folder.join("sources").join(&blake3::hash(name.as_os_str().as_bytes()).to_hex()[..32])
    }
}

pub async fn create(caller: Caller, Path(id): Path<String>, request: Request) -> Result<Json, ApiError> {
    let container = caller.container(&id)?;
    let kind = request.headers().get(header::CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
    if !kind.starts_with(b"multipart/") {
        let file: String = Fields::from_request(request, &()).await?.require("file_id")?;
        return container.add_uploaded(&caller, &file).map(Json);
    }
    let mut form = Form::read(&caller, request, MAX_UPLOAD_BYTES).await?;
    if let Some(file) = form.fields.get("file_id") {
        return container.add_uploaded(&caller, file).map(Json);
    }
    let (name, content) = form.only_file()?;
    container.show(container.add(&name, content)?.as_ref()).map(Json)
}

pub async fn list(caller: Caller, Path(id): Path<String>, page: Page) -> Result<Json, ApiError> {
    let mut files = caller.container(&id)?.files();
    files.sort_by_key(|file| file["created_at"].as_u64());
    page.of(files)
}

pub async fn get(caller: Caller, Path((id, file)): Path<(String, String)>) -> Result<Json, ApiError> {
    caller.container(&id)?.show(&path_of(&file)).map(Json)
}

pub async fn content(caller: Caller, Path((id, file)): Path<(String, String)>) -> Result<Response, ApiError> {
    download(caller.container(&id)?.open(&path_of(&file))?)
}

pub async fn delete(caller: Caller, Path((id, file)): Path<(String, String)>) -> Result<Json, ApiError> {
    let (container, path) = (caller.container(&id)?, path_of(&file));
    container.open(&path)?;
    let folder = beneath::open_folder(&File::open(container.data())?, path.parent().unwrap_or(&path))?;
    unlinkat(folder, path.file_name().unwrap_or_default(), AtFlags::empty()).map_err(io::Error::from)?;
    crate::files::if_present(fs::remove_file(container.mark(&path)))?;
    Ok(Json(json!({"id": file, "object": "container.file.deleted", "deleted": true})))
}

fn path_of(id: &str) -> PathBuf {
    let bytes = id.strip_prefix(ID_PREFIX).and_then(|path| BASE64_URL_SAFE_NO_PAD.decode(path).ok());
    OsStr::from_bytes(&bytes.unwrap_or_default()).into()
}
