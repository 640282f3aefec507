//! Whether a connection may be made. Nothing here does I/O.

use std::net::{IpAddr, Ipv4Addr};

use crate::config::sandbox::{Host, HostRule, Hosts, Ports, Target};

#[derive(Clone, Default)]
pub struct Rules {
    pub allow: Vec<HostRule>,
    pub deny: Vec<HostRule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

impl Rules {
    /// By the name alone, since even looking it up would send it somewhere.
    pub fn judge(&self, target: &Target) -> Verdict {
        match () {
            () if self.denies(target) => Verdict::Deny,
            () if self.allow.iter().any(|rule| allows(rule, target)) => Verdict::Allow,
            () => Verdict::Ask,
        }
    }

    /// For an address that an allowed target has resolved to. Whoever owns a name can point it at this
    /// machine or its network, so those addresses need an exact rule.
    pub fn judge_address(&self, target: &Target, address: IpAddr) -> Verdict {
        let resolved = Target { host: address.into(), port: target.port };
        let is_named =
            |target| self.allow.iter().any(|rule| matches!(rule.hosts, Hosts::Exactly(_)) && allows(rule, target));
        match reach(address) {
            _ if self.denies(&resolved) => Verdict::Deny,
            Reach::Public => Verdict::Allow,
            Reach::Private if is_named(target) => Verdict::Allow,
            _ if is_named(&resolved) => Verdict::Allow,
            _ => Verdict::Ask,
        }
    }

    fn denies(&self, target: &Target) -> bool {
        self.deny
            .iter()
            .any(|rule| names(rule, &target.host) && !matches!(rule.ports, Ports::Only(port) if port != target.port))
    }
}

fn allows(rule: &HostRule, target: &Target) -> bool {
    names(rule, &target.host)
        && match rule.ports {
            Ports::Unstated => matches!(target.port, 80 | 443),
            Ports::All => true,
            Ports::Only(port) => port == target.port,
        }
}

fn names(rule: &HostRule, host: &Host) -> bool {
    match (&rule.hosts, host) {
        (Hosts::Exactly(named), _) => named == host,
        (Hosts::EndingIn(ending), Host::Name(name)) => name.ends_with(ending),
        (Hosts::EndingIn(ending), Host::Address(_)) => ending.is_empty(),
        (Hosts::Packages, _) => false,
    }
}

enum Reach {
    Public,
    Private,
    /// Link-local, where clouds keep their credentials, and the like. Only a rule for the address itself will do.
    Special,
}

fn reach(address: IpAddr) -> Reach {
    match address.to_canonical() {
        IpAddr::V4(address) => match address.octets() {
            [0 | 224..=255, ..] | [169, 254, ..] | [192, 0, 0, _] => Reach::Special,
            [10 | 127, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [198, 18..=19, ..] => {
                Reach::Private
            }
            _ => Reach::Public,
        },
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 carry an IPv4 address.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                reach(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2000..=0x3fff, ..] => Reach::Public,
            [0xfc00..=0xfdff, ..] | [0, 0, 0, 0, 0, 0, 0, 1] => Reach::Private,
            _ => Reach::Special,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn rules(allow: &str, deny: &str) -> Rules {
        let parse = |rules: &str| rules.split_whitespace().map(|rule| rule.to_owned().try_into().unwrap()).collect();
        Rules { allow: parse(allow), deny: parse(deny) }
    }

    #[test]
    fn names_and_ports_are_matched_and_deny_wins() {
        let cases = [
            ("", "", "example.org:443", Ask),
            ("example.org", "", "EXAMPLE.org.:443", Allow),
            ("example.org", "", "example.org:22", Ask),
            ("example.org", "", "a.example.org:443", Ask),
            ("example.org:*", "", "example.org:22", Allow),
            ("https://example.org/path", "", "example.org:443", Allow),
            ("*.example.org", "", "a.b.example.org:80", Allow),
            ("*.example.org", "", "badexample.org:80", Ask),
            ("*.example.org", "", "example.org:80", Ask),
            ("пример.example", "", "xn--e1afmkfd.example:80", Allow),
            ("localhost:8000", "", "[::1]:8000", Allow),
            ("127.0.0.1:8000", "", "0x7f.1:8000", Allow),
            ("*.example.org:*", "secret.example.org", "secret.example.org:8443", Deny),
            ("a.example.org", "*.example.org", "a.example.org:443", Deny),
            ("a.example.org", "a.example.org:80", "a.example.org:443", Allow),
        ];
        for (allow, deny, target, verdict) in cases {
            assert_eq!(
                rules(allow, deny).judge(&Target::parse(target).unwrap()),
                verdict,
                "{allow} / {deny} / {target}"
            );
        }
    }

    #[test]
    fn an_address_that_is_not_public_needs_an_exact_rule() {
        let target = Target::parse("a.example.org:443").unwrap();
        let judge =
            |allow: &str, deny, address: &str| rules(allow, deny).judge_address(&target, address.parse().unwrap());
        for address in ["203.0.113.7", "2001:db8::1", "64:ff9b::cb00:7107"] {
            assert_eq!(judge("*", "", address), Allow, "{address}");
        }
        for address in [
            "127.0.0.1",
            "127.1.2.3",
            "::1",
            "10.0.0.1",
            "172.31.0.1",
            "192.168.1.1",
            "100.64.0.1",
            "fd00::1",
            "::ffff:10.0.0.1",
            "2002:a00:1::",
        ] {
            assert_eq!(
                [judge("* *.example.org", "", address), judge("a.example.org", "", address)],
                [Ask, Allow],
                "{address}"
            );
        }
        for address in ["169.254.1.1", "::ffff:169.254.1.1", "0.0.0.0", "::", "fe80::1", "224.0.0.1"] {
            assert_eq!(judge("* a.example.org", "", address), Ask, "{address}");
        }
        assert_eq!(judge("*.example.org 169.254.1.1:443", "", "169.254.1.1"), Allow);
        assert_eq!(judge("a.example.org", "203.0.113.7", "203.0.113.7"), Deny);
    }
}
