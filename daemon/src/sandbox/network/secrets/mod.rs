//! Secrets that commands use but never see.
//!
//! A command holds a placeholder. Connections to a secret's hosts end in the daemon, which puts the
//! value into each request's headers, and takes it out of each reply.

mod authority;
mod intercept;
mod substitute;

use agentd_protocol::rpc::RpcError;
use secrecy::SecretString;

pub use self::authority::trusted_roots;
pub(super) use self::intercept::{Clients, serve};
use super::{Rules, rules::Verdict};
use crate::config::sandbox::{HostRule, Hosts, Target};

/// A shorter value would turn up in replies by chance, and taking it out would spoil them.
const MIN_VALUE_BYTES: usize = 8;
const MAX_VALUE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Secret {
    /// The variable that holds the placeholder.
    pub name: String,
    /// As the user wrote them.
    pub hosts: Vec<String>,
    rules: Rules,
    value: SecretString,
}

impl Secret {
    pub fn new(name: &str, hosts: Vec<String>, value: &str) -> Result<Self, RpcError> {
        Self::check_name(name)?;
        let allow: Vec<HostRule> =
            hosts.iter().map(|host| host.clone().try_into().map_err(RpcError::invalid)).collect::<Result<_, _>>()?;
        let is_too_wide = |rule: &HostRule| match &rule.hosts {
            Hosts::Exactly(_) => false,
            Hosts::EndingIn(ending) => ending.matches('.').count() < 2,
            Hosts::Packages => true,
        };
        let problem = match () {
            () if allow.is_empty() || allow.iter().any(is_too_wide) => {
                "needs the hosts that may have it, such as api.example.org or *.example.org".into()
            }
            () if !(MIN_VALUE_BYTES..=MAX_VALUE_BYTES).contains(&value.len()) => {
                format!("must have from {MIN_VALUE_BYTES} to {MAX_VALUE_BYTES} bytes")
            }
            () if value.contains(char::is_control) => "must be one line, since it goes into a header".into(),
            () => {
                return Ok(Self {
                    name: name.into(),
                    hosts,
                    rules: Rules { allow, deny: Vec::new() },
                    value: value.into(),
                });
            }
        };
        Err(RpcError::invalid(format!("the secret {name} {problem}")))
    }

    pub fn check_name(name: &str) -> Result<(), RpcError> {
        let is_variable = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && name.starts_with(|first: char| !first.is_ascii_digit());
        if is_variable && name.len() <= 128 && !["PATH", "HOME"].contains(&name) {
            return Ok(());
        }
        Err(RpcError::invalid("a secret is named like a variable of its own, such as API_KEY"))
    }

    /// No placeholder is the start of another, and each stays the same in an address.
    pub fn placeholder(&self) -> String {
        format!("agentd-secret-{}-placeholder", self.name)
    }

    pub(super) fn rules(&self) -> &[HostRule] {
        &self.rules.allow
    }

    pub(super) fn is_for(&self, target: &Target) -> bool {
        self.rules.judge(target) == Verdict::Allow
    }
}
