//! Reads plain pickles, and the stream of pickles and raw storages that torch wrote until 1.6.

use std::collections::HashMap;

use tensorkeep_pickle::{self as pickle, Graph, Id, Node};

use super::joblib;
use super::pickles::Pickles;
use super::rebuild::{StorageId, rebuild, storage_key};
use crate::error::{corrupt, over_limit, unsupported};
use crate::open::Found;
use crate::source::Span;
use crate::tensor::Record;
use crate::{Contents, Format, Result, Storage};

const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
const PROTOCOL: i64 = 1001;

/// Whether a file starts as a zip or as torch's legacy stream, which other data does not by chance.
pub(crate) fn has_signature(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04") || head.windows(MAGIC.len()).take(16).any(|at| at == MAGIC)
}

/// Protocols 0 and 1 have no signature: the only test is whether the start parses.
pub(crate) fn starts_early_pickle(source: &Span) -> Result<bool> {
    let head = source.read_prefix(4096)?;
    let mut graph = Graph::default();
    let parses = match pickle::read(&mut graph, &head) {
        // Text such as "N.B." starts with a whole pickle too.
        Ok((root, used)) => {
            head[used..].trim_ascii().is_empty() || is_magic(&graph, root) || used > 64
        }
        Err(_) if joblib::is_named_in_bytes(&head) => true,
        Err(error) => {
            matches!(error.kind, pickle::ErrorKind::Truncated { .. }) && head.len() == 4096
        }
    };
    Ok(parses
        && head
            .first()
            .is_some_and(|first| b"(])}cLIJKMNGFVX".contains(first)))
}

pub(crate) fn read_pickles(contents: &mut Contents, source: &Span) -> Result<Found> {
    let (start, mut pickles) = (contents.graph.len(), Pickles::new(source));
    let first = pickles.next(&mut contents.graph)?;
    let found = if is_magic(&contents.graph, first) {
        Found::new(Format::Legacy, read_stream(contents, &mut pickles)?)
    } else if matches!(contents.graph[first], Node::BigInt(_)) && pickles.position < source.size() {
        return Err(corrupt!(
            "the magic number of this legacy torch file is damaged"
        ));
    } else if pickles.position < source.size() && joblib::is_named_in_graph(&contents.graph, start)
    {
        return Err(joblib::refusal());
    } else {
        contents.pickled_size += pickles.position;
        rebuild(contents, start, |graph, key| {
            match StorageId::parse(graph, key)? {
                Some(_) => Err(corrupt!(
                    "it is the data.pkl of a torch zip, without its storages; open the zip or its folder"
                )),
                None => Ok(None),
            }
        })?;
        Found::new(Format::Pickle, first)
    };
    Ok(Found {
        end: Some(pickles.position),
        ..found
    })
}

fn is_magic(graph: &Graph, id: Id) -> bool {
    matches!(&graph[id], Node::BigInt(bytes) if **bytes == MAGIC)
}

/// Reads what follows the magic number.
fn read_stream(contents: &mut Contents, pickles: &mut Pickles) -> Result<Id> {
    let mut side = Graph::default();
    let protocol = pickles.next(&mut side)?;
    if side.int(protocol) != Some(PROTOCOL) {
        return Err(unsupported!(
            "the legacy format's version is not {PROTOCOL}"
        ));
    }
    let _system_info = pickles.next(&mut side)?;
    let start = contents.graph.len();
    let root = pickles.next(&mut contents.graph)?;
    contents.pickled_size += pickles.position;

    // Only the object's pickle tells how wide each storage's elements are.
    let mut widths = HashMap::new();
    for id in contents.graph.ids_from(start) {
        if let Node::Persistent(key) = contents.graph[id]
            && let Some(storage) = StorageId::parse(&contents.graph, key)?
        {
            widths
                .entry(storage.key.into_owned())
                .or_insert(storage.dtype.size() as u64);
        }
    }
    let keys = pickles.next(&mut side)?;
    let mut storages = HashMap::<String, Storage>::new();
    for &key in side
        .sequence(keys)
        .ok_or_else(|| corrupt!("the list of storages is malformed"))?
    {
        let listed = storage_key(&side, key).and_then(|key| widths.remove_entry(&*key));
        let (key, width) =
            listed.ok_or_else(|| corrupt!("a listed storage is not in the pickle"))?;
        let size = (pickles.count()? as u64).saturating_mul(width);
        storages.insert(
            key.clone(),
            Record::new(key, pickles.take(size)?, None).into(),
        );
    }
    rebuild(contents, start, |graph, key| {
        let Some(id) = StorageId::parse(graph, key)? else {
            return Ok(None);
        };
        let storage = storages
            .get(&*id.key)
            .ok_or_else(|| corrupt!("the data of storage {:?} is missing", id.key))?;
        id.entry(storage.clone(), false).map(Some)
    })?;
    Ok(root)
}

/// The storages that a plain pickle holds, each as the bytes of a whole legacy file.
#[derive(Default)]
pub struct Embedded {
    opened: HashMap<Id, Node>,
}

impl Embedded {
    pub fn storage(&mut self, contents: &mut Contents, argument: Id) -> Result<Node> {
        if let Some(leaf) = self.opened.get(&argument) {
            return Ok(leaf.clone());
        }
        let Node::Bytes(bytes) = &contents.graph[argument] else {
            return Err(corrupt!("an embedded storage is not bytes"));
        };
        if contents.is_embedded {
            return Err(over_limit!(
                "storages are embedded in one another; the limit is one level"
            ));
        }
        let source = Span::new(bytes.clone(), "an embedded storage");
        let (mut inner, mut pickles) = (
            Contents {
                is_embedded: true,
                ..Contents::default()
            },
            Pickles::new(&source),
        );
        let magic = pickles.next(&mut inner.graph)?;
        let root = is_magic(&inner.graph, magic)
            .then(|| read_stream(&mut inner, &mut pickles))
            .transpose()?;
        let entry = root
            .and_then(|root| inner.entry(root))
            .ok_or_else(|| corrupt!("an embedded storage is malformed"))?;
        let leaf = contents.leaf(entry.clone());
        self.opened.insert(argument, leaf.clone());
        Ok(leaf)
    }
}
