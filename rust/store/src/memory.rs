//! A bucket in this process's memory, for tests.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use rustix::io::Errno;
use tensorkeep_buffer::fork::PerProcess;

use crate::{
    Condition, Create, Hold, Info, Kind, Lease, Listed, Location, Order, Result, Sink, Span, Store,
    Upload, invalid, take_over,
};

/// Like a real bucket, it has no renames, no locks and no empty folders, it takes writes in order
/// only, and it honours conditions.
#[derive(Clone)]
pub struct MemoryStore {
    url: Arc<str>,
    objects: Arc<PerProcess<Objects>>,
}

#[derive(Default)]
struct Objects {
    by_key: BTreeMap<PathBuf, (Arc<[u8]>, Info)>,
    commits: u64,
}

impl Objects {
    fn under<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Info)> {
        let from_folder = self.by_key.range(folder.to_owned()..);
        from_folder
            .map_while(move |(key, (_, info))| Some((key.strip_prefix(folder).ok()?, info)))
            .filter(|(rest, _)| !rest.as_os_str().is_empty())
    }
}

impl MemoryStore {
    /// `url` is what messages call its root.
    pub fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            objects: Arc::default(),
        }
    }
}

impl Store for MemoryStore {
    fn describe(&self, path: &Path) -> String {
        format!("{}/{}", self.url, path.display())
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        let listed = |(rest, info): (&Path, &Info)| {
            let mut parts = rest.iter();
            let name = parts.next().unwrap_or_default().to_string_lossy().into();
            let info = parts
                .next()
                .map_or_else(|| info.clone(), |_| Info::of_prefix());
            Listed {
                name,
                kind: info.kind,
                info: Some(info),
            }
        };
        let mut entries: Vec<_> = self.objects.lock().under(folder).map(listed).collect();
        entries.dedup_by(|a, b| (&a.name, a.kind) == (&b.name, b.kind));
        Ok(entries)
    }

    fn stat(&self, path: &Path) -> Result<Option<Info>> {
        let objects = self.objects.lock();
        let file = objects.by_key.get(path).map(|(_, info)| info.clone());
        Ok(file.or_else(|| objects.under(path).next().map(|_| Info::of_prefix())))
    }

    fn open(&self, path: &Path, _: Hold) -> Result<Span> {
        let objects = self.objects.lock();
        let (bytes, _) = (objects.by_key.get(path)).ok_or(io::Error::from(Errno::NOENT))?;
        Ok(Span::new(bytes.clone(), self.describe(path)))
    }

    fn create(&self, path: &Path, _: &Create) -> Result<Box<dyn Upload>> {
        Ok(Box::new(MemoryUpload {
            objects: self.objects.clone(),
            key: path.into(),
            bytes: Mutex::default(),
        }))
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.objects.lock().by_key.remove(path);
        Ok(())
    }

    fn claim(&self, lock: &Location) -> Result<Box<dyn Lease>> {
        take_over(lock)
    }
}

struct MemoryUpload {
    objects: Arc<PerProcess<Objects>>,
    key: PathBuf,
    bytes: Mutex<Vec<u8>>,
}

impl Sink for MemoryUpload {
    fn order(&self) -> Order {
        Order::Sequential
    }

    fn write_at(&self, offset: u64, more: &[u8]) -> Result<()> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        if offset != bytes.len() as u64 {
            return Err(invalid!("a bucket takes writes in order only"));
        }
        bytes.extend_from_slice(more);
        Ok(())
    }
}

impl Upload for MemoryUpload {
    fn commit(self: Box<Self>, only_if: Condition) -> Result<()> {
        let bytes = self
            .bytes
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        let mut objects = self.objects.lock();
        only_if.check(objects.by_key.get(&self.key).map(|(_, info)| info))?;
        objects.commits += 1;
        let info = Info {
            kind: Kind::File,
            size: bytes.len() as u64,
            modified: SystemTime::now(),
            version: objects.commits.to_string(),
        };
        objects.by_key.insert(self.key, (bytes.into(), info));
        Ok(())
    }
}
