//! A folder whose dense tensors are deltas of another folder's.
//!
//! Each rank has one more file, a delta of `{name: its chunk}`. The place of each of those chunks is
//! that whole file, with a descriptor that readers without deltas refuse.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_pickle::Node;
use tensorkeep_store::{Hold, Location};
use tensorkeep_transform::Pipeline;

use super::embedded::row_major;
use super::files::{METADATA, is_deltas_name};
use super::metadata::{Place, files_in};
use crate::error::corrupt;
use crate::output::{Draft, Piece};
use crate::source::Span;
use crate::tk::Opened;
use crate::tk::delta::{self, Base, DeltaOptions};
use crate::{Access, Contents, Result, Tensor};

pub const DESCRIPTOR: &str = "delta@tensorkeep/1";

impl Place {
    pub fn is_delta(&self) -> bool {
        self.transforms == [DESCRIPTOR]
    }
}

/// One rank's file. Each chunk has the name of its tensor, and its offsets in it.
pub fn draft_deltas(
    chunks: Vec<(String, Vec<usize>, Piece)>,
    pipeline: Pipeline,
    base: Arc<Base>,
    base_name: String,
) -> Result<impl Draft> {
    let (mut contents, mut entries, mut origins) =
        (Contents::default(), Vec::new(), HashMap::new());
    for (name, offsets, values) in chunks {
        let key = contents.graph.add_str(&name);
        entries.push((key, contents.add(row_major(values)?)));
        origins.insert(name, offsets);
    }
    let root = contents.graph.add(Node::Dict(entries));
    let options = DeltaOptions {
        base,
        base_name,
        origins,
    };
    delta::draft(contents, root, None, pipeline, options)
}

/// The base that all of a folder's files of deltas share.
pub struct SharedBase {
    name: String,
    /// `None` if the reader wants it unopened.
    base: Option<Base>,
    access: Access,
}

impl SharedBase {
    /// Opens the base that `file`, which lies at `location`, records.
    pub fn open(file: &Span, location: &Location, access: &Access) -> Result<Self> {
        let mut contents = Contents {
            access: access.clone(),
            ..Contents::default()
        };
        let opened = Opened::new(&mut contents, file).map_err(|it| it.in_file(file.name()))?;
        let name = (opened.base).ok_or_else(|| corrupt!("it is no delta").in_file(file.name()))?;
        Ok(Self {
            base: Base::find(&name, Some(location), access)?,
            access: access.clone(),
            name,
        })
    }

    /// Records the chain of bases in what the folder was opened as.
    pub fn describe(&self, contents: &mut Contents) {
        contents.recorded_base = Some(self.name.clone());
        if let Some(base) = &self.base {
            contents.bases.clone_from(&base.chain);
            contents.files.extend_from_slice(base.files());
        }
    }

    /// The chunks in one rank's file, by name. `contents` lends its caches.
    pub fn chunks_in(
        &self,
        file: &Span,
        mut contents: Contents,
    ) -> Result<IndexMap<String, Tensor>> {
        contents.access = self.access.clone();
        let opened = Opened::new(&mut contents, file)?;
        if opened.base.as_ref() != Some(&self.name) {
            return Err(corrupt!("it is no delta of {:?}", self.name));
        }
        let root = delta::read(&mut contents, opened, self.base.as_ref())?.root;
        let entries = contents.graph.entries(root).unwrap_or_default().iter();
        let named = entries.filter_map(|&(key, value)| {
            let name = contents.graph.str(key)?.into();
            Some((name, contents.entry(value)?.tensor.clone()))
        });
        Ok(named.collect())
    }
}

/// The base that a folder records, or `None` if it has no deltas. It takes no key, and opens no base.
pub fn base_of(folder: &Location) -> Result<Option<Location>> {
    if !folder.names()?.iter().any(|name| is_deltas_name(name)) {
        return Ok(None);
    }
    // A save that was killed may have left files that the metadata does not refer to.
    let metadata = folder.join(METADATA).open(Hold::Always)?.read_all()?;
    let files = files_in(&metadata)?;
    match files.iter().filter(|name| is_deltas_name(name)).min() {
        Some(name) => delta::base_of(&folder.join(name)),
        None => Ok(None),
    }
}
