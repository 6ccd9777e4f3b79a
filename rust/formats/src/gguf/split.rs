//! A model in several files, such as `model-00001-of-00003.gguf`. The first has the metadata.

use super::header::Header;
use crate::Result;
use crate::error::{corrupt, unsupported};
use crate::source::{Folder, Span};

/// The names have five digits.
const MOST_FILES: i64 = 99_999;

/// Whether the name is that of a GGUF file, and not of a later file of a split model.
pub fn starts_model(name: &str) -> bool {
    let Some(stem) = name.strip_suffix(".gguf") else {
        return false;
    };
    let place = stem.rsplit_once("-of-").and_then(|(start, _)| {
        let (_, digits) = start.rsplit_once('-')?;
        digits.parse::<u32>().ok()
    });
    place.is_none_or(|place| place == 1)
}

fn number(header: &Header, key: &str) -> Option<i64> {
    let graph = &header.metadata.graph;
    graph.int(graph.get(header.metadata.table, key)?)
}

/// The files that follow `source`, with their headers. There are none unless the model is split.
pub fn other_files(
    source: &Span,
    first: &Header,
    beside: Option<Folder>,
) -> Result<Vec<(Span, Header)>> {
    let count = number(first, "split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(Vec::new());
    }
    let ending = |index: i64| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let refusal = || {
        unsupported!(
            "it is one of the {count} files of a split GGUF model, which opens by the path of the \
             first; that name must end in {:?}",
            ending(0)
        )
    };
    let is_first = number(first, "split.no") == Some(0) && count <= MOST_FILES;
    let mut folder = beside.filter(|_| is_first).ok_or_else(refusal)?;
    let location = folder.location_of(source).ok_or_else(refusal)?;
    let stem = location
        .name()
        .and_then(|name| name.strip_suffix(&ending(0)));
    let stem = stem.ok_or_else(refusal)?;

    let name_of = |index| format!("{stem}{}", ending(index));
    let names: Vec<_> = (1..count).map(name_of).collect();
    folder.open_together(names.iter().map(String::as_str))?;
    let (mut files, mut tensor_count) = (Vec::new(), first.tensors.len());
    for (index, name) in (1..).zip(&names) {
        let file = folder.open(name)?;
        let is_gguf = super::matches(&file.read_prefix(8)?);
        let header = is_gguf.then(|| Header::read(&file)).transpose();
        let is_in_place = |header: &Header| {
            ["split.no", "split.count"].map(|key| number(header, key)) == [index, count].map(Some)
        };
        let header = header.map_err(|error| error.in_file(file.name()))?;
        let header = header.filter(is_in_place).ok_or_else(|| {
            corrupt!(
                "{name:?} is not file {} of {count} of a GGUF model",
                index + 1
            )
        })?;
        tensor_count += header.tensors.len();
        files.push((file, header));
    }
    match number(first, "split.tensors.count") {
        Some(declared) if declared != tensor_count as i64 => Err(corrupt!(
            "the files of the split GGUF model hold {tensor_count} of its {declared} tensors"
        )),
        _ => Ok(files),
    }
}
