//! Hosts, and the rules that name them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
};

use reqwest::Url;
use serde::Deserialize;

/// Where a command wants to connect, spelt in one way however it was written.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostRule {
    pub hosts: Hosts,
    pub ports: Ports,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Hosts {
    Exactly(Host),
    /// The names that end in this. Where it is empty, every name and address.
    EndingIn(String),
    /// The registries that the user's package managers use.
    Packages,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ports {
    /// 80 and 443 where the rule allows, and all of them where it denies.
    Unstated,
    All,
    Only(u16),
}

impl Host {
    /// Stands for `localhost` and `::1` too.
    pub const LOOPBACK: Self = Self::Address(IpAddr::V4(Ipv4Addr::LOCALHOST));

    /// A URL's parser undoes case, international names and the odd ways to write an address.
    fn of(url: &Url) -> Option<Self> {
        let host = url.host_str()?.trim_end_matches('.');
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => Some(address.into()),
            Err(_) if host == "localhost" => Some(Self::LOOPBACK),
            Err(_) => (!host.is_empty() && host.len() <= 253 && host.bytes().all(is_plain))
                .then(|| Self::Name(host.to_owned())),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        if address.is_ipv6() && address.is_loopback() { Self::LOOPBACK } else { Self::Address(address.to_canonical()) }
    }
}

impl Target {
    pub fn of(url: &Url) -> Option<Self> {
        Some(Self { host: Host::of(url)?, port: url.port_or_known_default()? })
    }

    /// From `HOST:PORT`.
    pub fn parse(authority: &str) -> Option<Self> {
        Self::of(&Url::parse(&format!("http://{authority}")).ok()?)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Name(name) => write!(formatter, "{name}:{}", self.port),
            Host::Address(address) => std::net::SocketAddr::new(*address, self.port).fmt(formatter),
        }
    }
}

impl From<Target> for HostRule {
    fn from(target: Target) -> Self {
        Self { hosts: Hosts::Exactly(target.host), ports: Ports::Only(target.port) }
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let invalid = || {
            format!(
                "`{text}` is not a host: write example.org, *.example.org, 127.0.0.1:8000, example.org:* or @packages"
            )
        };
        let rule = text.trim();
        if rule.contains("://") {
            return Url::parse(rule).ok().as_ref().and_then(Target::of).map(Self::from).ok_or_else(invalid);
        }
        let (hosts, ports) = match rule.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((hosts, "*")) => (hosts, Ports::All),
            Some((hosts, port)) => (hosts, Ports::Only(port.parse().map_err(|_| invalid())?)),
            None => (rule, Ports::Unstated),
        };
        let host = |host: &str| {
            Target::parse(host)
                .filter(|_| !host.contains(['/', '@', '?', '#']))
                .map(|target| target.host)
                .ok_or_else(invalid)
        };
        let hosts = match (hosts, hosts.strip_prefix("*.").map(host)) {
            ("@packages", _) => Hosts::Packages,
            ("*", _) => Hosts::EndingIn(String::new()),
            (_, Some(Ok(Host::Name(name)))) => Hosts::EndingIn(format!(".{name}")),
            (_, Some(_)) => return Err(invalid()),
            (_, None) => Hosts::Exactly(host(hosts)?),
        };
        Ok(Self { hosts, ports })
    }
}
