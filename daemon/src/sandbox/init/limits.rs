//! Keeping a container within its limits, by looking twice a second.
//!
//! Control groups are often not the user's to make, and resource limits hold for one process at a
//! time, or not at all for root.

use std::{collections::HashMap, time::Duration};

use rustix::process::Pid;

use super::processes::Process;
use crate::sandbox::wire::Limits;

pub const INTERVAL: Duration = Duration::from_millis(500);

const DEFAULT_PROCESSES: u32 = 1024;

/// The process group to kill, which is the one that takes the most, and why.
pub fn offender(processes: &[Process], limits: Limits) -> Option<(Pid, String)> {
    let largest_above = |limit: u64, measure: fn(&Process) -> u64| {
        let mut groups = HashMap::new();
        processes.iter().for_each(|process| *groups.entry(process.root_group).or_insert(0) += measure(process));
        let is_over = groups.values().sum::<u64>() > limit;
        groups.into_iter().max_by_key(|(_, share)| *share).filter(|_| is_over).map(|(group, _)| group)
    };
    let count = limits.processes.unwrap_or(DEFAULT_PROCESSES);
    if let Some(group) = largest_above(count.into(), |_| 1) {
        return Some((group, format!("{count} processes (max_processes under [sandbox])")));
    }
    let mib = limits.memory_mib.unwrap_or_else(default_memory_mib);
    let group = largest_above(mib.saturating_mul(1 << 20), Process::private_bytes)?;
    Some((group, format!("{mib} MiB of memory (max_memory_mib under [sandbox])")))
}

/// Three quarters of the machine's.
fn default_memory_mib() -> u64 {
    let report = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total_kib = report.split_whitespace().nth(1).and_then(|total| total.parse::<u64>().ok());
    total_kib.map_or(u64::MAX, |kib| kib / 1024 * 3 / 4)
}

/// Holds back a fork bomb until the next look. Threads count too, hence the margin.
#[cfg(target_os = "linux")]
pub fn cap_tasks(limits: Limits) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let cap = u64::from(limits.processes.unwrap_or(DEFAULT_PROCESSES).max(DEFAULT_PROCESSES)) * 16;
    let cap = getrlimit(Resource::Nproc).maximum.map_or(cap, |maximum| maximum.min(cap));
    let _ = setrlimit(Resource::Nproc, Rlimit { current: Some(cap), maximum: Some(cap) });
}
