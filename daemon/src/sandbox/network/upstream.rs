//! The user's own proxy, which allowed connections go through. Commands never see its password.

use agentd_protocol::method::Env;
use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use reqwest::{Certificate, Client, ClientBuilder, Proxy, Url, redirect};
use rustls_pki_types::CertificateDer;
use tokio::{net::TcpStream, time::timeout};

use super::CONNECT_TIMEOUT;
use crate::{
    config::sandbox::{Host, Target},
    http,
};

/// The proxy variables of the client that sent the turn.
#[derive(Clone, Default)]
pub struct Upstream(Env);

pub struct Route {
    address: String,
    /// A whole header line, or nothing.
    pub authorization: String,
}

impl Upstream {
    pub fn from_env(client: &Env) -> Self {
        Self(http::Network::of(client).variables())
    }

    /// For a program outside the sandbox, in both of the spellings that programs look for.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.0.iter().flat_map(|(name, value)| [name.clone(), name.to_uppercase()].map(|name| (name, value.clone())))
    }

    /// `None` where the connection goes directly.
    pub fn route(&self, target: &Target, is_tunnel: bool) -> Option<Result<Route, String>> {
        let route = Route::parse(self.proxy_for(target, is_tunnel)?);
        Some(route.ok_or_else(|| "commands can go only through a proxy with an http:// address".into()))
    }

    /// For requests of the daemon's own to this address. They follow no redirect, since they carry keys.
    pub fn client(&self, url: &Url, more_roots: Vec<CertificateDer<'_>>) -> anyhow::Result<ClientBuilder> {
        let (target, uses_tls) = (Target::of(url).context("the address names no host")?, url.scheme() == "https");
        let mut builder =
            Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT).no_proxy();
        if let Some(proxy) = self.proxy_for(&target, uses_tls) {
            builder = builder.proxy(Proxy::all(proxy).map_err(|_| anyhow!("your proxy's address is not valid"))?);
        }
        let roots = more_roots.iter().filter_map(|root| Certificate::from_der(root).ok());
        Ok(if uses_tls { builder.tls_certs_merge(roots) } else { builder.tls_certs_only([]) })
    }

    fn proxy_for(&self, target: &Target, is_tunnel: bool) -> Option<&String> {
        let host = match &target.host {
            Host::Name(name) => name.clone(),
            Host::Address(address) if address.is_loopback() => return None,
            Host::Address(address) => address.to_string(),
        };
        let is_exempt = |entry: &str| {
            let domain = entry.trim().trim_start_matches(['*', '.']).to_lowercase();
            entry.trim() == "*"
                || host == domain
                || host.ends_with(&format!(".{domain}"))
                || target.to_string() == domain
        };
        if self.0.get("no_proxy").is_some_and(|list| list.split(',').any(is_exempt)) {
            return None;
        }
        self.0.get(if is_tunnel { "https_proxy" } else { "http_proxy" }).or_else(|| self.0.get("all_proxy"))
    }
}

impl Route {
    fn parse(proxy: &str) -> Option<Self> {
        let url = Url::parse(&if proxy.contains("://") { proxy.to_owned() } else { format!("http://{proxy}") }).ok()?;
        let address = Target::of(&url).filter(|_| url.scheme() == "http")?.to_string();
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let credentials = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<_>>());
        let authorization = if url.username().is_empty() {
            String::new()
        } else {
            format!("Proxy-Authorization: Basic {credentials}\r\n")
        };
        Some(Self { address, authorization })
    }

    pub async fn connect(&self) -> Result<TcpStream, String> {
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.address)).await.map_err(Into::into).flatten();
        connected.map_err(|error| format!("your own proxy, {}: {error}", self.address))
    }
}
