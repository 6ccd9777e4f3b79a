//! Reads torch's first format: a tar of a storage table, a tensor table and a pickle.

use std::collections::HashMap;

use tensorkeep_pickle::{Graph, Id};

use super::pickles::Pickles;
use super::rebuild::{count, empty, rebuild, storage_class, storage_key, view_of};
use crate::error::{corrupt, over_limit, unsupported};
use crate::open::Found;
use crate::source::Span;
use crate::tensor::Record;
use crate::wrapping::{self, TarListing};
use crate::{Contents, Entry, Error, Format, Layout, Result, Tensor};

const MEMBERS: [&str; 3] = ["storages", "tensors", "pickle"];

pub(crate) fn read_tar(contents: &mut Contents, source: &Span) -> Result<Found> {
    let mut listing = TarListing::read(source);
    let own = MEMBERS.map(|name| listing.files.get(name).cloned());
    if let [Some(storages), Some(tensors), Some(pickle)] = &own {
        return read_members(contents, storages, tensors, pickle);
    }
    if let Some(fault) = listing.fault.take() {
        return Err(fault);
    }
    if own.iter().flatten().count() < 2
        && let Some(found) = wrapping::read_tar(contents, source, &listing)?
    {
        return Ok(found);
    }
    let names: Vec<_> = listing.files.keys().take(8).collect();
    Err(unsupported!(
        "it is a tar with neither torch's {MEMBERS:?} nor a checkpoint inside. It holds {names:?}"
    ))
}

fn read_members(
    contents: &mut Contents,
    storages: &Span,
    tensors: &Span,
    pickle: &Span,
) -> Result<Found> {
    let mut tables = Tables::default();
    tables.read_storages(&mut Pickles::new(storages))?;
    tables.read_tensors(&mut Pickles::new(tensors))?;

    let start = contents.graph.len();
    let root = Pickles::new(pickle).next(&mut contents.graph)?;
    contents.pickled_size += pickle.size();
    rebuild(contents, start, |graph, key| {
        storage_key(graph, key)
            .map(|key| tables.get(&key).cloned())
            .transpose()
    })?;
    Ok(Found::new(Format::Tar, root))
}

#[derive(Default)]
struct Tables {
    graph: Graph,
    entries: HashMap<String, Entry>,
}

fn malformed() -> Error {
    corrupt!("the tar's table of storages or tensors is malformed")
}

impl Tables {
    fn get(&self, key: &str) -> Result<&Entry> {
        self.entries
            .get(key)
            .ok_or_else(|| corrupt!("the tar has no storage or tensor {key:?}"))
    }

    fn key(&self, id: Id) -> Result<String> {
        storage_key(&self.graph, id)
            .map(String::from)
            .ok_or_else(malformed)
    }

    fn row<const N: usize>(&self, id: Id) -> Result<[Id; N]> {
        self.graph
            .sequence(id)
            .and_then(|row| row.try_into().ok())
            .ok_or_else(malformed)
    }

    fn count(&self, id: Id) -> Result<usize> {
        count(&self.graph, id).ok_or_else(malformed)
    }

    fn read_storages(&mut self, table: &mut Pickles) -> Result<()> {
        let rows = table.next(&mut self.graph)?;
        for _ in 0..self.count(rows)? {
            let row = table.next(&mut self.graph)?;
            let [key, location, class] = self.row(row)?;
            let (key, (dtype, role)) = (self.key(key)?, storage_class(&self.graph, class)?);
            let layout = Layout::run(0, table.count()?)?;
            let record = Record::new(
                key.clone(),
                table.take((layout.numel() * dtype.size()) as u64)?,
                None,
            );
            let location = self
                .graph
                .str(location)
                .filter(|&location| location != "cpu")
                .map(Box::from);
            self.entries.insert(
                key,
                Entry {
                    role,
                    location,
                    ..Tensor::new(dtype, layout, record.into())?.into()
                },
            );
        }
        let views = table.next(&mut self.graph)?;
        for &view in self.graph.sequence(views).ok_or_else(malformed)? {
            let [key, whole, offset, len] = self.row(view)?;
            let whole = self.get(&self.key(whole)?)?;
            let layout = Layout::run(self.count(offset)?, self.count(len)?)?;
            let entry = Entry {
                role: whole.role,
                ..view_of(whole, whole.tensor.dtype(), layout)?
            };
            self.entries.insert(self.key(key)?, entry);
        }
        Ok(())
    }

    fn read_tensors(&mut self, table: &mut Pickles) -> Result<()> {
        let rows = table.next(&mut self.graph)?;
        for _ in 0..self.count(rows)? {
            let row = table.next(&mut self.graph)?;
            let [key, storage, _class] = self.row(row)?;
            let rank = u32::from_le_bytes(table.take(8)?.read_array(0)?);
            if rank > 64 {
                return Err(over_limit!(
                    "a tensor has {rank} dimensions; the limit is 64"
                ));
            }
            let mut counts = || (0..rank).map(|_| table.count()).collect::<Result<_>>();
            let layout = Layout::new(counts()?, counts()?, table.count()?)?;
            let entry = match storage {
                Id::NONE => empty(tensorkeep_kernels::DType::Float32)?,
                _ => {
                    let storage = self.get(&self.key(storage)?)?;
                    let dtype = storage.tensor.dtype();
                    // Scalars did not exist yet: rank 0 meant no elements.
                    if rank == 0 && storage.tensor.layout().numel() == 0 {
                        empty(dtype)?
                    } else {
                        view_of(storage, dtype, layout)?
                    }
                }
            };
            self.entries.insert(self.key(key)?, entry);
        }
        Ok(())
    }
}
