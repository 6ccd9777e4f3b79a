//! How much memory is left. Linux answers a shortage of shared memory by killing a process rather
//! than with an error, so large requests are checked beforehand.

use std::fs::read_to_string;
use std::path::Path;

/// The bytes that the machine and this process's control groups can still provide, if known.
pub fn available() -> Option<u64> {
    let meminfo = read_to_string("/proc/meminfo").ok()?;
    let swap = field(&meminfo, "SwapFree:")? * 1024;
    let machine = field(&meminfo, "MemAvailable:")? * 1024;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .unwrap_or_default();
    let limits = Path::new(own)
        .ancestors()
        .filter_map(|group| left_in(&Path::new("/sys/fs/cgroup").join(group)));
    Some(limits.fold(machine, u64::min) + swap)
}

fn left_in(group: &Path) -> Option<u64> {
    let number = |name| {
        read_to_string(group.join(name))
            .ok()?
            .trim()
            .parse::<u64>()
            .ok()
    };
    let limit = number("memory.max")?;
    let stat = read_to_string(group.join("memory.stat")).ok()?;
    let reclaimable = field(&stat, "active_file")? + field(&stat, "inactive_file")?;
    Some(
        limit
            .saturating_add(reclaimable)
            .saturating_sub(number("memory.current")?),
    )
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}
