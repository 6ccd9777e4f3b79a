//! Writes the zip format.

use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;

use super::METADATA_RECORD;
use super::lower::{Lowered, lower};
use crate::output::{Piece, Sequence};
use crate::zip::ZipWriter;
use crate::{Contents, Metadata, Result};

/// The file that holds the value `root`, with its real floating-point tensors cast to `cast`.
///
/// There is no `.format_version` record, so torch looks each offset up instead of predicting it.
pub fn draft(contents: Contents, root: Id, cast: Option<DType>) -> Result<Sequence> {
    draft_into(ZipWriter::default(), contents, root, cast)
}

/// As [`draft`], with what a reader needs to check a slice on its own.
pub fn draft_with_block_crcs(
    contents: Contents,
    root: Id,
    cast: Option<DType>,
) -> Result<Sequence> {
    let mut zip = ZipWriter::default();
    zip.with_block_crcs = true;
    draft_into(zip, contents, root, cast)
}

fn draft_into(
    zip: ZipWriter,
    mut contents: Contents,
    root: Id,
    cast: Option<DType>,
) -> Result<Sequence> {
    let metadata = std::mem::take(&mut contents.metadata);
    Ok(lay_out(zip, &metadata, lower(contents, root, cast)?))
}

pub(crate) fn draft_lowered(metadata: &Metadata, lowered: Lowered) -> Sequence {
    lay_out(ZipWriter::default(), metadata, lowered)
}

fn lay_out(mut zip: ZipWriter, metadata: &Metadata, lowered: Lowered) -> Sequence {
    let metadata = (!metadata.is_empty()).then(|| serde_json::json!(metadata).to_string());
    let Lowered {
        pickle, storages, ..
    } = lowered;
    // A fixed prefix keeps the bytes independent of the file's name.
    let mut add = |name: &str, payload| zip.add(format!("archive/{name}"), payload);
    add("data.pkl", Piece::Bytes(pickle));
    add("byteorder", Piece::Bytes(b"little".into()));
    for (key, storage) in storages.into_iter().enumerate() {
        add(&format!("data/{key}"), storage);
    }
    add("version", Piece::Bytes(b"3\n".into()));
    if let Some(json) = metadata {
        add(METADATA_RECORD, Piece::Bytes(json.into()));
    }
    zip.finish()
}
