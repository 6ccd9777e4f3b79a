//! One folder on a disk that fails when told to, and keeps only what was synced for certain.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Errno;
use tensorkeep_formats::output::{Disk, DiskFile};

/// Small enough that a file takes several writes.
const LONGEST_WRITE: usize = 400;

/// The contents of each file, by name.
pub type Image = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call fails, and does nothing.
    Once(Errno),
    /// So does every later one.
    FromThenOn(Errno),
    /// The call does its work and reports EIO all the same, as POSIX allows.
    DoneButFailed,
    /// A write takes only this many bytes.
    ShortWrite(usize),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Setup {
    /// With the number of the call that it strikes.
    pub fault: Option<(usize, Fault)>,
    /// The number of a sync that does nothing, as if the code did not make it.
    pub dropped_sync: Option<usize>,
    /// Whether a file has no name until it is linked, as with `O_TMPFILE`.
    pub unnamed_files: bool,
}

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    is_dirty: bool,
    /// Linux marks pages clean when it fails to write them, so a second sync proves nothing.
    sync_failed: bool,
}

/// What a power cut makes of bytes that were not synced.
type Fate = fn(&[u8]) -> Vec<u8>;

/// Names that are given to a file or removed, all at once or not at all.
type Change = Vec<(String, Option<usize>)>;

#[derive(Default)]
struct State {
    setup: Setup,
    calls: Vec<&'static str>,
    files: Vec<File>,
    synced_names: BTreeMap<String, usize>,
    unsynced: Vec<Change>,
    /// What a power cut just before any call so far could have left.
    after_cuts: BTreeSet<Image>,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

impl State {
    /// The names, given which of the unsynced changes count.
    fn names(&self, counts: impl Fn(usize) -> bool) -> BTreeMap<String, usize> {
        let mut names = self.synced_names.clone();
        let kept = self.unsynced.iter().enumerate().filter(|(n, _)| counts(*n));
        for (name, file) in kept.flat_map(|(_, change)| change) {
            match file {
                Some(file) => names.insert(name.clone(), *file),
                None => names.remove(name),
            };
        }
        names
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        let found = self.names(|_| true).get(&name_of(path)).copied();
        found.ok_or(Errno::NOENT.into())
    }

    /// Any of the unsynced changes to names may last, in any combination, and unsynced contents may
    /// be kept, lost, cut short or garbled.
    fn after_power_cut(&self) -> BTreeSet<Image> {
        let fates: [Fate; 4] = [
            |bytes| bytes.to_vec(),
            |_| Vec::new(),
            |bytes| bytes[..bytes.len() / 2].to_vec(),
            |bytes| {
                let (head, tail) = bytes.split_at(bytes.len() * 3 / 4);
                head.iter()
                    .copied()
                    .chain(tail.iter().map(|b| !b))
                    .collect()
            },
        ];
        let mut images = BTreeSet::new();
        for kept in 0..1_usize << self.unsynced.len() {
            for fate in fates {
                let contents = |file: &File| match file.is_dirty || file.sync_failed {
                    true => fate(&file.bytes),
                    false => file.bytes.clone(),
                };
                let names = self.names(|change| kept >> change & 1 == 1).into_iter();
                // No reader looks at a staged file, and each has a random name.
                let visible = names.filter(|(name, _)| !name.starts_with('.'));
                let image = visible.map(|(name, file)| (name, contents(&self.files[file])));
                images.insert(image.collect());
            }
        }
        images
    }

    fn syncs(&self) -> usize {
        let is_sync = |call: &&&str| call.starts_with("sync");
        self.calls.iter().filter(is_sync).count()
    }

    fn drops_this_sync(&self) -> bool {
        self.setup.dropped_sync == Some(self.syncs() - 1)
    }

    fn fault(&self) -> Option<Fault> {
        let ((at, fault), call) = (self.setup.fault?, self.calls.len() - 1);
        (call == at || (call > at && matches!(fault, Fault::FromThenOn(_)))).then_some(fault)
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

impl SimulatedDisk {
    pub fn new(image: &Image, setup: Setup) -> Self {
        let file = |bytes: &Vec<u8>| File {
            bytes: bytes.clone(),
            ..File::default()
        };
        Self(Arc::new(Mutex::new(State {
            setup,
            files: image.values().map(file).collect(),
            synced_names: image.keys().cloned().zip(0..).collect(),
            ..State::default()
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn calls(&self) -> Vec<&'static str> {
        self.state().calls.clone()
    }

    pub fn syncs(&self) -> usize {
        self.state().syncs()
    }

    /// What programs see while the power stays on.
    pub fn image(&self) -> Image {
        let state = self.state();
        let names = state.names(|_| true).into_iter();
        let contents = |(name, file): (String, usize)| (name, state.files[file].bytes.clone());
        names.map(contents).collect()
    }

    pub fn after_power_cut(&self) -> BTreeSet<Image> {
        self.state().after_power_cut()
    }

    pub fn after_earlier_power_cuts(&self) -> BTreeSet<Image> {
        self.state().after_cuts.clone()
    }

    fn call<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut state = self.state();
        // Calls before the fault are those of the run without one.
        if (state.setup.fault).is_none_or(|(at, _)| state.calls.len() > at) {
            let images = state.after_power_cut();
            state.after_cuts.extend(images);
        }
        state.calls.push(name);
        match state.fault() {
            Some(Fault::Once(errno) | Fault::FromThenOn(errno)) => Err(errno.into()),
            Some(Fault::DoneButFailed) => work(&mut state).and(Err(Errno::IO.into())),
            Some(Fault::ShortWrite(_)) | None => work(&mut state),
        }
    }
}

impl Disk for SimulatedDisk {
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.call("resolve", |_| Ok(path.into()))
    }

    fn create(&self, path: &Path, _: &Path, _: bool) -> io::Result<Box<dyn DiskFile>> {
        self.call("create", |state| {
            let file = state.files.len();
            state.files.push(File::default());
            let mut naming = Some(vec![(name_of(path), Some(file))]);
            if !state.setup.unnamed_files {
                state.unsynced.extend(naming.take());
            }
            let disk = self.clone();
            Ok(Box::new(Handle { disk, file, naming }) as _)
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call("rename", |state| {
            let change = vec![
                (name_of(from), None),
                (name_of(to), Some(state.find(from)?)),
            ];
            state.unsynced.push(change);
            Ok(())
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.call("remove", |state| {
            state.find(path)?;
            state.unsynced.push(vec![(name_of(path), None)]);
            Ok(())
        })
    }

    fn sync_folder(&self, _: &Path) -> io::Result<()> {
        self.call("sync_folder", |state| {
            if !state.drops_this_sync() {
                state.synced_names = state.names(|_| true);
                state.unsynced.clear();
            }
            Ok(())
        })
    }

    fn list(&self, _: &Path) -> io::Result<Vec<String>> {
        self.call("list", |state| {
            Ok(state.names(|_| true).into_keys().collect())
        })
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.call("read", |state| {
            Ok(state.files[state.find(path)?].bytes.clone())
        })
    }
}

struct Handle {
    disk: SimulatedDisk,
    file: usize,
    naming: Option<Change>,
}

impl DiskFile for Handle {
    fn reserve(&self, _: u64) -> io::Result<()> {
        self.disk.call("reserve", |_| Ok(()))
    }

    fn block_size(&self) -> usize {
        4096
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        self.disk.call("write", |state| {
            let len = bytes.len().min(match state.fault() {
                Some(Fault::ShortWrite(len)) => len,
                _ => LONGEST_WRITE,
            });
            let (file, end) = (&mut state.files[self.file], offset as usize + len);
            file.bytes.resize(end.max(file.bytes.len()), 0);
            file.bytes[offset as usize..end].copy_from_slice(&bytes[..len]);
            file.is_dirty = true;
            Ok(len)
        })
    }

    fn sync(&self) -> io::Result<()> {
        let outcome = self.disk.call("sync", |state| {
            state.files[self.file].is_dirty &= state.drops_this_sync();
            Ok(())
        });
        outcome.inspect_err(|_| self.disk.state().files[self.file].sync_failed = true)
    }

    fn link(&self) -> io::Result<()> {
        self.disk.call("link", |state| {
            state.unsynced.extend(self.naming.clone());
            Ok(())
        })
    }
}
