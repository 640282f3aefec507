//! Downloads from Hugging Face, which resume and are checked against the hub's own hashes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use agentd_protocol::{method::Env, rpc::RpcError};
use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderMap},
};
use serde::Deserialize;
use tokio::{
    fs::File,
    io::AsyncWriteExt,
    time::{sleep, timeout},
};

use crate::{
    config::HttpUrl,
    dialog::Dialog,
    http::{self, Route},
};

const ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 5;
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A broken download is taken up again for as long as that brings more of it, and this often when it does not.
const MAX_FRUITLESS_RETRIES: u32 = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);

const SHARD_INDEX: &str = "model.safetensors.index.json";
const MAX_INDEX_BYTES: u64 = 32 << 20;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Hub<'a> {
    endpoint: HttpUrl,
    route: &'a Route,
}

pub struct Remote {
    pub name: String,
    pub bytes: u64,
    url: Url,
    /// SHA-256 or, for a small file that git holds itself, git's SHA-1.
    hash: String,
}

/// The hub answers, but will not give this model. Another one may do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

impl<'a> Hub<'a> {
    pub fn new(route: &'a Route, env: &Env) -> Result<Self, RpcError> {
        let endpoint = env.get("HF_ENDPOINT").filter(|endpoint| !endpoint.is_empty()).map_or(ENDPOINT, String::as_str);
        let endpoint =
            endpoint.to_owned().try_into().map_err(|problem| RpcError::invalid(format!("HF_ENDPOINT: {problem}")))?;
        Ok(Self { endpoint, route })
    }

    pub async fn look_up(&self, repository: &str, revision: &str, file: &str) -> Result<Remote> {
        let url = self.endpoint.join(&format!("{repository}/resolve/{revision}/{file}")).0;
        let (response, hops) = self.follow(Method::HEAD, &url, 0).await?;
        // The hub names a large file's hash as it redirects. The storage behind it has tags of its own.
        let first = |name: &str| hops.iter().find_map(|headers| headers.get(name)?.to_str().ok());
        let hash =
            first("x-linked-etag").or(first("etag")).unwrap_or_default().trim_start_matches("W/").trim_matches('"');
        let length = response.headers().get(header::CONTENT_LENGTH).and_then(|length| length.to_str().ok());
        let bytes = first("x-linked-size").or(length).and_then(|bytes| bytes.parse().ok());
        let is_hash = hex::decode(hash).is_ok_and(|hash| [20, 32].contains(&hash.len()));
        let bytes = bytes
            .filter(|_| is_hash)
            .with_context(|| format!("the hub gives no size and hash for {file}, so it cannot be checked"))?;
        Ok(Remote { name: file.rsplit('/').next().unwrap_or(file).to_owned(), bytes, url, hash: hash.to_lowercase() })
    }

    /// The weights, in one file or in shards, with their settings and their tokenizer.
    pub async fn look_up_safetensors(&self, repository: &str, revision: &str) -> Result<Vec<Remote>> {
        let mut remotes = Vec::new();
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
            remotes.push(self.look_up(repository, revision, file).await?);
        }
        match self.look_up(repository, revision, "model.safetensors").await {
            Err(error) if error.is::<Unavailable>() => {
                let index = self.look_up(repository, revision, SHARD_INDEX).await?;
                for shard in self.shards_in(&index).await? {
                    remotes.push(self.look_up(repository, revision, &shard).await?);
                }
                remotes.push(index);
            }
            whole => remotes.push(whole?),
        }
        Ok(remotes)
    }

    async fn shards_in(&self, index: &Remote) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        ensure!(index.bytes <= MAX_INDEX_BYTES, "{SHARD_INDEX} is larger than any model's");
        let (response, _) = self.follow(Method::GET, &index.url, 0).await?;
        let body = timeout(IDLE_TIMEOUT, response.bytes()).await.context("the hub has gone silent")??;
        let index: Index = serde_json::from_slice(&body).with_context(|| format!("{SHARD_INDEX} is damaged"))?;
        let shards: BTreeSet<_> = index.weight_map.into_values().collect();
        let is_plain = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_shard = |name: &String| is_plain(name) && name.ends_with(".safetensors");
        ensure!(shards.iter().all(is_shard), "{SHARD_INDEX} names a file that is no shard");
        Ok(shards)
    }

    /// Fetches what is missing of the file, and returns its SHA-256.
    pub async fn download(&self, remote: &Remote, folder: &Path, dialog: &Dialog) -> Result<String> {
        let path = remote.path_in(folder);
        let mut fruitless = 0;
        while let missing @ 1.. = remote.missing_bytes(folder) {
            let Err(error) = self.fetch(remote, &path, dialog).await else { break };
            if remote.missing_bytes(folder) < missing {
                continue;
            }
            if fruitless == MAX_FRUITLESS_RETRIES || error.is::<io::Error>() {
                return Err(error.context(format!("the download of {} failed, so run the command again", remote.name)));
            }
            sleep(FIRST_RETRY_DELAY * 2u32.pow(fruitless)).await;
            fruitless += 1;
        }
        let sha256 = sha256_of(&path).await?;
        let hash = match remote.hash.len() == sha256.len() {
            true => sha256.clone(),
            false => hash_of(&path, &SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", remote.bytes)).await?,
        };
        if hash != remote.hash {
            bail!("{} does not match the hub's hash: the same command downloads it again", remote.name);
        }
        Ok(sha256)
    }

    async fn fetch(&self, remote: &Remote, path: &Path, dialog: &Dialog) -> Result<()> {
        let cannot_write =
            |error: io::Error| anyhow!(error).context(format!("cannot write {}, so make room there", path.display()));
        let mut file = File::options().create(true).append(true).open(path).await.map_err(cannot_write)?;
        let mut done = file.metadata().await?.len();
        let (mut response, _) = self.follow(Method::GET, &remote.url, done).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0).await?;
            done = 0;
        }
        let mut reported = Instant::now();
        dialog.progress(&remote.name, done, remote.bytes).await;
        while done < remote.bytes {
            let chunk = timeout(IDLE_TIMEOUT, response.chunk()).await.context("the hub has gone silent")?;
            let chunk = chunk
                .map_err(|error| anyhow!(http::root_cause(&error.without_url())))?
                .context("the connection closed")?;
            file.write_all(&chunk).await.and(file.flush().await).map_err(cannot_write)?;
            done += chunk.len() as u64;
            if reported.elapsed() > PROGRESS_INTERVAL || done >= remote.bytes {
                dialog.progress(&remote.name, done, remote.bytes).await;
                reported = Instant::now();
            }
        }
        Ok(())
    }

    /// The last response, and the headers of each on the way.
    async fn follow(&self, method: Method, url: &Url, from_byte: u64) -> Result<(Response, Vec<HeaderMap>)> {
        let (mut next, mut hops) = (url.clone(), Vec::new());
        loop {
            let mut request = self.route.client(&next)?.request(method.clone(), next.clone());
            if from_byte > 0 {
                request = request.header(header::RANGE, format!("bytes={from_byte}-"));
            }
            let response =
                timeout(IDLE_TIMEOUT, request.send()).await.context("the hub does not answer")?.map_err(|error| {
                    let cause = self.route.unreachable(&next, error).message;
                    anyhow!("{cause}. Check the network and try again, or name a model file with --model FILE")
                })?;
            hops.push(response.headers().clone());
            let location =
                response.headers().get(header::LOCATION).and_then(|location| next.join(location.to_str().ok()?).ok());
            match (response.status().as_u16(), location) {
                (200..=299, _) => return Ok((response, hops)),
                (300..=399, Some(location)) => next = location,
                (401 | 403 | 404, _) => {
                    bail!(Unavailable(format!("the hub answers HTTP {} for {}", response.status(), url.path())))
                }
                _ => bail!("the hub answers HTTP {}: try again later", response.status()),
            }
            ensure!(hops.len() <= MAX_REDIRECTS, "the hub redirects without end");
        }
    }
}

impl Remote {
    /// Named by its hash, so that a part of one version is never continued with another.
    pub fn path_in(&self, folder: &Path) -> PathBuf {
        folder.join(&self.hash)
    }

    pub fn missing_bytes(&self, folder: &Path) -> u64 {
        self.bytes.saturating_sub(self.path_in(folder).metadata().map_or(0, |file| file.len()))
    }
}

pub async fn sha256_of(path: &Path) -> Result<String> {
    hash_of(path, &SHA256, String::new()).await
}

async fn hash_of(path: &Path, algorithm: &'static Algorithm, prefix: String) -> Result<String> {
    let mut file = fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let hash = move || {
        let (mut context, mut buffer) = (digest::Context::new(algorithm), vec![0; 1 << 20]);
        context.update(prefix.as_bytes());
        while let count @ 1.. = file.read(&mut buffer)? {
            context.update(&buffer[..count]);
        }
        Ok(hex::encode(context.finish()))
    };
    tokio::task::spawn_blocking(hash).await?
}
