//! `/v1/files`, and the way of any file in and out.

use std::{collections::HashMap, fs, path::PathBuf};

use axum::{
    body::Body,
    extract::{DefaultBodyLimit, FromRequest, Multipart, Path, Request, multipart::MultipartError},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::block_in_place,
};
use tokio_util::io::ReaderStream;

use super::Container;
use crate::{
    equipment::files::image_type,
    files,
    gateway::{
        Caller,
        catalog::{Row, Survives},
        delivery::Json,
        error::ApiError,
        fields::within,
        new_id, now,
        page::Page,
    },
    text,
};

const KIND: &str = "file";
pub const MAX_UPLOAD_BYTES: usize = 512 << 20;
const MAX_PARTS: usize = 2100;
const MAX_FIELD_BYTES: usize = 4096;

/// What the files of one request may add to its prompt.
const MAX_INLINE_BYTES: u64 = 48 << 20;

/// A multipart body, with its files on disk.
#[derive(Default)]
pub struct Form {
    /// By the names that the client gave them.
    pub files: Vec<(String, TempPath)>,
    pub fields: HashMap<String, String>,
}

impl Form {
    pub async fn read(caller: &Caller, request: Request, max_bytes: usize) -> Result<Self, ApiError> {
        let malformed = |error: MultipartError| match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => ApiError::too_large(max_bytes),
            _ => ApiError::invalid(format!("the form is malformed: {}", error.body_text())),
        };
        let mut request = within(request, max_bytes)?;
        DefaultBodyLimit::max(max_bytes).apply(&mut request);
        let parts = Multipart::from_request(request, &()).await;
        let mut parts = parts.map_err(|_| ApiError::invalid("expected multipart/form-data"))?;
        let mut form = Self::default();
        while let Some(mut part) = parts.next_field().await.map_err(malformed)? {
            if form.files.len() + form.fields.len() >= MAX_PARTS {
                return Err(ApiError::invalid(format!("a form may have {MAX_PARTS} parts at most")));
            }
            let Some(name) = part.file_name().map(String::from) else {
                let (name, mut value) = (part.name().unwrap_or_default().to_owned(), Vec::new());
                while let Some(chunk) = part.chunk().await.map_err(malformed)? {
                    value.extend_from_slice(&chunk);
                    if value.len() > MAX_FIELD_BYTES {
                        let advice = format!("a field may have {MAX_FIELD_BYTES} bytes: send a file with a filename");
                        return Err(ApiError::invalid(advice).at(text::head(&name, 64)));
                    }
                }
                form.fields.insert(name, String::from_utf8_lossy(&value).into_owned());
                continue;
            };
            let (file, path) = caller.temporary_file()?.into_parts();
            let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
            while let Some(chunk) = part.chunk().await.map_err(malformed)? {
                file.write_all(&chunk).await?;
            }
            file.flush().await?;
            form.files.push((name, path));
        }
        Ok(form)
    }

    pub fn only_file(&mut self) -> Result<(String, TempPath), ApiError> {
        self.files
            .pop()
            .filter(|_| self.files.is_empty())
            .ok_or_else(|| ApiError::invalid("expected one file").at("file"))
    }
}

impl Caller {
    /// Where the daemon's next start deletes it, should this one die.
    fn temporary_file(&self) -> std::io::Result<NamedTempFile> {
        let folder = self.gateway.services.paths.state_dir.join("ephemeral");
        fs::create_dir_all(&folder)?;
        NamedTempFile::new_in(folder)
    }

    /// An uploaded file's name, and a copy of it.
    pub(super) fn copy_file(&self, id: &str) -> Result<(String, TempPath), ApiError> {
        let ((name, path), copy) = (self.file(id)?, self.temporary_file()?.into_temp_path());
        block_in_place(|| fs::copy(path, &copy))?;
        Ok((name, copy))
    }

    fn file(&self, id: &str) -> Result<(String, PathBuf), ApiError> {
        let name = self.shelf(KIND).get(id)?.shown["filename"].as_str().unwrap_or_default().to_owned();
        Ok((name, self.shelf(KIND).folder(id).join("content")))
    }
}

pub async fn create(caller: Caller, request: Request) -> Result<Json, ApiError> {
    let mut form = Form::read(&caller, request, MAX_UPLOAD_BYTES).await?;
    let (name, upload) = form.only_file()?;
    let lifetime = form.fields.get("expires_after[seconds]").map(|seconds| seconds.parse::<u32>()).transpose();
    let lifetime = lifetime.map_err(|_| ApiError::invalid("expected a number of seconds").at("expires_after"))?;
    let (id, expires) = (new_id("file"), lifetime.map(|seconds| now() + u64::from(seconds)));
    let shown = json!({
        "id": id, "object": "file", "bytes": upload.metadata()?.len(), "created_at": now(), "expires_at": expires,
        "filename": name, "purpose": form.fields.get("purpose").map_or("user_data", String::as_str), "status": "processed",
    });
    let folder = caller.shelf(KIND).folder(&id);
    block_in_place(|| {
        fs::create_dir_all(&folder)?;
        fs::File::open(&upload)?.sync_all()?;
        upload.persist(folder.join("content"))?;
        folder.ancestors().take(2).try_for_each(files::sync_folder)
    })?;
    let row = Row { id, expires, shown, ..Row::default() };
    caller.shelf(KIND).put([&row], Survives::PowerCut)?;
    Ok(Json(row.shown))
}

pub async fn list(caller: Caller, page: Page) -> Result<Json, ApiError> {
    page.of(caller.shelf(KIND).list()?)
}

pub async fn get(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    Ok(Json(caller.shelf(KIND).get(&id)?.shown))
}

pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    caller.delete(KIND, &id, "file").await
}

pub async fn content(caller: Caller, Path(id): Path<String>) -> Result<Response, ApiError> {
    download(fs::File::open(caller.file(&id)?.1)?)
}

pub fn download(file: fs::File) -> Result<Response, ApiError> {
    let length = file.metadata()?.len();
    let body = Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(length), 256 << 10));
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream".into()), (header::CONTENT_LENGTH, length.to_string())];
    Ok((headers, body).into_response())
}

/// Puts the content of the files that items name by id into the items. With a container, a file that is
/// no image goes there instead.
pub fn resolve_files(caller: &Caller, items: &mut [Value], container: Option<&Container>) -> Result<(), ApiError> {
    let fields = items.iter_mut().filter_map(Value::as_object_mut).flat_map(|item| item.values_mut());
    let mut total = 0;
    for part in fields.filter_map(Value::as_array_mut).flatten() {
        let Some(id) = part["file_id"].as_str() else { continue };
        let is_image = part["type"] == "input_image";
        if let Some(container) = container.filter(|_| !is_image) {
            let shown = container.add_uploaded(caller, id)?;
            *part = json!({"type": "input_text", "text": format!("[The file {} is in the container]", shown["path"])});
            continue;
        }
        let (name, path) = caller.file(id)?;
        total += path.metadata()?.len();
        if total > MAX_INLINE_BYTES {
            let limit = format!("the files in a prompt may have {} MiB: use the hosted shell", MAX_INLINE_BYTES >> 20);
            return Err(ApiError::invalid(limit).at("input"));
        }
        let bytes = block_in_place(|| fs::read(path))?;
        let kind =
            image_type(&bytes).unwrap_or(if bytes.starts_with(b"%PDF") { "application/pdf" } else { "text/plain" });
        let data = format!("data:{kind};base64,{}", BASE64_STANDARD.encode(&bytes));
        *part = match is_image {
            true => {
                json!({"type": "input_image", "image_url": data, "detail": part["detail"].as_str().unwrap_or("auto")})
            }
            false => json!({"type": "input_file", "filename": name, "file_data": data}),
        };
    }
    Ok(())
}
