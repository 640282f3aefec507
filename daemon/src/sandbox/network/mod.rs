//! A container's one way out: sockets that listen inside its network and are served by the daemon.
//!
//! One is an HTTP proxy. The others bridge the ports of the host's loopback, which clients do not
//! send through a proxy. Every connection is checked against the rules and grants of that moment.

mod proxy;
mod registries;
mod rules;
mod secrets;
mod upstream;

use std::{
    collections::HashSet,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use agentd_protocol::approval::{Denial, Subject};
use parking_lot::Mutex;
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream, lookup_host},
    sync::{OnceCell, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::rules::Verdict;
pub use self::{
    rules::Rules,
    secrets::{Secret, trusted_roots},
    upstream::Upstream,
};
use super::Policy;
use crate::{
    approval::Approvals,
    config::sandbox::{Host, HostRule, Hosts, Ports, Target},
};

/// For each listener, so that a command cannot use up the daemon's descriptors.
const MAX_CONNECTIONS: usize = 128;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const COPY_BYTES: usize = 64 << 10;

pub struct Network {
    gate: Arc<Gate>,
    pub proxy_port: u16,
    bridged: HashSet<u16>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

struct Gate {
    policy: Mutex<Arc<Policy>>,
    approvals: Arc<Approvals>,
    /// The addresses behind `@packages`, each found when first needed.
    registries: OnceCell<Vec<String>>,
    download_hosts: OnceCell<Vec<String>>,
    clients: secrets::Clients,
}

enum Refusal {
    Denied(Denial),
    Unreachable(String),
}

impl Network {
    pub fn new(proxy: TcpListener, policy: &Policy, approvals: Arc<Approvals>) -> std::io::Result<Self> {
        let network = Self {
            gate: Arc::new(Gate {
                policy: Mutex::new(Arc::new(policy.clone())),
                approvals,
                registries: OnceCell::new(),
                download_hosts: OnceCell::new(),
                clients: secrets::Clients::default(),
            }),
            proxy_port: proxy.local_addr()?.port(),
            bridged: HashSet::new(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
        };
        network.serve(proxy, proxy::serve);
        Ok(network)
    }

    pub fn set_policy(&self, policy: &Policy) {
        *self.gate.policy.lock() = Arc::new(policy.clone());
        self.gate.clients.clear();
    }

    /// The allowed ports of the host's loopback that have no bridge yet.
    pub fn unbridged(&self) -> HashSet<u16> {
        let granted = self.gate.approvals.granted().into_iter().filter_map(|subject| match subject {
            Subject::Host { host } => Target::parse(&host).map(HostRule::from),
            _ => None,
        });
        let rules = self.gate.configured_rules().allow.into_iter().chain(granted);
        let ports =
            rules.filter(|rule| rule.hosts == Hosts::Exactly(Host::LOOPBACK)).filter_map(|rule| match rule.ports {
                Ports::Only(port) => Some(port),
                Ports::Unstated | Ports::All => None,
            });
        ports.filter(|port| !self.bridged.contains(port)).collect()
    }

    pub fn bridge(&mut self, port: u16, listener: TcpListener) {
        self.bridged.insert(port);
        self.serve(listener, move |mut client, gate| async move {
            let target = Target { host: Host::LOOPBACK, port };
            let Ok(addresses) = gate.admit(&target).await else { return };
            if !gate.secrets_for(&target).is_empty() {
                Box::pin(secrets::serve(client, target, addresses, gate)).await;
            } else if let Ok(server) = connect(&addresses).await {
                relay(&mut client, server).await;
            }
        });
    }

    /// Whether a command that failed to reach this port would get through with a bridge.
    pub fn could_bridge(&self, port: u16) -> bool {
        const LISTENING: &str = "0A";
        let is_listener = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields.get(3) == Some(&LISTENING) && fields[1].ends_with(&format!(":{port:04X}"))
        };
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|table| fs::read_to_string(table).ok());
        !self.bridged.contains(&port) && tables.into_iter().any(|table| table.lines().any(is_listener))
    }

    /// Asks for a port of the host's loopback, as a connection through the proxy would.
    pub async fn ask_for_port(&self, port: u16) -> bool {
        self.gate.admit(&Target { host: Host::LOOPBACK, port }).await.is_ok()
    }

    /// Returns once no connection can write to the log any more.
    pub async fn close(self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn serve<F: Future<Output = ()> + Send + 'static>(
        &self,
        listener: TcpListener,
        handle: impl Fn(TcpStream, Arc<Gate>) -> F + Send + 'static,
    ) {
        let (gate, tasks, closing) = (self.gate.clone(), self.tasks.clone(), self.closing.clone());
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(async move {
            while let Ok(slot) = slots.clone().acquire_owned().await {
                let Ok((client, _)) = listener.accept().await else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let handled = closing.clone().run_until_cancelled_owned(handle(client, gate.clone()));
                tasks.spawn(async move { drop((handled.await, slot)) });
            }
        }));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

impl Gate {
    /// Decides, logs the decision, and returns the addresses that were checked.
    async fn admit(&self, target: &Target) -> Result<Vec<SocketAddr>, Refusal> {
        let decided = self.decide(target).await;
        self.approvals.log_connection(target.to_string(), !matches!(decided, Err(Refusal::Denied(_))));
        decided
    }

    async fn decide(&self, target: &Target) -> Result<Vec<SocketAddr>, Refusal> {
        let rules = self.rules(target).await;
        self.enforce(rules.judge(target), target).await?;
        let addresses: Vec<IpAddr> = match &target.host {
            host if *host == Host::LOOPBACK => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            Host::Address(address) => vec![*address],
            // Behind a company's proxy, only that can resolve the name.
            Host::Name(name) => {
                lookup_host((name.as_str(), 0)).await.into_iter().flatten().map(|found| found.ip()).collect()
            }
        };
        for address in &addresses {
            self.enforce(rules.judge_address(target, *address), &Target { host: (*address).into(), port: target.port })
                .await?;
        }
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, target.port)).collect())
    }

    async fn enforce(&self, verdict: Verdict, target: &Target) -> Result<(), Refusal> {
        let subject = Subject::Host { host: target.to_string() };
        match verdict {
            Verdict::Allow => Ok(()),
            Verdict::Ask => self.approvals.ask(subject).await.map_err(Refusal::Denied),
            Verdict::Deny => {
                Err(Refusal::Denied(self.approvals.refuse(subject, "a change to deny_hosts in the config")))
            }
        }
    }

    async fn rules(&self, target: &Target) -> Rules {
        let policy = self.policy.lock().clone();
        let mut rules = self.configured_rules();
        let has_packages = |list: &[HostRule]| list.iter().any(|rule| rule.hosts == Hosts::Packages);
        let (allows, denies) = (has_packages(&rules.allow), has_packages(&rules.deny));
        if !allows && !denies {
            return rules;
        }
        let addresses = self.registries.get_or_init(|| Box::pin(registries::find(&policy))).await;
        if denies { &mut rules.deny } else { &mut rules.allow }.extend(registries::to_rules(addresses));
        if !denies && rules.judge(target) == Verdict::Ask {
            let more = self.download_hosts.get_or_init(|| registries::download_hosts(addresses, &policy)).await;
            rules.allow.extend(registries::to_rules(more));
        }
        rules
    }

    fn configured_rules(&self) -> Rules {
        let policy = self.policy.lock();
        let mut rules = policy.hosts.clone();
        let of_turn = policy.turn_hosts.iter().chain(policy.secrets.iter().flat_map(Secret::rules));
        rules.allow.extend(of_turn.filter(|_| self.approvals.is_in_turn()).cloned());
        rules
    }

    fn secrets_for(&self, target: &Target) -> Vec<Secret> {
        let policy = self.policy.lock();
        policy.secrets.iter().filter(|secret| secret.is_for(target) && self.approvals.is_in_turn()).cloned().collect()
    }
}

async fn connect(addresses: &[SocketAddr]) -> Result<TcpStream, Refusal> {
    let mut problem = "the name does not resolve".to_owned();
    for address in addresses {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(server)) => return Ok(server),
            Ok(Err(error)) => problem = error.to_string(),
            Err(_) => problem = "timed out".into(),
        }
    }
    Err(Refusal::Unreachable(problem))
}

async fn relay(client: &mut TcpStream, mut server: TcpStream) {
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    // Either side may hang up at any time.
    let _ = copy_bidirectional_with_sizes(client, &mut server, COPY_BYTES, COPY_BYTES).await;
}
