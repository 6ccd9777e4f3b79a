//! Parses the metadata and the table of tensors.

use std::collections::HashSet;

use tensorkeep_pickle::{Graph, Id, Items, Node};

use super::input::Input;
use crate::Result;
use crate::checkpoint::TypedMetadata;
use crate::error::{corrupt, over_limit, unsupported};
use crate::source::Span;
use crate::tensor::Dimensions;

const DEFAULT_ALIGNMENT: u64 = 32;
/// The largest vocabularies, with their merges, have about a million.
const MOST_VALUES: u64 = 1 << 23;
const MOST_TENSORS: u64 = 1 << 20;
const MOST_DIMENSIONS: u32 = 64;
const DEEPEST_ARRAY: usize = 16;
/// The least that a key with its value takes, or the description of a tensor.
const SMALLEST_ITEM: u64 = 13;

pub struct Header {
    pub big_endian: bool,
    pub metadata: TypedMetadata,
    pub tensors: Vec<Described>,
    pub alignment: u64,
    /// Where the tensors' offsets count from.
    pub data_start: u64,
}

pub struct Described {
    pub name: String,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Dimensions,
    pub type_code: u32,
    pub offset: u64,
}

impl Header {
    pub fn read(source: &Span) -> Result<Self> {
        let mut input = Input::new(source);
        let (_magic, version) = (input.u32()?, input.u32()?);
        // Only the version tells the byte order.
        input.big_endian = version.trailing_zeros() >= 16;
        let version = version.min(version.swap_bytes());
        if !matches!(version, 2 | 3) {
            return Err(unsupported!(
                "it is a GGUF file of version {version}; only versions 2 and 3 are read"
            ));
        }
        let (tensor_count, key_count) = (input.u64()?, input.u64()?);
        let count = tensor_count.saturating_add(key_count);
        input.expect(count.saturating_mul(SMALLEST_ITEM))?;
        if tensor_count > MOST_TENSORS {
            return Err(over_limit!(
                "the GGUF file has {tensor_count} tensors; the limit is {MOST_TENSORS}"
            ));
        }
        let metadata = Values::new(&mut input).table(key_count)?;
        let tensors = (0..tensor_count).map(|_| describe(&mut input));
        let tensors = tensors.collect::<Result<_>>()?;
        let alignment = alignment(&metadata)?;
        Ok(Self {
            big_endian: input.big_endian,
            metadata,
            tensors,
            alignment,
            data_start: input.position().next_multiple_of(alignment),
        })
    }
}

fn alignment(TypedMetadata { graph, table }: &TypedMetadata) -> Result<u64> {
    let Some(value) = graph.get(*table, "general.alignment") else {
        return Ok(DEFAULT_ALIGNMENT);
    };
    let alignment = graph.int(value).and_then(|value| u32::try_from(value).ok());
    let alignment = alignment.filter(|value| value.is_power_of_two());
    (alignment.map(u64::from)).ok_or_else(|| corrupt!("general.alignment is not a power of two"))
}

fn describe(input: &mut Input) -> Result<Described> {
    let (name, rank) = (input.name()?, input.u32()?);
    if rank > MOST_DIMENSIONS {
        return Err(over_limit!(
            "tensor {name:?} has {rank} dimensions; the limit is {MOST_DIMENSIONS}"
        ));
    }
    let lengths = (0..rank).map(|_| input.u64().map(|len| len as usize));
    let mut shape = lengths.collect::<Result<Dimensions>>()?;
    shape.reverse();
    Ok(Described {
        name,
        shape,
        type_code: input.u32()?,
        offset: input.u64()?,
    })
}

struct Values<'a, 'b> {
    input: &'a mut Input<'b>,
    graph: Graph,
    values_left: u64,
}

impl<'a, 'b> Values<'a, 'b> {
    fn new(input: &'a mut Input<'b>) -> Self {
        Self {
            input,
            graph: Graph::default(),
            values_left: MOST_VALUES,
        }
    }

    fn expect(&mut self, count: u64) -> Result<()> {
        self.input.expect(count)?;
        self.values_left = self.values_left.checked_sub(count).ok_or_else(|| {
            over_limit!("the GGUF metadata is past the limit of {MOST_VALUES} values")
        })?;
        self.graph.reserve(count as usize);
        Ok(())
    }

    fn table(mut self, count: u64) -> Result<TypedMetadata> {
        self.expect(count)?;
        let (mut keys, mut entries) = (HashSet::new(), Vec::new());
        for _ in 0..count {
            let (key, type_code) = (self.input.name()?, self.input.u32()?);
            entries.push((self.graph.add_str(&key), self.value(type_code, 0)?));
            if let Some(key) = keys.replace(key) {
                return Err(corrupt!("the GGUF metadata has the key {key:?} twice"));
            }
        }
        Ok(TypedMetadata {
            table: self.graph.add(Node::Dict(entries)),
            graph: self.graph,
        })
    }

    #[inline]
    fn value(&mut self, type_code: u32, depth: usize) -> Result<Id> {
        let (input, graph) = (&mut *self.input, &mut self.graph);
        Ok(match type_code {
            0 => graph.add_int(u8::from_le_bytes(input.number()?).into()),
            1 => graph.add_int(i8::from_le_bytes(input.number()?).into()),
            2 => graph.add_int(u16::from_le_bytes(input.number()?).into()),
            3 => graph.add_int(i16::from_le_bytes(input.number()?).into()),
            4 => graph.add_int(input.u32()?.into()),
            5 => graph.add_int(i32::from_le_bytes(input.number()?).into()),
            6 => graph.add(Node::Float(f32::from_le_bytes(input.number()?).into())),
            7 => Id::bool(input.number()? != [0]),
            8 => graph.add(text(input.string()?)),
            9 => self.array(depth)?,
            10 => graph.add(unsigned(input.u64()?)),
            11 => graph.add_int(i64::from_le_bytes(input.number()?)),
            12 => graph.add(Node::Float(f64::from_le_bytes(input.number()?))),
            _ => {
                return Err(corrupt!(
                    "the GGUF metadata has a value of the unknown type {type_code}"
                ));
            }
        })
    }

    fn array(&mut self, depth: usize) -> Result<Id> {
        if depth == DEEPEST_ARRAY {
            return Err(over_limit!(
                "arrays in the GGUF metadata are nested past the limit of {DEEPEST_ARRAY} levels"
            ));
        }
        let (type_code, count) = (self.input.u32()?, self.input.u64()?);
        self.expect(count)?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(self.value(type_code, depth + 1)?);
        }
        Ok(self.graph.add(Node::List(Items::from_vec(items))))
    }
}

fn unsigned(value: u64) -> Node {
    let wide = || Node::BigInt(u128::from(value).to_le_bytes()[..9].into());
    i64::try_from(value).map_or_else(|_| wide(), Node::Int)
}

/// Some vocabularies hold parts of characters. Such bytes become Python's `surrogateescape`s.
#[inline]
fn text(bytes: &[u8]) -> Node {
    if let Ok(text) = str::from_utf8(bytes) {
        return Node::Str(text.into());
    }
    let mut escaped = Vec::new();
    for chunk in bytes.utf8_chunks() {
        escaped.extend(chunk.valid().bytes());
        for byte in chunk.invalid() {
            // U+DC00 plus the byte, encoded as UTF-8 would.
            escaped.extend([0xed, 0xb0 | byte >> 6, 0x80 | byte & 0x3f]);
        }
    }
    Node::SurrogateStr(escaped.into())
}
