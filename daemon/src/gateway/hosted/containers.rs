//! `/v1/containers`. A container's files and skills are on disk, and its secrets and processes in memory.

use std::{collections::HashMap, fs, num::NonZeroU32, path::PathBuf, sync::Arc};

use agentd_protocol::rpc::RpcError;
use anyhow::Result;
use axum::extract::Path;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::skills;
use crate::{
    config::sandbox::HostRule,
    conversation::guest::Computer,
    equipment::skills::{Library, Skill},
    files,
    gateway::{
        Caller,
        catalog::{Catalog, Row, Survives},
        delivery::Json,
        error::ApiError,
        fields::{Fields, elements},
        new_id, now,
        page::Page,
    },
    sandbox::{Limits, Policy, Rules, Secret, Upstream},
};

const KIND: &str = "container";
const DEFAULT_MINUTES: u32 = 20;
const MEMORY_LIMITS: [(&str, u64); 4] = [("1g", 1 << 10), ("4g", 4 << 10), ("16g", 16 << 10), ("64g", 64 << 10)];

/// The name of those that `container_auto` makes.
const AUTOMATIC: &str = "auto";

/// Those that this daemon has used, by id.
#[derive(Default)]
pub struct Containers(Mutex<HashMap<String, Arc<Container>>>);

pub struct Container {
    pub id: String,
    owner: String,
    pub(super) folder: PathBuf,
    pub(super) computer: Arc<Computer>,
    pub(super) skills: Vec<Skill>,
    /// As the API shows it, with its secrets' names and domains.
    pub(super) network: Value,
    /// False once a restart has taken the values of its secrets.
    pub(super) has_its_secrets: bool,
    /// Of the settings that it was made with, secrets included.
    digest: Option<blake3::Hash>,
    pub(super) deleted: CancellationToken,
}

impl Containers {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Stops those that are gone from the catalog, and keeps those that a request is using from expiring.
    pub async fn stop_unused(&self, catalog: &Catalog) -> Result<()> {
        let all: Vec<_> = self.0.lock().values().cloned().collect();
        for container in all {
            let shelf = catalog.shelf(&container.owner, KIND);
            let row =
                shelf.find(&container.id)?.filter(|row| row.expires != Some(0) && !container.deleted.is_cancelled());
            let is_in_use = Arc::strong_count(&container) > 2;
            match row {
                Some(row) if is_in_use => shelf.put([&active(row)], Survives::Crash)?,
                Some(row) if row.expires > Some(now()) => {}
                _ => {
                    self.0.lock().retain(|_, known| !Arc::ptr_eq(known, &container));
                    container.stop().await?;
                }
            }
        }
        Ok(())
    }
}

impl Container {
    async fn stop(&self) -> Result<()> {
        self.deleted.cancel();
        self.computer.stop().await;
        Ok(block_in_place(|| self.computer.policy.folders.remove_scratch())?)
    }
}

impl Caller {
    /// Each use puts off its expiry.
    pub(super) fn container(&self, id: &str) -> Result<Arc<Container>, ApiError> {
        self.require_hosted()?;
        let row = active(self.shelf(KIND).get(id)?);
        self.shelf(KIND).put([&row], Survives::Crash)?;
        let known = self.gateway.containers.0.lock().get(id).cloned();
        let Some(container) = known else {
            let opened = Arc::new(self.open_container(&row.shown, Vec::new(), None)?);
            return Ok(self.gateway.containers.0.lock().entry(id.to_owned()).or_insert(opened).clone());
        };
        Ok(container)
    }

    /// A conversation goes on in the container that it last used, while that lasts.
    pub(super) async fn automatic_container(
        &self,
        last: Option<&str>,
        settings: Fields,
    ) -> Result<Arc<Container>, ApiError> {
        let is_automatic = |id: &&str| self.shelf(KIND).get(id).is_ok_and(|row| row.shown["name"] == AUTOMATIC);
        let Some(id) = last.filter(is_automatic) else { return self.set_up(new_id("cntr"), AUTOMATIC, settings) };
        let container = self.container(id)?;
        if container.digest == Some(digest(&settings)) {
            return Ok(container);
        }
        container.stop().await?;
        self.gateway.containers.0.lock().remove(id);
        self.set_up(id.to_owned(), AUTOMATIC, settings)
    }

    fn set_up(&self, id: String, name: &str, mut settings: Fields) -> Result<Arc<Container>, ApiError> {
        let digest = digest(&settings);
        let minutes =
            settings.or_default::<Fields>("expires_after")?.take("minutes")?.map_or(DEFAULT_MINUTES, NonZeroU32::get);
        let (network, secrets) =
            read_network(settings.or_default("network_policy")?).map_err(|error| error.at("network_policy"))?;
        let memory: Option<String> = settings.take("memory_limit")?;
        if memory.as_ref().is_some_and(|memory| MEMORY_LIMITS.iter().all(|(name, _)| name != memory)) {
            return Err(ApiError::invalid("expected 1g, 4g, 16g or 64g").at("memory_limit"));
        }
        let shown = json!({
            "id": id, "object": "container", "name": name, "created_at": now(), "status": "running",
            "expires_after": {"anchor": "last_active_at", "minutes": minutes}, "memory_limit": memory, "network_policy": network,
        });
        let (shelf, row) = (self.shelf(KIND), active(Row { id, shown, ..Row::default() }));
        let is_new = shelf.find(&row.id)?.is_none();
        let furnish = || {
            // First, so that whatever a failure leaves in its folder expires with it.
            shelf.put([&row], Survives::PowerCut)?;
            let folder = shelf.folder(&row.id);
            fs::create_dir_all(folder.join("data"))?;
            files::remove_tree(&folder.join("skills"))?;
            let library = Library::new(folder.join("skills"));
            settings.each("skills", |skill| Ok(library.add(&skills::attached(self, skill)?, true).map(drop)?))?;
            let container = Arc::new(self.open_container(&row.shown, secrets, Some(digest))?);
            for file in settings.or_default::<Vec<String>>("file_ids")? {
                container.add_uploaded(self, &file).map_err(|error| error.at("file_ids"))?;
            }
            self.gateway.containers.0.lock().insert(row.id.clone(), container.clone());
            Ok(container)
        };
        block_in_place(furnish).inspect_err(|_: &ApiError| drop(is_new.then(|| shelf.expire(&row.id))))
    }

    /// Of the user's config, only what narrows the sandbox counts.
    fn open_container(
        &self,
        shown: &Value,
        secrets: Vec<Secret>,
        digest: Option<blake3::Hash>,
    ) -> Result<Container, ApiError> {
        let (services, config) = (&self.gateway.services, self.config.sandbox(None));
        let (id, network) = (shown["id"].as_str().unwrap_or_default(), shown["network_policy"].clone());
        let folder = self.shelf(KIND).folder(id);
        let memory = MEMORY_LIMITS.iter().find(|(name, _)| shown["memory_limit"] == *name).map(|(_, mib)| *mib);
        let has_its_secrets = secrets.len() == elements(&network["domain_secrets"]).len();
        let mut policy = Policy {
            hosts: Rules { allow: allowed_hosts(&network)?, deny: config.deny_hosts },
            secrets,
            upstream: Upstream::from_env(&self.key.env),
            limits: Limits {
                processes: config.max_processes.map(Into::into),
                memory_mib: memory.into_iter().chain(config.max_memory_mib.map(Into::into)).min(),
            },
            ..Policy::bare(&services.paths, config.bubblewrap)
        };
        policy.folders.data = folder.join("data");
        let library = Library::new(folder.join("skills"));
        let skills = library.names().iter().map(|name| library.get(name, None)).collect::<Result<Vec<_>>>()?;
        skills.iter().for_each(|skill| skill.mount(&mut policy));
        Ok(Container {
            id: id.to_owned(),
            owner: self.key.id.clone(),
            computer: Computer::new(services, policy),
            deleted: self.key.revoked.child_token(),
            folder,
            skills,
            network,
            has_its_secrets,
            digest,
        })
    }
}

pub async fn create(caller: Caller, mut request: Fields) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    let container = caller.set_up(new_id("cntr"), &request.require::<String>("name")?, request)?;
    Ok(Json(caller.shelf(KIND).get(&container.id)?.shown))
}

pub async fn list(caller: Caller, page: Page) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    page.of(caller.shelf(KIND).list()?)
}

pub async fn get(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    caller.container(&id)?;
    Ok(Json(caller.shelf(KIND).get(&id)?.shown))
}

pub async fn delete(caller: Caller, Path(id): Path<String>) -> Result<Json, ApiError> {
    caller.require_hosted()?;
    caller.delete(KIND, &id, "container.deleted").await
}

/// The policy without its secrets' values, and the secrets.
fn read_network(mut policy: Fields) -> Result<(Value, Vec<Secret>), ApiError> {
    match policy.take::<String>("type")?.as_deref() {
        None | Some("disabled") => return Ok((json!({"type": "disabled"}), Vec::new())),
        Some("allowlist") => {}
        Some(_) => return Err(ApiError::invalid("expected `allowlist` or `disabled`").at("type")),
    }
    let domains: Vec<String> = policy.require("allowed_domains")?;
    let (mut named, mut secrets) = (Vec::new(), Vec::new());
    policy.each("domain_secrets", |mut secret| {
        let (name, domain): (String, String) = (secret.require("name")?, secret.require("domain")?);
        if !domains.contains(&domain) {
            return Err(ApiError::invalid("it has to be one of `allowed_domains`").at("domain"));
        }
        named.push(json!({"name": name, "domain": domain}));
        secrets.push(Secret::new(&name, vec![domain], secret.get("value").as_str().unwrap_or_default())?);
        Ok(())
    })?;
    let shown = json!({"type": "allowlist", "allowed_domains": domains, "domain_secrets": named});
    allowed_hosts(&shown).map_err(|error| error.at("allowed_domains"))?;
    Ok((shown, secrets))
}

fn allowed_hosts(network: &Value) -> Result<Vec<HostRule>, ApiError> {
    let domains = elements(&network["allowed_domains"]).iter().filter_map(Value::as_str);
    let rule = |domain: &str| match domain.starts_with('@') {
        true => Err(format!("`{domain}` is no domain")),
        false => domain.to_owned().try_into(),
    };
    Ok(domains.map(rule).collect::<Result<_, String>>().map_err(RpcError::invalid)?)
}

fn active(mut row: Row) -> Row {
    row.shown["last_active_at"] = now().into();
    row.expires = Some(now() + 60 * row.shown["expires_after"]["minutes"].as_u64().unwrap_or_default());
    row
}

fn digest(settings: &Fields) -> blake3::Hash {
    blake3::hash(&serde_json::to_vec(&settings.0).unwrap_or_default())
}
