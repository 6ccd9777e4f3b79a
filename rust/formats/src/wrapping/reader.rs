//! Opens the members that are checkpoints, and gives the others as bytes.

use std::mem::{replace, take};
use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_kernels::{DType, interrupt};
use tensorkeep_pickle::{Graph, Id, Node};
use tensorkeep_store::distant::ReadAhead;

use super::TarListing;
use super::checked::Check;
use super::member::{Budget, COMPRESSED_HEAD, Member, decoded_head};
use crate::error::{corrupt, over_limit};
use crate::open::Found;
use crate::source::{Codec, Decoded, Span};
use crate::zip::ZipReader;
use crate::{
    Contents, Entry, Error, ErrorKind, Format, Layout, Result, Tensor, numpy, table, torch,
};

const HEAD_SIZE: u64 = 512;
/// How many archives may lie one inside another.
const DEEPEST: usize = 4;
/// Other files are read on opening until they have this many bytes. The rest are lazy tensors.
const MOST_HELD: u64 = 32 << 20;
/// What each member costs the budget, for the memory that its description takes.
const MEMBER_COST: u64 = 1 << 10;
/// A member with such a name is damaged if it does not open. Other names prove nothing.
const CERTAIN_SUFFIXES: [&str; 8] = [
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".tk",
    ".npy",
    ".npz",
    ".gguf",
];
/// How the files start in which macOS keeps another file's attributes.
const APPLE_DOUBLE: &[u8] = b"\0\x05\x16\x07";

/// What the archives of one file share.
#[derive(Clone, Default)]
pub struct Nesting {
    depth: usize,
    pub budget: Budget,
    held: u64,
}

/// A zip that is no torch checkpoint. `None` if it holds none either.
pub(crate) fn read_zip(
    contents: &mut Contents,
    source: &Span,
    zip: &ZipReader,
) -> Result<Option<Found>> {
    let _ahead = ReadAhead::new(zip.starts_of_members(HEAD_SIZE + COMPRESSED_HEAD))?;
    let opened = open_nested(contents, source, zip.members())?;
    // `np.savez` of no arrays writes an empty zip.
    let Some(mut opened) = opened.or_else(|| (zip.keys().len() == 0).then(Opened::default)) else {
        return Ok(None);
    };
    if !opened.has_other_checkpoints {
        let arrays = take(&mut opened.values).into_iter();
        for (name, value) in arrays {
            let name = name.strip_suffix(numpy::SUFFIX).unwrap_or(&name);
            opened.insert(name, value)?;
        }
        let root = numpy::npz_root(contents, source, zip.directory_offset(), &opened.values)?;
        return Ok(Some(Found::new(Format::Npz, root)));
    }
    Ok(Some(opened.into_archive(contents)))
}

/// A tar that is no torch checkpoint. `None` if it holds none either.
pub(crate) fn read_tar(
    contents: &mut Contents,
    source: &Span,
    listing: &TarListing,
) -> Result<Option<Found>> {
    let members = listing.files.iter().map(|(name, span)| {
        Ok(Member {
            name: name.clone(),
            span: span.clone(),
            deflated: None,
            crc: None,
        })
    });
    let opened = open_nested(contents, source, members)?;
    Ok(opened.map(|opened| opened.into_archive(contents)))
}

#[derive(Default)]
struct Opened {
    values: IndexMap<String, Id>,
    has_other_checkpoints: bool,
}

impl Opened {
    fn insert(&mut self, name: &str, value: Id) -> Result<()> {
        match self.values.insert(name.into(), value) {
            Some(_) => Err(corrupt!("the zip has two entries named {name:?}")),
            None => Ok(()),
        }
    }

    fn into_archive(self, contents: &mut Contents) -> Found {
        let graph = &mut contents.graph;
        let named = |(name, value): (String, Id)| (graph.add_str(&name), value);
        let entries = self.values.into_iter().map(named).collect();
        Found::new(Format::Archive, graph.add(Node::Dict(entries)))
    }
}

fn open_nested(
    contents: &mut Contents,
    archive: &Span,
    members: impl Iterator<Item = Result<Member>>,
) -> Result<Option<Opened>> {
    match contents.nesting.depth {
        0 => contents.nesting.budget = Budget::for_archive(archive),
        DEEPEST => {
            return Err(over_limit!(
                "archives are nested past the limit of {DEEPEST} levels"
            ));
        }
        _ => {}
    }
    contents.nesting.depth += 1;
    let opened = open_members(contents, members);
    contents.nesting.depth -= 1;
    opened
}

/// `None` if no member is a checkpoint or an array.
fn open_members(
    contents: &mut Contents,
    members: impl Iterator<Item = Result<Member>>,
) -> Result<Option<Opened>> {
    let (mut opened, mut others) = (Opened::default(), Vec::new());
    for member in members {
        interrupt::check()?;
        let member = member?;
        let blame = |error| inside(&member, error);
        (contents.nesting.budget).spend(MEMBER_COST + member.name.len() as u64)?;
        if contents.graph.len() > Graph::MAX_LEN {
            return Err(over_limit!("the archive is past the limit on values"));
        }
        let head = member.head(HEAD_SIZE).map_err(blame)?;
        if head.starts_with(APPLE_DOUBLE) {
            continue;
        }
        if numpy::matches(&head) {
            let array = numpy::read_member(contents, &member, &head).map_err(blame)?;
            opened.insert(&member.name, array)?;
        } else if let Some(root) = checkpoint(contents, &member, &head).map_err(blame)? {
            opened.insert(&member.name, root)?;
            opened.has_other_checkpoints = true;
        } else {
            opened.insert(&member.name, Id::NONE)?;
            others.push(member);
        }
    }
    if others.len() == opened.values.len() {
        return Ok(None);
    }
    // The smallest come first, so that one large file does not displace the configuration.
    others.sort_by_key(|member| member.span.size());
    for member in &others {
        opened.values[&member.name] = bytes(contents, member).map_err(|it| inside(member, it))?;
    }
    Ok(Some(opened))
}

/// The member's tree, or `None` if it is no checkpoint. Fails if it is a damaged one.
fn checkpoint(contents: &mut Contents, member: &Member, head: &[u8]) -> Result<Option<Id>> {
    let name = member.name.strip_suffix(".gz").unwrap_or(&member.name);
    if name.ends_with(".distcp") {
        return Err(needs_extracting("a part of a distributed checkpoint"));
    }
    let is_certain = CERTAIN_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
    // Other data can start as a pickle does by chance.
    let is_guess = head.starts_with(&[0x80]) && !torch::has_signature(head);
    match read_if_known(contents, member, head) {
        Ok(None) if is_certain => Err(corrupt!(
            "it is no checkpoint; it starts with \"{}\"",
            head[..head.len().min(24)].escape_ascii()
        )),
        Err(error) if !is_certain => match error.kind() {
            ErrorKind::Unsupported(_) => Ok(None),
            ErrorKind::Corrupt(_) if is_guess && !name.ends_with(".pkl") => Ok(None),
            _ => Err(error),
        },
        outcome => outcome,
    }
}

fn needs_extracting(what: &str) -> Error {
    ErrorKind::Incompatible(format!("it is {what}; extract the archive first")).into()
}

fn read_if_known(contents: &mut Contents, member: &Member, head: &[u8]) -> Result<Option<Id>> {
    let is_gzipped = head.starts_with(b"\x1f\x8b\x08") && table::reader_for(head).is_none();
    let reader = if is_gzipped {
        let start = Span::new(Arc::<[u8]>::from(member.head(COMPRESSED_HEAD)?), "");
        table::member_reader_for(&decoded_head(&start, &Codec::Gzip, HEAD_SIZE)?)
    } else {
        table::member_reader_for(head)
    };
    let Some(read) = reader else {
        return Ok(None);
    };
    let (budget, mut span, mut check) = (&mut contents.nesting.budget, member.span.clone(), None);
    budget.spend(span.size())?;
    if is_gzipped {
        span = Decoded::with_limit(span, Codec::Gzip, budget.left(), &contents.spills)?;
        budget.spend(span.size())?;
    } else if member.crc.is_some() && !head.starts_with(b"PK") {
        let (checked, its_check) = Check::around(member.record_after(&[])?)?;
        (span, check) = (checked, Some(its_check));
    }
    let rows = contents.entries.len();
    let found = as_member(contents, &member.name, |contents| {
        read(contents, &span, None)
    });
    if let Some(check) = check {
        check.arm();
        // Without such a tensor, no later read would come to check the member.
        let is_read_later = |entry: &Entry| entry.tensor.storage().size() > Some(0);
        let is_pickle = |found: &Found| found.format == Format::Pickle;
        if found.as_ref().map_or(true, is_pickle)
            || !contents.entries[rows..].iter().any(is_read_later)
        {
            check.run_if_due()?;
        }
    }
    Ok(Some(found?.root))
}

/// Keeps what `read` finds out about a member from passing for a fact about the archive.
fn as_member(
    contents: &mut Contents,
    name: &str,
    read: impl FnOnce(&mut Contents) -> Result<Found>,
) -> Result<Found> {
    let outer = take(&mut contents.metadata);
    let found = read(contents);
    let own = replace(&mut contents.metadata, outer).into_iter();
    (contents.metadata).extend(own.map(|(key, value)| (format!("{name}.{key}"), value)));
    (contents.typed_metadata, contents.lists_metadata) = (None, false);
    contents.transforms.clear();
    contents.data_order.clear();
    match contents.recorded_base {
        Some(_) => Err(needs_extracting("a delta")),
        None => found,
    }
}

fn bytes(contents: &mut Contents, member: &Member) -> Result<Id> {
    let record = member.record_after(&[])?;
    if record.size() <= MOST_HELD - contents.nesting.held {
        contents.nesting.held += record.size();
        return Ok(contents.graph.add(Node::Bytes(record.read_all()?.into())));
    }
    let layout = Layout::run(0, record.size() as usize)?;
    Ok(contents.add(Tensor::new(DType::UInt8, layout, record.into())?))
}

/// Names the member in an error about its content.
fn inside(member: &Member, error: Error) -> Error {
    let named = |cause: &str| format!("member {:?}: {cause}", member.name);
    match error.kind() {
        ErrorKind::Unsupported(cause) => ErrorKind::Unsupported(named(cause)).into(),
        ErrorKind::Incompatible(cause) => ErrorKind::Incompatible(named(cause)).into(),
        ErrorKind::Corrupt(cause) => ErrorKind::Corrupt(named(cause)).into(),
        ErrorKind::Limit(cause) => ErrorKind::Limit(named(cause)).into(),
        _ => error,
    }
}
