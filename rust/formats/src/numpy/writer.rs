//! Writes arrays in row-major order, uncompressed.
//!
//! An array is a row of the tensor table. One whose items are no numbers is a tuple: the text of
//! its descr, its shape, and a row with its bytes.

use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Id, Node};

use super::descr::descr_of;
use super::{SUFFIX, header, outline};
use crate::error::invalid;
use crate::output::{Piece, Sequence, check_growth};
use crate::zip::ZipWriter;
use crate::{Contents, Result, torch};

/// The header and the data of an array.
fn lay_out(contents: &Contents, array: Id, cast: Option<DType>) -> Result<(Vec<u8>, Piece)> {
    if let Some(entry) = contents.entry(array) {
        let dtype = entry.dtype_after(cast);
        let descr = descr_of(dtype).ok_or_else(|| invalid!("NumPy has no dtype {dtype}"))?;
        let header = header::encode(&descr, entry.tensor.layout().shape())?;
        return Ok((header, Piece::tensor(entry.tensor.clone(), dtype)?));
    }
    let graph = &contents.graph;
    let described = || {
        let [descr, shape, bytes] = graph.sequence(array)?.try_into().ok()?;
        let shape = torch::dimensions(graph, shape)?;
        Some((graph.str(descr)?, shape, &contents.entry(bytes)?.tensor))
    };
    let (descr, shape, bytes) =
        described().ok_or_else(|| invalid!("NumPy's files hold only arrays"))?;
    let data = Piece::tensor(bytes.clone(), bytes.dtype())?;
    Ok((header::encode(descr, &shape)?, data))
}

pub(crate) fn draft_npy(contents: &Contents, array: Id, cast: Option<DType>) -> Result<Sequence> {
    let (header, data) = lay_out(contents, array, cast)?;
    let mut file = Sequence::default();
    file.put(&header);
    file.push(data);
    Ok(file)
}

/// `dict` has the arrays by name, and may have the bytes of an [`outline`] under the key `None`.
pub(crate) fn draft_npz(contents: &Contents, dict: Id, cast: Option<DType>) -> Result<Sequence> {
    let graph = &contents.graph;
    let entries = graph.entries(dict);
    let (mut arrays, mut outline) = (Vec::new(), None);
    for &(key, value) in entries.ok_or_else(|| invalid!("an .npz file holds a dict of arrays"))? {
        match (&graph[key], &graph[value]) {
            (Node::None, Node::Bytes(bytes)) => outline = Some(bytes),
            (Node::Str(name), _) if is_member_name(name) => {
                arrays.push((name, lay_out(contents, value, cast)?));
            }
            _ => return Err(invalid!("a zip cannot hold one of the names")),
        }
    }
    check_growth(arrays.iter().filter_map(|(_, (_, data))| match data {
        Piece::Tensor(tensor, dtype) => Some((&**tensor, *dtype)),
        Piece::Bytes(_) => None,
    }))?;
    let mut zip = ZipWriter::default();
    for (name, (header, data)) in arrays {
        zip.add_with_prefix(format!("{name}{SUFFIX}"), header, data);
    }
    if let Some(bytes) = outline {
        let end = zip.add_unlisted(bytes);
        zip.comment = outline::comment(bytes, end);
    }
    Ok(zip.finish())
}

fn is_member_name(name: &str) -> bool {
    name.len() + SUFFIX.len() <= u16::MAX.into() && !name.contains('\0')
}
