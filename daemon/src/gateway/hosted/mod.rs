//! The hosted environment: uploaded files, skills, containers, and the shell that works in one.

mod container_files;
mod containers;
mod files;
mod shell;
mod skills;

use std::sync::Arc;

use axum::{
    Router,
    routing::{get, post},
};
use serde_json::{Value, json};

pub use self::{
    containers::{Container, Containers},
    files::resolve_files,
};
use super::{
    Caller,
    error::ApiError,
    fields::{Fields, elements},
};

pub fn routes() -> Router {
    Router::new()
        .route("/files", post(files::create).get(files::list))
        .route("/files/{id}", get(files::get).delete(files::delete))
        .route("/files/{id}/content", get(files::content))
        .route("/containers", post(containers::create).get(containers::list))
        .route("/containers/{id}", get(containers::get).delete(containers::delete))
        .route("/containers/{id}/files", post(container_files::create).get(container_files::list))
        .route("/containers/{id}/files/{file}", get(container_files::get).delete(container_files::delete))
        .route("/containers/{id}/files/{file}/content", get(container_files::content))
        .route("/skills", post(skills::create).get(skills::list))
        .route("/skills/{id}", get(skills::get).post(skills::update).delete(skills::delete))
        .route("/skills/{id}/content", get(skills::content))
        .route("/skills/{id}/versions", post(skills::create_version).get(skills::list_versions))
        .route("/skills/{id}/versions/{version}", get(skills::get_version).delete(skills::delete_version))
        .route("/skills/{id}/versions/{version}/content", get(skills::version_content))
}

/// The container of the request's hosted shell, if it has one. The tool then only refers to it, so no
/// secret goes further.
pub async fn attach(
    caller: &Caller,
    request: &mut Fields,
    earlier: &[Value],
    input: &[Value],
) -> Result<Option<Arc<Container>>, ApiError> {
    let tools = elements(request.get("tools"));
    let is_hosted = |tool: &Value| {
        tool["type"] == "shell" && tool["environment"]["type"].as_str().is_some_and(|kind| kind != "local")
    };
    let Some(place) = tools.iter().position(is_hosted) else { return Ok(None) };
    caller.require_hosted()?;
    if tools.iter().filter(|tool| tool["type"] == "shell" || tool["name"] == "shell").count() > 1 {
        return Err(ApiError::invalid("the hosted shell takes the name `shell`: rename the other tool").at("tools"));
    }

    let environment = &mut request.0["tools"][place]["environment"];
    let mut settings = Fields::of(environment.take())?;
    let container = async {
        match settings.require::<String>("type")?.as_str() {
            "container_reference" => caller.container(&settings.require::<String>("container_id")?),
            "container_auto" => {
                let last =
                    earlier.iter().chain(input).rev().find_map(|item| item["environment"]["container_id"].as_str());
                caller.automatic_container(last, settings).await
            }
            _ => Err(ApiError::invalid("expected `container_auto`, `container_reference` or `local`").at("type")),
        }
    };
    let container = container.await.map_err(|error| error.at(&format!("tools[{place}].environment")))?;
    if !container.has_its_secrets {
        return Err(ApiError::invalid("the container's secrets were lost when the daemon restarted: create another"));
    }
    *environment = json!({"type": "container_reference", "container_id": container.id});
    Ok(Some(container))
}

impl Caller {
    fn require_hosted(&self) -> Result<(), ApiError> {
        let advice =
            "this key may not use the hosted environment: pass --hosted to `agentctl gateway add` or `agentctl exec`";
        self.key.info.rights.hosted.then_some(()).ok_or_else(|| ApiError::forbidden(advice))
    }
}
