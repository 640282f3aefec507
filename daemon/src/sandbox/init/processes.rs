//! The processes below this one, as `/proc` shows them. Without `/proc` there are none.

use std::{collections::HashMap, fs};

use rustix::process::{self, Pid};

pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub group: Pid,
    /// The group of its topmost ancestor below this process.
    pub root_group: Pid,
}

impl Process {
    /// Resident, and not backed by a file.
    pub fn private_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_nonzero())).unwrap_or_default();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<u64>().ok());
        kib.unwrap_or(0) << 10
    }
}

pub fn descendants() -> Vec<Process> {
    let mut children: HashMap<Pid, Vec<Process>> = HashMap::new();
    for folder in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = folder.file_name().to_str().and_then(parse_pid);
        if let Some((parent, process)) =
            pid.and_then(|pid| parse_stat(pid, &fs::read(folder.path().join("stat")).ok()?))
        {
            children.entry(parent).or_default().push(process);
        }
    }
    let mut found = children.remove(&process::getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(&Process { pid, root_group, .. }) = found.get(next) {
        found.extend(children.remove(&pid).into_iter().flatten().map(|child| Process { root_group, ..child }));
        next += 1;
    }
    found
}

/// `PID (NAME) STATE PARENT GROUP ...`, where the name may hold anything. Zombies are left out.
fn parse_stat(pid: Pid, stat: &[u8]) -> Option<(Pid, Process)> {
    let stat = String::from_utf8_lossy(stat);
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = fields.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    let (parent, group) = (parse_pid(fields.next()?)?, parse_pid(fields.next()?)?);
    Some((parent, Process { pid, name: name.to_owned(), group, root_group: group }))
}

fn parse_pid(text: &str) -> Option<Pid> {
    text.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw)
}
