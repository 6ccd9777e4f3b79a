//! The checkpoint that a delta is made from, and how each finds the other.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use tensorkeep_store::{Hold, Location};

use super::index::Reference;
use super::names;
use crate::error::{corrupt, invalid, over_limit};
use crate::{Access, Checkpoint, Error, ErrorKind, Format, Result, Storage, Tensor, open_location};

/// The most deltas that lie between a file and a whole checkpoint, that file included.
pub const MAX_CHAIN: usize = 100;

/// Where a reader looks for a delta's base.
#[derive(Clone, Default)]
pub enum BaseChoice {
    /// Where the delta says.
    #[default]
    Recorded,
    At(Location),
    /// Nowhere: the delta is only patched in, or looked at.
    Unopened,
}

pub struct Base {
    pub(crate) location: Location,
    tensors: HashMap<u64, Tensor>,
    /// This one, and then its own bases.
    pub(crate) chain: Vec<String>,
    /// Every file that reading it takes. A distributed checkpoint's folder stands for all in it.
    files: Vec<String>,
}

impl Base {
    /// A base may be unencrypted: the delta's fingerprints vouch for it.
    pub fn open(location: &Location, access: &Access) -> Result<Self> {
        if access.depth >= MAX_CHAIN {
            return Err(over_limit!(
                "the chain of deltas is a circle, or would pass the limit of {MAX_CHAIN}; save a whole checkpoint before that"
            ));
        }
        let access = Access {
            demands_encryption: false,
            base: BaseChoice::Recorded,
            depth: access.depth + 1,
            ..access.clone()
        };
        let opened = open_location(location, &access).map_err(as_settled)?;
        let Checkpoint {
            mut contents,
            root,
            format,
            ..
        } = opened;
        if format == Format::Distributed {
            let is_metadata = location
                .name()
                .is_some_and(|name| name.ends_with(".metadata"));
            let folder = if is_metadata {
                &location.parent()
            } else {
                location
            };
            contents.files.push(folder.to_string());
        }
        let mut tensors = HashMap::new();
        for (name, row) in names::of_rows(&contents.graph, root) {
            let tensor = &contents.entries[row].tensor;
            if !matches!(tensor.storage(), Storage::Absent) {
                tensors.entry(name).or_insert_with(|| tensor.clone());
            }
        }
        Ok(Self {
            location: location.clone(),
            tensors,
            chain: [location.to_string()]
                .into_iter()
                .chain(contents.bases)
                .collect(),
            files: contents.files,
        })
    }

    /// Opens the base that the delta `file` records as `name`, or the one that the reader chose.
    pub(crate) fn find(
        name: &str,
        file: Option<&Location>,
        access: &Access,
    ) -> Result<Option<Self>> {
        let opened = match (&access.base, file) {
            (BaseChoice::Unopened, _) => return Ok(None),
            (BaseChoice::At(location), _) => Self::open(location, access),
            (BaseChoice::Recorded, Some(file)) => Self::open_beside(name, file, access),
            (BaseChoice::Recorded, None) => {
                let cause =
                    format!("it is a delta, and has no folder to find {name:?} in; pass base=");
                return Err(ErrorKind::Incompatible(cause).into());
            }
        };
        match opened {
            Err(error) if access.depth == 0 => Err(as_fault_of_delta(error)),
            opened => opened.map(Some),
        }
    }

    /// A delta that is reached by a link may have its base beside the link, or beside the file.
    fn open_beside(name: &str, file: &Location, access: &Access) -> Result<Self> {
        let (beside_link, real) = (beside(file, name)?, file.resolve()?);
        if real.path() != file.path() && beside_link.stat()?.is_none() {
            return Self::open(&beside(&real, name)?, access);
        }
        Self::open(&beside_link, access)
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    pub(crate) fn files(&self) -> &[String] {
        &self.files
    }

    /// Fails if a delta of this base cannot be saved as `target`.
    pub fn check_target(&self, target: &Location) -> Result<()> {
        let is_local = target.store().is_local();
        let real = |name: &String| match Path::new(".").join(name).canonicalize() {
            Ok(real) if is_local => real,
            _ => name.into(),
        };
        let target = real(&target.to_string());
        if self.files.iter().any(|file| target.starts_with(real(file))) {
            return Err(invalid!(
                "a delta cannot be saved as {}: that is, or lies in, what it needs as a base",
                target.display()
            ));
        }
        Ok(())
    }

    pub(super) fn named(&self, name: u64) -> Option<&Tensor> {
        self.tensors.get(&name)
    }

    /// The view that a segment refers to, if the base has it.
    pub(super) fn view(&self, reference: &Reference) -> Option<Tensor> {
        let tensor = self.named(reference.name)?;
        let mut layout = tensor.layout().clone();
        for (dimension, &(start, len)) in reference.region.iter().flatten().enumerate() {
            layout = layout.narrow(dimension, start, len, 1).ok()?;
        }
        if let Some(order) = &reference.order {
            let order: Vec<_> = order.iter().copied().map(Some).collect();
            layout = layout.arrange(&order).ok()?;
        }
        tensor.view(tensor.dtype(), layout).ok()
    }
}

/// A base that lacks a file has been tried twice. Each delta above it would double the tries.
fn as_settled(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Incomplete(cause) => {
            corrupt!("{cause}").in_file(error.file().unwrap_or_default())
        }
        _ => error,
    }
}

/// A delta whose base is gone or damaged is as unreadable as a damaged file.
fn as_fault_of_delta(error: Error) -> Error {
    let base = error.file().unwrap_or_default();
    match error.kind() {
        ErrorKind::Limit(cause) => over_limit!("{cause}"),
        _ if error.is_absence() => {
            corrupt!("its base {base} is missing; if it has moved, pass base=")
        }
        cause if error.is_damage() => corrupt!("its base {base} is damaged: {cause}"),
        _ => error,
    }
}

/// The location that `name` leads to from the folder of `file`. It is always in the same store.
pub(crate) fn beside(file: &Location, name: &str) -> Result<Location> {
    let (mut found, is_local) = (file.parent(), file.store().is_local());
    let leads_out = || corrupt!("the name of its base, {name:?}, leads out of its store");
    for part in Path::new(name).components() {
        found = match part {
            Component::Normal(_) if !name.contains('\0') => found.join(part),
            Component::CurDir => found,
            // On a disk, only the system knows where the parent of a linked folder is.
            Component::ParentDir if is_local => found.join(part),
            Component::ParentDir if found.name().is_some() => found.parent(),
            _ => return Err(leads_out()),
        };
    }
    Ok(found)
}

/// The name that leads from the folder of `target` to `base`. `None` if they are in different stores.
pub fn relative_name(target: &Location, base: &Location) -> Result<Option<String>> {
    let root = |location: &Location| location.store().describe(Path::new(""));
    if target.store().is_local() != base.store().is_local() || root(target) != root(base) {
        return Ok(None);
    }
    let real_folder = |location: &Location| -> Result<PathBuf> {
        let folder = location.parent();
        if !location.store().is_local() {
            return Ok(folder.path().into());
        }
        let real = Path::new(".").join(folder.path()).canonicalize();
        real.map_err(|error| Error::from(error).in_file(location))
    };
    let from = real_folder(&target.resolve()?)?;
    let to = match base.path().file_name() {
        Some(name) => real_folder(base)?.join(name),
        None => real_folder(&base.join("any"))?,
    };
    let pairs = from.components().zip(to.components());
    let shared = pairs.take_while(|(from, to)| from == to).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let name: PathBuf = up.chain(to.components().skip(shared)).collect();
    let name = name.into_os_string().into_string();
    let name = name.map_err(|name| invalid!("the base's path {name:?} is not Unicode text"))?;
    Ok(Some(if name.is_empty() { ".".into() } else { name }))
}

/// The base that a file records, or `None` if it is no delta. It takes no key, and opens no base.
pub fn base_of(file: &Location) -> Result<Option<Location>> {
    let source = file.open(Hold::Always)?;
    let name = super::super::reader::recorded_base(&source).map_err(|error| error.in_file(file))?;
    name.map(|name| beside(file, &name)).transpose()
}
