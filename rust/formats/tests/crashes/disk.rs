//! A disk that fails when told to, and keeps only what was synced for certain.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use rustix::io::Errno;
use tensorkeep_store::local::{Disk, DiskFile, NewFile};
use tensorkeep_store::{
    Hold, Info, Kind, Listed, LocalStore, Location, Lock, LockMode, Result, Span,
};

use crate::tree::{Id, Image, Node, Tree};

/// Small enough that a file takes several writes.
const LONGEST_WRITE: usize = 700;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call fails, and does nothing.
    Once(Errno),
    /// So does every later one, as if the process had been killed.
    FromThenOn(Errno),
    /// The call does its work and reports EIO all the same, as POSIX allows.
    DoneButFailed,
    /// A write takes only this many bytes.
    ShortWrite(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FileSystem {
    #[default]
    Plain,
    /// A file has no name until it is linked, as with `O_TMPFILE`.
    UnnamedFiles,
    /// It has no locks, cannot rename a folder, and refuses writes out of order without notice.
    MountedBucket,
    /// The same, and it cannot rename a file either.
    WithoutRename,
}

impl FileSystem {
    fn is_bucket(self) -> bool {
        matches!(self, Self::MountedBucket | Self::WithoutRename)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Setup {
    /// With the number of the call that it strikes.
    pub fault: Option<(usize, Fault)>,
    /// The number of a sync that does nothing, as if the code did not make it.
    pub dropped_sync: Option<usize>,
    pub file_system: FileSystem,
    /// Whether to spare the work of recording what a power cut at each call could leave.
    pub keeps_power: bool,
}

struct State {
    setup: Setup,
    calls: Vec<&'static str>,
    tree: Tree,
    /// What a power cut just after any call so far could have left.
    after_cuts: BTreeSet<Image>,
}

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<State>>);

impl State {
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

impl SimulatedDisk {
    pub fn new(image: &Image, setup: Setup) -> Self {
        Self(Arc::new(Mutex::new(State {
            setup,
            calls: Vec::new(),
            tree: Tree::of(image),
            after_cuts: BTreeSet::new(),
        })))
    }

    /// The top folder, as a newly started process finds it.
    pub fn root(&self) -> Location {
        Location::new(Arc::new(LocalStore::new(Arc::new(self.clone()))), "/")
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

    /// What programs see once this process has ended, while the power stays on.
    pub fn image(&self) -> Image {
        self.state().tree.image()
    }

    pub fn after_power_cut(&self) -> BTreeSet<Image> {
        self.state().tree.after_power_cut()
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
        state.calls.push(name);
        match state.fault() {
            Some(Fault::Once(errno) | Fault::FromThenOn(errno)) => Err(errno.into()),
            Some(Fault::DoneButFailed) => work(&mut state).and(Err(Errno::IO.into())),
            Some(Fault::ShortWrite(_)) | None => work(&mut state),
        }
    }

    /// A call that adds to what a power cut could leave.
    fn change<T>(
        &self,
        name: &'static str,
        work: impl FnOnce(&mut State) -> io::Result<T>,
    ) -> io::Result<T> {
        self.call(name, |state| {
            let outcome = work(state)?;
            // Calls before the fault are those of the run without one.
            let is_new = (state.setup.fault).is_none_or(|(at, _)| state.calls.len() > at);
            if is_new && !state.setup.keeps_power {
                let images = state.tree.after_power_cut();
                state.after_cuts.extend(images);
            }
            Ok(outcome)
        })
    }
}

fn kind_of(node: &Node) -> Kind {
    match node {
        Node::File(_) => Kind::File,
        Node::Folder(_) => Kind::Folder,
    }
}

impl Disk for SimulatedDisk {
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.call("resolve", |_| Ok(path.into()))
    }

    fn create(&self, path: &Path, options: NewFile) -> io::Result<Box<dyn DiskFile>> {
        self.change("create", |state| {
            let file = state.tree.add(Node::File(Default::default()));
            let is_unnamed = state.setup.file_system == FileSystem::UnnamedFiles;
            if !is_unnamed {
                state.tree.name(path, file)?;
            }
            Ok(Box::new(Handle {
                disk: self.clone(),
                file,
                future_name: is_unnamed.then(|| path.into()),
                in_order: options.in_order,
            }) as _)
        })
    }

    fn open(&self, path: &Path, _: Hold) -> Result<Span> {
        Ok(self.call("open", |state| match state.tree.at(path)? {
            Node::File(file) => {
                let bytes = Arc::<[u8]>::from(&file.bytes[..]);
                Ok(Span::new(bytes, path.to_string_lossy()))
            }
            Node::Folder(_) => Err(Errno::ISDIR.into()),
        })?)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change("rename", |state| {
            match (state.setup.file_system, state.tree.at(from)?) {
                (FileSystem::WithoutRename, _) => Err(Errno::NOSYS.into()),
                (FileSystem::MountedBucket, Node::Folder(_)) => Err(Errno::MFILE.into()),
                _ => state.tree.rename(from, to),
            }
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change("remove", |state| match state.tree.at(path)? {
            Node::File(_) => state.tree.unname(path),
            Node::Folder(_) => Err(Errno::ISDIR.into()),
        })
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        self.change("make_folder", |state| {
            let folder = state.tree.add(Node::Folder(Default::default()));
            state.tree.name(path, folder)
        })
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.change("remove_folder", |state| {
            if state.tree.list(path)?.is_empty() {
                state.tree.unname(path)
            } else {
                Err(Errno::NOTEMPTY.into())
            }
        })
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.call("sync_folder", |state| {
            if state.drops_this_sync() {
                return Ok(());
            }
            state.tree.sync_folder(folder)
        })
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<Listed>> {
        self.call("list", |state| {
            let listed = |(name, node): (String, &Node)| Listed {
                name,
                kind: kind_of(node),
                info: None,
            };
            Ok(state.tree.list(folder)?.into_iter().map(listed).collect())
        })
    }

    fn stat(&self, path: &Path) -> io::Result<Info> {
        self.call("stat", |state| {
            let node = state.tree.at(path)?;
            Ok(Info {
                kind: kind_of(node),
                size: match node {
                    Node::File(file) => file.bytes.len() as u64,
                    Node::Folder(_) => 0,
                },
                modified: SystemTime::now(),
                version: state.tree.find(path)?.to_string(),
            })
        })
    }

    fn try_lock(&self, _: &Path, _: LockMode) -> io::Result<Option<Lock>> {
        self.call("lock", |state| {
            Ok((!state.setup.file_system.is_bucket()).then(|| Box::new(()) as Lock))
        })
    }
}

struct Handle {
    disk: SimulatedDisk,
    file: Id,
    future_name: Option<PathBuf>,
    in_order: bool,
}

impl DiskFile for Handle {
    fn reserve(&self, _: u64) -> io::Result<()> {
        self.disk.call("reserve", |_| Ok(()))
    }

    fn block_size(&self) -> usize {
        4096
    }

    fn needs_order(&self) -> bool {
        self.in_order
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        self.disk.change("write", |state| {
            let len = bytes.len().min(match state.fault() {
                Some(Fault::ShortWrite(len)) => len,
                _ => LONGEST_WRITE,
            });
            let (file, start) = (state.tree.file(self.file), offset as usize);
            if state.setup.file_system.is_bucket() && start != file.bytes.len() {
                return Err(Errno::SPIPE.into());
            }
            file.bytes.resize(file.bytes.len().max(start + len), 0);
            file.bytes[start..start + len].copy_from_slice(&bytes[..len]);
            file.is_dirty = true;
            Ok(len)
        })
    }

    fn link(&self) -> io::Result<()> {
        self.disk.change("link", |state| {
            let Some(name) = &self.future_name else {
                return Ok(());
            };
            // Without a journal, a sync from before the link does not save the file.
            state.tree.file(self.file).is_dirty = true;
            state.tree.name(name, self.file)
        })
    }

    fn sync(&self) -> io::Result<()> {
        let outcome = self.disk.call("sync", |state| {
            let is_dropped = state.drops_this_sync();
            state.tree.file(self.file).is_dirty &= is_dropped;
            Ok(())
        });
        outcome.inspect_err(|_| self.disk.state().tree.file(self.file).sync_failed = true)
    }

    /// A close that fails has lost the end of the file, as on NFS past a quota.
    fn close(self: Box<Self>) -> io::Result<()> {
        self.disk.call("close", |_| Ok(())).inspect_err(|_| {
            let mut state = self.disk.state();
            let bytes = &mut state.tree.file(self.file).bytes;
            bytes.truncate(bytes.len() / 2);
        })
    }
}
