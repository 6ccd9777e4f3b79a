//! Reads the ranks' files one at a time, so that only one's pickle is in memory.

use std::collections::HashSet;
use std::sync::Arc;

use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;

use crate::error::over_limit;
use crate::open::read_file;
use crate::source::Folder;
use crate::tensor::Record;
use crate::{Contents, Error, ErrorKind, Layout, Result, Storage, Tensor};

/// The joined tensors may take this many bytes, or `MOST_GROWTH` times what the files store.
const ALWAYS_JOINED: u64 = 1 << 30;
const MOST_GROWTH: u64 = 16;

pub fn missing_rank(rank: usize, name: &str) -> Error {
    let cause =
        format!("the checkpoint is incomplete: the file of rank {rank}, {name:?}, is missing");
    ErrorKind::Incomplete(cause).into()
}

pub struct RankFile {
    pub name: String,
    pub contents: Contents,
    pub root: Id,
}

pub struct RankFiles<'a> {
    folder: &'a mut Folder,
    names: Vec<String>,
    records: Vec<Arc<Record>>,
}

impl<'a> RankFiles<'a> {
    pub fn new(folder: &'a mut Folder) -> Self {
        Self {
            folder,
            names: Vec::new(),
            records: Vec::new(),
        }
    }

    pub fn open_together<'n>(&mut self, names: impl Iterator<Item = &'n str>) -> Result<()> {
        self.folder.open_together(names)
    }

    /// Reads a file of the checkpoint `whole` into contents of its own.
    pub fn read(&mut self, whole: &mut Contents, name: &str) -> Result<RankFile> {
        let mut contents = Contents {
            spills: whole.spills.clone(),
            chunks: whole.chunks.clone(),
            access: whole.access.clone(),
            ..Contents::default()
        };
        let file = self.folder.open(name)?;
        let found = read_file(&mut contents, &file, None);
        let root = found.map_err(|error| error.in_file(file.name()))?.root;
        whole.files.append(&mut contents.files);
        whole.assumes_byte_order |= contents.assumes_byte_order;
        whole.pickled_size = whole.pickled_size.max(contents.pickled_size);

        let mut records = Vec::new();
        for entry in &contents.entries {
            if let Storage::Record(record) = entry.tensor.storage() {
                records.push(record.clone());
            }
        }
        records.sort_by_key(|record| record.id());
        records.dedup_by_key(|record| record.id());
        self.records.extend(records);
        self.names.push(name.into());
        Ok(RankFile {
            name: name.into(),
            contents,
            root,
        })
    }

    /// Gives the names of the files that were read. What no joined tensor uses of them, such as
    /// replicas and an optimizer's moments, gets rows outside the tree, so that `verify` checks it.
    pub fn finish(self, whole: &mut Contents) -> Result<Vec<String>> {
        self.check_growth(whole)?;
        for record in self.records {
            if !record.is_claimed() {
                let (nothing, storage) = (Layout::flat(0..0), Storage::Record(record));
                let row = Tensor::new(DType::UInt8, nothing, storage);
                whole.entries.extend(row.ok().map(Into::into));
            }
        }
        Ok(self.names)
    }

    /// Every joined tensor is made anew, however many others are views of the same bytes.
    fn check_growth(&self, whole: &Contents) -> Result<()> {
        let mut seen = HashSet::new();
        let storages = whole.entries.iter().map(|entry| entry.tensor.storage());
        let sizes = storages.filter(|storage| seen.insert(storage.id()));
        let joined = sizes.filter_map(Storage::size).fold(0, u64::saturating_add);
        let records = self.records.iter().map(|record| record.size());
        let stored = records.fold(0, u64::saturating_add);
        if joined > ALWAYS_JOINED.max(stored.saturating_mul(MOST_GROWTH)) {
            return Err(over_limit!(
                "the ranks' {stored} stored bytes would join into {joined}; the limit is {MOST_GROWTH} times"
            ));
        }
        Ok(())
    }
}
