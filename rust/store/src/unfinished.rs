//! The hidden names of work in progress. Each says which process it belongs to, so that a later
//! save can tell what a killed one left from what a live one is writing, without any lock.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tensorkeep_buffer::fork::PerProcess;

use crate::{Location, Result};

const PREFIX: &str = ".tensorkeep-";
/// No one can ask after a process on another machine. It counts as dead once it has written
/// nothing for this long.
const SILENCE_OF_THE_DEAD: Duration = Duration::from_secs(60 * 60);

pub const TAG_LEN: usize = 12;

/// The tags of this process's work that has ended and could not be cleared away.
static GIVEN_UP: PerProcess<HashSet<String>> = PerProcess::new();

/// Hexadecimal digits that no other save has.
pub fn random_tag() -> Result<String> {
    let number = u128::from_le_bytes(tensorkeep_transform::random_bytes()?);
    Ok(format!("{number:032x}")[..TAG_LEN].into())
}

/// What a hidden name is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A file or a folder that is to be renamed, or is being removed.
    Staging,
    /// An empty file that says that a save is writing the files with its tag.
    Saving,
    /// The same, for a first save, whose files have no tag.
    SavingFirst,
    /// An empty file that says that a folder beside it is being filled or emptied in place.
    Folder,
}

const SUFFIXES: [(Purpose, &str); 4] = [
    (Purpose::Staging, "tmp"),
    (Purpose::Saving, "saving"),
    (Purpose::SavingFirst, "first"),
    (Purpose::Folder, "unfinished"),
];

/// A name of the form `.tensorkeep-MACHINE-PID-START-TAG-SUBJECT.PURPOSE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unfinished {
    owner: Owner,
    pub tag: String,
    /// What the work is on, where that matters.
    pub subject: String,
    pub purpose: Purpose,
}

impl Unfinished {
    /// A new name that belongs to this process.
    pub fn new(purpose: Purpose, subject: &str) -> Result<Self> {
        Ok(Self {
            owner: Owner::this_process(),
            tag: random_tag()?,
            subject: subject.into(),
            purpose,
        })
    }

    pub fn parse(name: &str) -> Option<Self> {
        let (fields, suffix) = name.strip_prefix(PREFIX)?.rsplit_once('.')?;
        let mut fields = fields.splitn(5, '-');
        let owner = Owner {
            machine: u32::from_str_radix(fields.next()?, 16).ok()?,
            pid: fields.next()?.parse().ok()?,
            start: fields.next()?.parse().ok()?,
        };
        Some(Self {
            owner,
            tag: fields.next().filter(|tag| tag.len() == TAG_LEN)?.into(),
            subject: fields.next()?.into(),
            purpose: SUFFIXES.iter().find(|(_, known)| *known == suffix)?.0,
        })
    }

    pub fn is_of_this_process(&self) -> bool {
        self.owner == Owner::this_process()
    }

    /// Lets this process's later saves clear the work away, as if a dead process had left it.
    pub fn give_up(&self) {
        GIVEN_UP.lock().insert(self.tag.clone());
    }

    /// Whether its process has ended. `written` are the other things that the process writes.
    pub fn is_abandoned(
        &self,
        folder: &Location,
        written: impl IntoIterator<Item = Location>,
    ) -> bool {
        if self.owner.machine == Owner::this_process().machine {
            return GIVEN_UP.lock().contains(&self.tag) || !self.owner.is_running();
        }
        let is_old = |location: Location| match location.stat() {
            Ok(Some(info)) => info
                .modified
                .elapsed()
                .is_ok_and(|age| age > SILENCE_OF_THE_DEAD),
            found => found.is_ok(),
        };
        is_old(folder.join(self.to_string())) && written.into_iter().all(is_old)
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (
            Owner {
                machine,
                pid,
                start,
            },
            Self { tag, subject, .. },
        ) = (self.owner, self);
        let suffix = SUFFIXES.iter().find(|(known, _)| *known == self.purpose);
        let suffix = suffix.map_or("", |(_, suffix)| suffix);
        write!(
            f,
            "{PREFIX}{machine:08x}-{pid}-{start}-{tag}-{subject}.{suffix}"
        )
    }
}

/// A process. Ids are used again, so its time of starting is a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Owner {
    /// Equal for processes that see one another's ids: of one host, one boot and one container.
    machine: u32,
    pid: i32,
    start: u64,
}

impl Owner {
    fn this_process() -> Self {
        static THIS: PerProcess<Option<Owner>> = PerProcess::new();
        *THIS.lock().get_or_insert_with(|| {
            let mut machine = crc32fast::Hasher::new();
            machine.update(rustix::system::uname().nodename().to_bytes());
            machine.update(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
            let container = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
            machine.update(container.as_os_str().as_encoded_bytes());
            let pid = std::process::id().cast_signed();
            Self {
                machine: machine.finalize(),
                pid,
                start: status_of(pid).map_or(0, |(_, start)| start),
            }
        })
    }

    /// For a process of this machine. In doubt, it is running.
    fn is_running(self) -> bool {
        let exists = Pid::from_raw(self.pid.max(0))
            .is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH));
        exists
            && status_of(self.pid)
                .is_none_or(|(is_zombie, start)| !is_zombie && start == self.start)
    }
}

/// Whether a process is a zombie, and when it started.
fn status_of(pid: i32) -> Option<(bool, u64)> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The fields from the third on follow the program's name, which may hold anything.
    let mut fields = status.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()? == "Z", fields.nth(18)?.parse().ok()?))
}

/// Removes the staged files and folders that dead processes left among `entries`, and returns
/// what went wrong.
pub fn sweep_staged(folder: &Location, entries: &[crate::Listed]) -> Vec<crate::Error> {
    let sweep = |entry: &crate::Listed| {
        let name =
            Unfinished::parse(&entry.name).filter(|name| name.purpose == Purpose::Staging)?;
        let location = folder.join(&entry.name);
        if entry.kind != crate::Kind::Folder {
            return name
                .is_abandoned(folder, [])
                .then(|| location.remove())?
                .err();
        }
        let inside = location.names().unwrap_or_default();
        let is_abandoned = name.is_abandoned(folder, inside.iter().map(|name| location.join(name)));
        is_abandoned.then(|| location.remove_tree())?.err()
    };
    entries.iter().filter_map(sweep).collect()
}
