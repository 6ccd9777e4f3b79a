use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensorkeep_buffer::Buffer;

use super::{Joined, Pass, Record};
use crate::Result;
use crate::error::invalid;
use crate::source::copy_out;

/// The bytes that tensors are views of.
#[derive(Clone)]
pub enum Storage {
    Memory(Buffer),
    Record(Arc<Record>),
    Joined(Arc<Joined>),
    /// A meta tensor has a shape and no data.
    Absent,
}

pub(super) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl From<Record> for Storage {
    fn from(record: Record) -> Self {
        Storage::Record(Arc::new(record))
    }
}

impl Storage {
    /// Tells the storages of files apart. It is unique in the process.
    pub fn id(&self) -> Option<u64> {
        match self {
            Storage::Record(record) => Some(record.id()),
            Storage::Joined(joined) => Some(joined.id()),
            Storage::Memory(_) | Storage::Absent => None,
        }
    }

    pub fn size(&self) -> Option<u64> {
        match self {
            Storage::Memory(memory) => Some(memory.len() as u64),
            Storage::Record(record) => Some(record.size()),
            Storage::Joined(joined) => Some(joined.size()),
            Storage::Absent => None,
        }
    }

    pub fn is_concurrent(&self) -> bool {
        match self {
            Storage::Record(record) => record.is_concurrent(),
            _ => true,
        }
    }

    /// Whether its bytes come over a network.
    pub fn is_distant(&self) -> bool {
        match self {
            Storage::Record(record) => record.is_distant(),
            Storage::Joined(joined) => joined.is_distant(),
            Storage::Memory(_) | Storage::Absent => false,
        }
    }

    /// Visits the records that hold the bytes.
    pub fn for_each_record(&self, visit: &mut dyn FnMut(&Arc<Record>) -> Result<()>) -> Result<()> {
        match self {
            Storage::Record(record) => visit(record),
            Storage::Joined(joined) => joined.for_each_record(visit),
            Storage::Memory(_) | Storage::Absent => Ok(()),
        }
    }

    pub(super) fn read(&self, pass: &Pass, offset: u64, dst: &mut [u8]) -> Result<()> {
        match self {
            Storage::Memory(memory) => copy_out(memory.as_slice(), offset, dst),
            Storage::Record(record) => pass.read(record, offset, dst),
            Storage::Joined(joined) => joined.read(pass, offset, dst),
            Storage::Absent => Err(invalid!("a meta tensor has no data")),
        }
    }
}
