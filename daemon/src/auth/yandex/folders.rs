//! Finding the folder that pays for a login's requests.

use agentd_protocol::rpc::RpcError;
use anyhow::{Result, bail};
use serde_json::Value;

use super::address;
use crate::auth::{Attempt, Error, ErrorKind, exchange::Exchange, key, login::Token};

const RESOURCE_MANAGER_URL: &str = "https://resource-manager.api.cloud.yandex.net/resource-manager/v1";

/// Bounds what a server that repeats itself can cost.
const MAX_PAGES: usize = 100;

/// An API key has no `token`, and can list nothing.
pub async fn choose(attempt: &Attempt<'_>, token: Option<&Token>) -> Result<String> {
    let id = match (&attempt.request.folder, &attempt.auth.folder) {
        (Some(asked), Some(configured)) if asked != configured => {
            bail!(RpcError::invalid(format!("the config names the folder {configured}: change `auth.folder` there")))
        }
        (Some(id), _) | (_, Some(id)) => id.clone(),
        (None, None) => ask(attempt, token).await?,
    };
    let id = key::trim(&id);
    if id.is_empty() || !id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        bail!(RpcError::invalid("a folder's id holds only letters and digits: `yc config get folder-id` prints yours"));
    }
    Ok(id.to_owned())
}

async fn ask(attempt: &Attempt<'_>, token: Option<&Token>) -> Result<String> {
    let dialog = attempt.dialog;
    let mut folders = Vec::new();
    if let Some(token) = token {
        for cloud in list(attempt, token, "clouds", None).await? {
            let active = list(attempt, token, "folders", cloud["id"].as_str())
                .await?
                .into_iter()
                .filter(|folder| folder["status"] == "ACTIVE");
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            folders.extend(active.map(|folder| {
                let id = text(&folder["id"]);
                (format!("{id} ({} in {})", text(&folder["name"]), text(&cloud["name"])), id)
            }));
        }
    }
    let (labels, mut ids): (Vec<_>, Vec<_>) = folders.into_iter().unzip();
    let index = match labels.as_slice() {
        [] => {
            let instead = "this login can list no folder: pass --folder ID, as `yc config get folder-id` prints it";
            return Ok(dialog.ask("The id of the folder that pays", instead).await?);
        }
        [only] => {
            dialog.say(format!("The folder {only} pays.")).await;
            0
        }
        _ => {
            let instead = format!("several folders could pay, so pass --folder with one of {}", labels.join(", "));
            dialog.choose("The folder that pays", &labels, None, &instead).await?
        }
    };
    Ok(ids.swap_remove(index))
}

/// Every page of a listing. A role on one folder alone does not allow any, which is no error.
async fn list(attempt: &Attempt<'_>, token: &Token, what: &str, cloud: Option<&str>) -> Result<Vec<Value>, Error> {
    let (mut found, mut page_token) = (Vec::new(), None::<String>);
    for _ in 0..MAX_PAGES {
        let mut url = address(attempt.auth.resource_manager_url.as_ref(), RESOURCE_MANAGER_URL).join(what);
        let query = [("pageSize", Some("1000")), ("cloudId", cloud), ("pageToken", page_token.as_deref())];
        url.0.query_pairs_mut().extend_pairs(query.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let page = match Exchange::get(&attempt.route, &url)?.authorization("Bearer", &token.value).send().await {
            Err(Error { kind: ErrorKind::Refused { status: 403, .. }, .. }) => break,
            page => page?,
        };
        found.extend(page[what].as_array().into_iter().flatten().cloned());
        page_token = page["nextPageToken"].as_str().filter(|next| !next.is_empty()).map(String::from);
        if page_token.is_none() {
            break;
        }
    }
    Ok(found)
}
