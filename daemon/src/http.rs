//! HTTP clients: one for each way of reaching a provider, kept so that connections are reused.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Display,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use agentd_protocol::{method::Env, paths::read_small_file, rpc::RpcError};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, NoProxy, Url, redirect};
use serde::{Deserialize, Serialize};

use crate::config::{self, AuthKind, Provider};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Settings change rarely, so the clients of old ones are simply dropped at this count.
const MAX_CLIENTS: usize = 64;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "all_proxy", "no_proxy"];

/// What a client's variables say about the network. A login records it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    proxies: Env,
    ca_bundles: BTreeSet<PathBuf>,
}

#[derive(Default)]
pub struct Clients(Mutex<HashMap<ClientKey, Client>>);

#[derive(PartialEq, Eq, Hash)]
struct ClientKey {
    provider: String,
    uses_tls: bool,
    ca_files: Vec<(PathBuf, Option<SystemTime>)>,
    proxy: Option<Proxy>,
}

#[derive(PartialEq, Eq, Hash)]
struct Proxy {
    url: String,
    no_proxy: String,
}

/// The way to all of one provider's hosts, for login, refresh and model calls alike.
#[derive(Clone)]
pub struct Route {
    clients: Arc<Clients>,
    provider: String,
    ca_file: Option<PathBuf>,
    needs_russian_root: bool,
    proxy: Option<String>,
    network: Network,
}

pub struct Unreachable {
    pub message: String,
    /// Trying again would not help.
    pub is_lasting: bool,
}

impl Network {
    pub fn of(env: &Env) -> Self {
        let variable = |name: &str| {
            let value =
                [name, &name.to_uppercase()].iter().find_map(|name| env.get(*name).filter(|value| !value.is_empty()));
            Some((name.to_owned(), value?.clone()))
        };
        Self {
            proxies: PROXY_VARIABLES.into_iter().filter_map(variable).collect(),
            ca_bundles: env
                .get("SSL_CERT_FILE")
                .map(PathBuf::from)
                .into_iter()
                .filter(|file| file.is_absolute())
                .collect(),
        }
    }

    /// The sender's proxy if it names one, and the roots of both.
    pub fn or(mut self, recorded: &Self) -> Self {
        if self.proxies.keys().all(|name| name == "no_proxy") {
            self.proxies.clone_from(&recorded.proxies);
        }
        self.ca_bundles.extend(recorded.ca_bundles.iter().cloned());
        self
    }

    /// The same settings, for a helper program.
    pub fn variables(&self) -> Env {
        let bundle = self.ca_bundles.first().map(|file| ("SSL_CERT_FILE".to_owned(), file.display().to_string()));
        self.proxies.clone().into_iter().chain(bundle).collect()
    }
}

impl Route {
    pub fn new(clients: &Arc<Clients>, provider: &Provider, network: Network) -> Self {
        Self {
            clients: clients.clone(),
            provider: provider.name.clone(),
            ca_file: provider.ca_file.clone(),
            needs_russian_root: provider.signs_in_by(AuthKind::Gigachat),
            proxy: provider.proxy.clone(),
            network,
        }
    }

    pub fn client(&self, url: &Url) -> Result<Client, RpcError> {
        let proxy = self.proxy_for(url);
        let uses_tls = url.scheme() == "https" || proxy.as_ref().is_some_and(|proxy| proxy.url.starts_with("https"));
        // A bundle may have gone since it was recorded, with the tool that brought it.
        let bundles = self.network.ca_bundles.iter().filter(|file| uses_tls && file.exists());
        let stamped = |file: &PathBuf| match file.metadata() {
            Ok(metadata) => Ok((file.clone(), metadata.modified().ok())),
            Err(error) => Err(self.bad_ca_file(file, &error)),
        };
        let ca_files = self.ca_file.iter().chain(bundles).map(stamped).collect::<Result<_, _>>()?;
        let key = ClientKey { provider: self.provider.clone(), uses_tls, ca_files, proxy };
        if let Some(client) = self.clients.0.lock().get(&key) {
            return Ok(client.clone());
        }

        let client = self.build(&key)?;
        let mut clients = self.clients.0.lock();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(key, client.clone());
        Ok(client)
    }

    /// Names the address, the proxy and, for a certificate that is not trusted, the fix.
    pub fn unreachable(&self, url: &Url, error: reqwest::Error) -> Unreachable {
        let cause = root_cause(&error.without_url());
        let proxy = self.proxy_for(url).map(|proxy| format!(" through the proxy {}", proxy.public_name()));
        let is_lasting = cause.contains("certificate");
        let advice = match (is_lasting, self.needs_russian_root) {
            (false, _) => String::new(),
            (true, false) => "; for a private CA, set the provider's ca_file".into(),
            (true, true) => format!(
                "; GigaChat needs the Russian Trusted Root CA: get it from https://www.gosuslugi.ru/crt and run \
                 `agentctl login {} --ca-file FILE`, which trusts it for this provider alone",
                self.provider
            ),
        };
        let (address, proxy) = (config::public_url(url), proxy.unwrap_or_default());
        Unreachable { message: format!("cannot reach {address}{proxy}: {cause}{advice}"), is_lasting }
    }

    /// The config's proxy (empty for none), or else that of the variables, which loopback never takes.
    fn proxy_for(&self, url: &Url) -> Option<Proxy> {
        // The daemon's own Ollama, whose provider has a proxy for the sake of its downloads.
        if url.port() == Some(0) {
            return None;
        }
        if let Some(url) = &self.proxy {
            return (!url.is_empty()).then(|| Proxy { url: url.clone(), no_proxy: String::new() });
        }
        let proxies = &self.network.proxies;
        let proxy = proxies.get(&format!("{}_proxy", url.scheme())).or_else(|| proxies.get("all_proxy"))?;
        (!is_loopback(url))
            .then(|| Proxy { url: proxy.clone(), no_proxy: proxies.get("no_proxy").cloned().unwrap_or_default() })
    }

    fn build(&self, key: &ClientKey) -> Result<Client, RpcError> {
        // A redirect would carry the conversation to a host that the user never named.
        let mut builder = Client::builder()
            .user_agent(concat!("agentd/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .no_proxy();
        if let Some(proxy) = &key.proxy {
            let parsed = reqwest::Proxy::all(&proxy.url)
                .map_err(|_| RpcError::invalid(format!("the proxy `{}` is not an address", proxy.public_name())))?;
            builder = builder.proxy(parsed.no_proxy(NoProxy::from_string(&proxy.no_proxy)));
        }
        if key.uses_tls {
            for (file, _) in &key.ca_files {
                builder =
                    builder.tls_certs_merge(read_roots(file).map_err(|problem| self.bad_ca_file(file, &problem))?);
            }
        } else {
            // Spares the time and memory of loading the system's roots.
            builder = builder.tls_certs_only([]);
        }
        builder.build().map_err(|error| match key.ca_files.first() {
            Some((file, _)) => self.bad_ca_file(file, &root_cause(&error)),
            None => RpcError::failed(format!("cannot set up TLS: {}", root_cause(&error))),
        })
    }

    fn bad_ca_file(&self, file: &Path, problem: &dyn Display) -> RpcError {
        let setting = if self.ca_file.as_deref() == Some(file) { "ca_file" } else { "SSL_CERT_FILE" };
        RpcError::invalid(format!("the {setting} of `{}`, {}: {problem}", self.provider, file.display()))
    }
}

impl Proxy {
    /// Its address, without a password.
    fn public_name(&self) -> &str {
        self.url.rsplit('@').next().unwrap_or_default()
    }
}

fn read_roots(file: &Path) -> Result<Vec<Certificate>, String> {
    const DER_SEQUENCE: [u8; 2] = [0x30, 0x82];
    let bytes = read_small_file(file).map_err(|error| error.to_string())?;
    let roots = match bytes.starts_with(&DER_SEQUENCE) {
        true => Certificate::from_der(&bytes).map(|root| vec![root]),
        false => Certificate::from_pem_bundle(&bytes),
    };
    roots.ok().filter(|roots| !roots.is_empty()).ok_or_else(|| "it holds no PEM or DER certificate".into())
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// The innermost message, which names what went wrong and not the address, where a key may be.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

/// The message of an error body, wherever its provider puts it.
pub fn message_in(json: &serde_json::Value) -> Option<&str> {
    let json = json.get(0).unwrap_or(json);
    [&json["error_description"], &json["error"]["message"], &json["error"], &json["message"], &json["detail"]]
        .into_iter()
        .find_map(serde_json::Value::as_str)
}
