//! `/v1/skills`. Each skill has a library to itself, since two may have one name.

use std::fs;

use axum::{
    extract::{Path, Request},
    http::header,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::files::Form;
use crate::{
    equipment::skills::{Bundle, Library, Skill},
    gateway::{
        Caller,
        catalog::{Row, Survives},
        delivery::Json,
        error::ApiError,
        fields::Fields,
        new_id, now,
        page::Page,
        unix_secs,
    },
};

const KIND: &str = "skill";

/// A little above what a bundle may hold, which then says so itself.
const MAX_UPLOAD_BYTES: usize = 64 << 20;

struct Stored<'a> {
    caller: &'a Caller,
    id: String,
    name: String,
    created_at: u64,
    library: Library,
}

impl<'a> Stored<'a> {
    fn open(caller: &'a Caller, id: String) -> Result<Self, ApiError> {
        caller.require_hosted()?;
        let shown = caller.shelf(KIND).get(&id)?.shown;
        let name = shown["name"].as_str().unwrap_or_default().to_owned();
        Ok(Self::new(caller, id, name, shown["created_at"].as_u64().unwrap_or_default()))
    }

    fn new(caller: &'a Caller, id: String, name: String, created_at: u64) -> Self {
        Self { library: Library::new(caller.shelf(KIND).folder(&id)), caller, id, name, created_at }
    }

    /// A number, `latest`, or the default.
    fn version(&self, version: Option<&str>) -> Result<Skill, ApiError> {
        let versions = self.library.versions(&self.name)?;
        let find = |wanted: &str| {
            let found = versions.iter().rev().find(|version| wanted == "latest" || version.to_string() == wanted);
            found.copied().ok_or_else(|| ApiError::not_found(format!("the skill's versions are {versions:?}")))
        };
        Ok(self.library.get(&self.name, version.map(find).transpose()?)?)
    }

    /// Brings the row up to date with the library.
    fn save(&self) -> Result<Json, ApiError> {
        let (default, latest) = (self.version(None)?, self.version(Some("latest"))?);
        let shown = json!({
            "id": self.id, "object": "skill", "created_at": self.created_at, "name": self.name,
            "description": default.manifest.description, "default_version": number(&default), "latest_version": number(&latest),
        });
        let row = Row { id: self.id.clone(), shown, ..Row::default() };
        self.caller.shelf(KIND).put([&row], Survives::PowerCut)?;
        Ok(Json(row.shown))
    }

    fn show(&self, skill: &Skill) -> Result<Value, ApiError> {
        let created_at = unix_secs(skill.folder.metadata()?.modified()?);
        Ok(json!({
            "id": format!("{}_v{}", self.id, number(skill)), "object": "skill.version", "skill_id": self.id,
            "version": number(skill), "created_at": created_at, "name": self.name, "description": skill.manifest.description,
        }))
    }

    fn download(&self, version: Option<&str>) -> Result<Response, ApiError> {
        let zip = block_in_place(|| Ok::<_, ApiError>(bundle_of(&self.version(version)?)?.to_zip()?))?;
        Ok(([(header::CONTENT_TYPE, "application/zip")], zip).into_response())
    }
}

/// The skill that an entry of a container's `skills` names or holds.
pub fn attached(caller: &Caller, mut skill: Fields) -> Result<Bundle, ApiError> {
    if skill.get("type") == "inline" {
        let zip = BASE64_STANDARD.decode(skill.require::<Fields>("source")?.require::<String>("data")?);
        return Ok(Bundle::from_zip(&zip.map_err(|_| ApiError::invalid("expected base64").at("source.data"))?)?);
    }
    let version = version_in(&mut skill, "version");
    bundle_of(&Stored::open(caller, skill.require("skill_id")?)?.version(version.as_deref())?)
}

pub async fn create(caller: Caller, request: Request) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    let bundle = read_bundle(&Form::read(&caller, request, MAX_UPLOAD_BYTES).await?)?;
    let stored = Stored::new(&caller, new_id("skill"), bundle.manifest.name.clone(), now());
    block_in_place(|| stored.library.add(&bundle, true))?;
    stored.save()
}

pub async fn list(caller: Caller, page: Page) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    page.of(caller.shelf(KIND).list()?)
}

pub async fn get(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    Ok(Json(caller.shelf(KIND).get(&id)?.shown))
}

pub async fn update(caller: Caller, Path(id): Path<String>, mut request: Fields) -> Result<Json, ApiError> {
    let stored = Stored::open(&caller, id)?;
    let skill = stored.version(version_in(&mut request, "default_version").as_deref())?;
    block_in_place(|| stored.library.set_default(&stored.name, skill.version.unwrap_or_default()))?;
    stored.save()
}

pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    caller.delete(KIND, &id, "skill.deleted").await
}

pub async fn content(caller: Caller, Path(id): Path<String>) -> Result<Response, ApiError> {
    Stored::open(&caller, id)?.download(None)
}

pub async fn create_version(caller: Caller, Path(id): Path<String>, request: Request) -> Result<Json, ApiError> {
    let stored = Stored::open(&caller, id)?;
    let form = Form::read(&caller, request, MAX_UPLOAD_BYTES).await?;
    let bundle = read_bundle(&form)?;
    if bundle.manifest.name != stored.name {
        let (ours, theirs) = (&stored.name, &bundle.manifest.name);
        return Err(ApiError::invalid(format!(
            "a version of `{ours}` cannot be named `{theirs}`: create another skill"
        )));
    }
    let is_default = form.fields.get("default").is_some_and(|value| value == "true");
    let skill = block_in_place(|| stored.library.add(&bundle, is_default))?;
    stored.save()?;
    stored.show(&skill).map(Json)
}

pub async fn list_versions(caller: Caller, Path(id): Path<String>, page: Page) -> Result<Json, ApiError> {
    let stored = Stored::open(&caller, id)?;
    let show = |version| stored.show(&stored.library.get(&stored.name, Some(version))?);
    page.of(stored.library.versions(&stored.name)?.into_iter().map(show).collect::<Result<_, _>>()?)
}

pub async fn get_version(caller: Caller, Path((id, version)): Path<(String, String)>) -> Result<Json, ApiError> {
    let stored = Stored::open(&caller, id)?;
    stored.show(&stored.version(Some(&version))?).map(Json)
}

/// The last version takes the skill with it.
pub async fn delete_version(caller: Caller, Path((id, version)): Path<(String, String)>) -> Result<Json, ApiError> {
    let stored = Stored::open(&caller, id)?;
    let skill = stored.version(Some(&version))?;
    let id = stored.show(&skill)?["id"].take();
    if stored.library.versions(&stored.name)?.len() == 1 {
        caller.delete(KIND, &stored.id, "skill.deleted").await?;
    } else {
        block_in_place(|| stored.library.remove(&stored.name, skill.version))?;
        stored.save()?;
    }
    Ok(Json(json!({"id": id, "object": "skill.version.deleted", "deleted": true, "version": number(&skill)})))
}

pub async fn version_content(
    caller: Caller,
    Path((id, version)): Path<(String, String)>,
) -> Result<Response, ApiError> {
    Stored::open(&caller, id)?.download(Some(&version))
}

/// One zip, or the files of a folder.
fn read_bundle(form: &Form) -> Result<Bundle, ApiError> {
    block_in_place(|| {
        let files = form.files.iter().map(|(name, path)| fs::read(path).map(|bytes| (name.clone(), bytes)));
        let files: Vec<_> = files.collect::<Result<_, _>>()?;
        match &files[..] {
            [(_, zip)] if zip.starts_with(b"PK") => Ok(Bundle::from_zip(zip)?),
            _ => Ok(Bundle::from_files(files)?),
        }
    })
}

fn bundle_of(skill: &Skill) -> Result<Bundle, ApiError> {
    let mut bundle = Bundle::from_path(&skill.folder)?;
    // Without a name in its front matter, it would be called after the version's folder.
    bundle.manifest = skill.manifest.clone();
    Ok(bundle)
}

/// Clients write it as a string or as a number.
fn version_in(fields: &mut Fields, name: &str) -> Option<String> {
    let version = fields.value(name);
    version.as_str().map(String::from).or(version.as_u64().map(|number| number.to_string()))
}

fn number(skill: &Skill) -> String {
    skill.version.unwrap_or_default().to_string()
}
