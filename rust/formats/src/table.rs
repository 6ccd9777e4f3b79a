//! The table of formats: how each is named, recognised, read and written.

use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;
use tensorkeep_transform::Pipeline;

use crate::error::invalid;
use crate::open::Found;
use crate::output::Draft;
use crate::source::{Folder, Span};
use crate::{Contents, Result, gguf, numpy, safetensors, sharded, tk, torch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Torch,
    TorchScript,
    Legacy,
    Tar,
    Pickle,
    Safetensors,
    Sharded,
    Distributed,
    Tk,
    Zero,
    Ranks,
    Npy,
    Npz,
    Gguf,
    Archive,
}

/// Reads a file into the contents. The folder is the one that the file lies in, if that is known.
type Read = fn(&mut Contents, &Span, Option<Folder>) -> Result<Found>;
/// Whether a file's first 512 bytes are those of the format.
type Sniff = fn(&[u8]) -> bool;
type MakeDraft = fn(Contents, Id, DraftOptions) -> Result<Box<dyn Draft>>;

#[derive(Default)]
pub struct DraftOptions {
    /// The dtype for real floating-point tensors.
    pub cast: Option<DType>,
    /// Only for a format that takes transforms.
    pub pipeline: Option<Pipeline>,
}

pub struct Description {
    pub format: Format,
    pub name: &'static str,
    /// A target with one of these suffixes is saved in this format.
    pub suffixes: &'static [&'static str],
    /// False if no file of the format can have checksums.
    pub has_checksums: bool,
    /// Whether it holds only dense tensors under string keys.
    pub is_flat: bool,
    pub takes_transforms: bool,
    pub is_writable: bool,
    /// Such a file in a folder is more often data than a checkpoint, so the folder passes it over.
    is_mostly_data: bool,
    /// `None` for a folder, and for a format that another's reader tells from its own.
    reader: Option<(Sniff, Read)>,
    /// `None` unless it is written as one file.
    draft: Option<MakeDraft>,
}

const fn read_only(format: Format, name: &'static str) -> Description {
    Description {
        format,
        name,
        suffixes: &[],
        has_checksums: false,
        is_flat: false,
        takes_transforms: false,
        is_writable: false,
        is_mostly_data: false,
        reader: None,
        draft: None,
    }
}

/// A file is read by the first row that recognises it.
pub static FORMATS: [Description; 15] = [
    // With 123 tensors, a GGUF file starts as safetensors does.
    Description {
        reader: Some((gguf::matches, gguf::read)),
        ..read_only(Format::Gguf, "gguf")
    },
    Description {
        suffixes: &[".safetensors"],
        is_flat: true,
        is_writable: true,
        reader: Some((safetensors::matches, |contents, file, _| {
            safetensors::read(contents, file)
        })),
        draft: Some(|contents, root, options| {
            Ok(Box::new(safetensors::draft_dict(
                &contents,
                root,
                options.cast,
            )?))
        }),
        ..read_only(Format::Safetensors, "safetensors")
    },
    Description {
        suffixes: &[".tk"],
        has_checksums: true,
        takes_transforms: true,
        is_writable: true,
        reader: Some((tk::matches, |contents, file, beside| {
            let location = beside.and_then(|folder| folder.location_of(file));
            tk::read(contents, file, location)
        })),
        draft: Some(|contents, root, DraftOptions { cast, pipeline }| {
            let pipeline = pipeline.map_or_else(|| Pipeline::new(Vec::new()), Ok)?;
            Ok(Box::new(tk::draft(contents, root, cast, pipeline)?))
        }),
        ..read_only(Format::Tk, "tk")
    },
    Description {
        suffixes: &[".pt", ".pth", ".bin", ".ckpt"],
        has_checksums: true,
        is_writable: true,
        reader: Some((
            |head| matches!(head, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..]),
            |contents, file, _| torch::read_zip(contents, file),
        )),
        draft: Some(|mut contents, root, options| {
            gguf::quantized::to_attributes(&mut contents.graph);
            Ok(Box::new(torch::draft(contents, root, options.cast)?))
        }),
        ..read_only(Format::Torch, "torch")
    },
    Description {
        has_checksums: true,
        ..read_only(Format::TorchScript, "torchscript")
    },
    Description {
        reader: Some((
            |head| matches!(head, [0x80, 2..=5, ..]),
            |contents, file, _| torch::read_pickles(contents, file),
        )),
        ..read_only(Format::Pickle, "pickle")
    },
    read_only(Format::Legacy, "legacy"),
    Description {
        suffixes: &[numpy::SUFFIX],
        is_writable: true,
        is_mostly_data: true,
        reader: Some((numpy::matches, |contents, file, _| {
            numpy::read(contents, file)
        })),
        draft: Some(|contents, root, options| {
            Ok(Box::new(numpy::draft_npy(&contents, root, options.cast)?))
        }),
        ..read_only(Format::Npy, "npy")
    },
    Description {
        suffixes: &[".npz"],
        has_checksums: true,
        is_writable: true,
        is_mostly_data: true,
        draft: Some(|contents, root, options| {
            Ok(Box::new(numpy::draft_npz(&contents, root, options.cast)?))
        }),
        ..read_only(Format::Npz, "npz")
    },
    Description {
        has_checksums: true,
        ..read_only(Format::Archive, "archive")
    },
    Description {
        reader: Some((
            |head| head.get(257..262) == Some(b"ustar"),
            |contents, file, _| torch::read_tar(contents, file),
        )),
        ..read_only(Format::Tar, "tar")
    },
    Description {
        has_checksums: true,
        is_flat: true,
        reader: Some((sharded::matches, sharded::read)),
        ..read_only(Format::Sharded, "sharded")
    },
    Description {
        has_checksums: true,
        takes_transforms: true,
        is_writable: true,
        ..read_only(Format::Distributed, "dcp")
    },
    Description {
        has_checksums: true,
        ..read_only(Format::Zero, "zero")
    },
    Description {
        has_checksums: true,
        ..read_only(Format::Ranks, "ranks")
    },
];

impl Format {
    pub fn name(self) -> &'static str {
        let row = FORMATS.iter().find(|row| row.format == self);
        row.map_or("", |row| row.name)
    }
}

fn recognise(head: &[u8]) -> Option<(Format, Read)> {
    FORMATS.iter().find_map(|row| {
        let (sniff, read) = row.reader?;
        sniff(head).then_some((row.format, read))
    })
}

/// The reader of the format whose files start with `head`.
pub(crate) fn reader_for(head: &[u8]) -> Option<Read> {
    recognise(head).map(|(_, read)| read)
}

/// As [`reader_for`], inside an archive. There JSON is no index, since each shard is a member too.
pub(crate) fn member_reader_for(head: &[u8]) -> Option<Read> {
    let found = recognise(head).filter(|&(format, _)| format != Format::Sharded);
    found.map(|(_, read)| read)
}

/// Whether a file of this name is a checkpoint by its suffix.
pub(crate) fn has_known_suffix(name: &str) -> bool {
    let rows = FORMATS.iter().filter(|row| !row.is_mostly_data);
    let mut suffixes = rows.flat_map(|row| row.suffixes);
    suffixes.any(|suffix| name.ends_with(suffix))
}

/// The file that holds the value `root` in the named format.
pub fn draft(
    format: &str,
    contents: Contents,
    root: Id,
    options: DraftOptions,
) -> Result<Box<dyn Draft>> {
    let row = FORMATS.iter().find(|row| row.name == format);
    let draft = row.and_then(|row| row.draft);
    draft.ok_or_else(|| invalid!("{format:?} is no format of single files"))?(
        contents, root, options,
    )
}
