//! HTTP clients: one for each way of reaching a provider, kept so that connections are reused.

use std::{collections::HashMap, fs, net::IpAddr, time::Duration};

use agentd_protocol::{method::Env, rpc::RpcError};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, NoProxy, Url, redirect};
use serde::{Deserialize, Serialize};

use crate::config::Provider;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Settings change rarely, so the clients of old ones are simply dropped at this count.
const MAX_CLIENTS: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Proxy {
    url: String,
    no_proxy: String,
}

#[derive(Default)]
pub struct Clients(Mutex<HashMap<Route, Client>>);

#[derive(PartialEq, Eq, Hash)]
struct Route {
    provider: String,
    uses_tls: bool,
    ca_file: Option<Vec<u8>>,
    proxy: Option<Proxy>,
}

impl Proxy {
    /// The proxy that a client's variables name for this address. Loopback never goes through one.
    pub fn from_env(env: &Env, url: &Url) -> Option<Self> {
        let host = url.host_str()?.trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
            return None;
        }
        let variable = |name: &str| {
            [name, &name.to_uppercase()]
                .iter()
                .find_map(|name| env.get(*name).filter(|value| !value.is_empty()).cloned())
        };
        let url = variable(&format!("{}_proxy", url.scheme())).or_else(|| variable("all_proxy"))?;
        Some(Self { url, no_proxy: variable("no_proxy").unwrap_or_default() })
    }

    /// The first of: the config's proxy (empty for none), the client's, the one recorded at login.
    pub fn choose(provider: &Provider, env: &Env, recorded: Option<Self>) -> Option<Self> {
        match &provider.proxy {
            Some(url) => (!url.is_empty()).then(|| Self { url: url.clone(), no_proxy: String::new() }),
            None => Self::from_env(env, &provider.base_url).or(recorded),
        }
    }

    /// Its address, without a password.
    pub fn public_name(&self) -> &str {
        self.url.rsplit('@').next().unwrap_or_default()
    }
}

impl Clients {
    pub fn get(&self, provider: &Provider, proxy: Option<&Proxy>) -> Result<Client, RpcError> {
        let bad_ca_file = |problem: &dyn std::fmt::Display| {
            let file = provider.ca_file.clone().unwrap_or_default();
            RpcError::invalid(format!("the ca_file of `{}`, {}: {problem}", provider.name, file.display()))
        };
        let route = Route {
            provider: provider.name.clone(),
            uses_tls: provider.base_url.scheme() == "https"
                || proxy.is_some_and(|proxy| proxy.url.starts_with("https")),
            ca_file: provider.ca_file.as_ref().map(fs::read).transpose().map_err(|error| bad_ca_file(&error))?,
            proxy: proxy.cloned(),
        };
        if let Some(client) = self.0.lock().get(&route) {
            return Ok(client.clone());
        }

        // A redirect would carry the conversation to a host that the user never named.
        let mut builder = Client::builder()
            .user_agent(concat!("agentd/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .no_proxy();
        if let Some(proxy) = proxy {
            let parsed = reqwest::Proxy::all(&proxy.url)
                .map_err(|_| RpcError::invalid(format!("the proxy `{}` is not an address", proxy.public_name())))?;
            builder = builder.proxy(parsed.no_proxy(NoProxy::from_string(&proxy.no_proxy)));
        }
        if !route.uses_tls {
            // Spares the time and memory of loading the system's roots.
            builder = builder.tls_certs_only([]);
        } else if let Some(pem) = &route.ca_file {
            let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
            builder = builder.tls_certs_merge(roots.ok_or_else(|| bad_ca_file(&"it holds no PEM certificate"))?);
        }
        let client = builder.build().map_err(|error| match route.ca_file {
            Some(_) => bad_ca_file(&root_cause(&error)),
            None => RpcError::new(RpcError::FAILED, format!("cannot set up TLS: {}", root_cause(&error))),
        })?;

        let mut clients = self.0.lock();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(route, client.clone());
        Ok(client)
    }
}

/// The innermost message, which names what went wrong and not the address, where a key may be.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}
