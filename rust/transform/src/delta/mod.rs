//! Codes a block of elements by how it differs from an older one, without loss.
//!
//! An element's change is the difference of its bit patterns, and is coded in the context of its old
//! exponent: in training, small weights change most often, and by the most units. A block takes the
//! [`sparse`] form if few elements changed, the [`dense`] form if many did, and FloatPack's if the
//! old block does not help. Every constant here is a part of the stored format.

mod change;
mod dense;
mod gaps;
mod range_coder;
mod sparse;

use tensorkeep_kernels::changes::Classifier;
use tensorkeep_kernels::{DType, Kernels};
use twox_hash::XxHash3_64;

use crate::error::corrupt;
use crate::stages::FloatPack;
use crate::{Chunk, Position, Result, Stage, with_scratch};

/// The most bytes in a block.
pub const BLOCK_SIZE: usize = 512 << 10;

const WHOLE: u8 = 0;
const SPARSE: u8 = 1;
const DENSE: u8 = 2;
/// The sparse form is for blocks in which at most one element in this many changed.
const SPARSE_RATIO: usize = 8;

/// Tells whether a block holds given bytes.
pub fn fingerprint(seed: u64, block: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, block)
}

/// What the codec knows of a tensor's elements. It changes how short a code is, and nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Elements {
    width: usize,
    exponent_bits: u32,
    /// The length of a row, or 1.
    columns: usize,
}

impl Elements {
    /// `row_len` is the size of the tensor's last dimension.
    pub fn new(dtype: DType, row_len: usize) -> Self {
        let part = dtype.component();
        let exponent_bits = match part {
            DType::Float64 => 11,
            DType::Float32 | DType::BFloat16 => 8,
            DType::Float16 => 5,
            _ if part.is_float() => 4,
            _ => 0,
        };
        let is_useful = (1..=BLOCK_SIZE / 16).contains(&row_len);
        Self {
            width: part.size(),
            exponent_bits,
            columns: if is_useful { row_len } else { 1 },
        }
    }

    /// The classes reach down from about the largest exponent of the block.
    fn classifier_for(self, old: &[u8]) -> Classifier {
        let mut classifier = Classifier {
            width: self.width,
            exponent_bits: self.exponent_bits,
            top: 0,
        };
        let step = (old.len() / self.width / 256) | 1;
        let sample = old.chunks_exact(self.width).step_by(step);
        let high =
            |element: &[u8]| (change::bits_of(element) << (64 - 8 * self.width) >> 48) as u16;
        let exponents = sample.map(|element| classifier.exponent(high(element)));
        classifier.top = exponents.max().unwrap_or(0);
        classifier
    }

    /// Runs `work` with the class of each element of `block`, which it may then change.
    fn with_classes<B: AsRef<[u8]>, T>(
        self,
        kernels: &Kernels,
        block: B,
        work: impl FnOnce(B, &[u8]) -> T,
    ) -> Result<T> {
        with_scratch(block.as_ref().len() / self.width, |classes| {
            kernels.classify(self.classifier_for(block.as_ref()), block.as_ref(), classes);
            Ok(work(block, classes))
        })
    }

    fn chunk(self) -> Chunk<'static> {
        Chunk {
            position: Position::default(),
            is_last: true,
            width: Some(self.width).filter(|&width| width > 1),
            cipher: None,
        }
    }
}

/// Calls a function that is generic over the element's width.
macro_rules! for_width {
    ($elements:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        match $elements.width {
            1 => $module::$function::<1>($($argument),*),
            2 => $module::$function::<2>($($argument),*),
            4 => $module::$function::<4>($($argument),*),
            _ => $module::$function::<8>($($argument),*),
        }
    };
}

/// The code that turns `old` into `new`. It is empty if the two are equal.
///
/// Both are whole elements, as many in each, and at most [`BLOCK_SIZE`] bytes.
pub fn encode(
    kernels: &Kernels,
    elements: Elements,
    old: Option<&[u8]>,
    new: &[u8],
) -> Result<Vec<u8>> {
    let Some(old) = old else {
        return encode_whole(elements, new);
    };
    let limit = (new.len() / elements.width / SPARSE_RATIO).max(256);
    let code = match kernels.find_changes((old, new), elements.width, limit) {
        Some(changes) if changes.is_empty() => return Ok(Vec::new()),
        Some(changes) => elements.with_classes(kernels, old, |old, classes| {
            let block = sparse::Block::new(kernels, classes, elements.columns);
            for_width!(elements, sparse::encode(&block, (old, new), &changes))
        })?,
        None => elements.with_classes(kernels, old, |old, classes| {
            for_width!(elements, dense::encode(classes, (old, new)))
        })?,
    };
    // FloatPack gets real values down to about two thirds. Only plain ones, such as zeros, go lower.
    if code.len() < new.len() / 2 && !is_plain(new) {
        return Ok(code);
    }
    let whole = encode_whole(elements, new)?;
    Ok(if whole.len() <= code.len() {
        whole
    } else {
        code
    })
}

/// Whether a sample of the block has few different bytes.
fn is_plain(block: &[u8]) -> bool {
    let mut seen = [false; 256];
    let sample = block.iter().step_by((block.len() / 1024) | 1);
    sample.for_each(|&byte| seen[usize::from(byte)] = true);
    seen.iter().filter(|&&seen| seen).count() <= 32
}

fn encode_whole(elements: Elements, new: &[u8]) -> Result<Vec<u8>> {
    let packer = FloatPack::default();
    let mut code = vec![WHOLE; 1 + packer.max_encoded_len(new.len())];
    let len = packer.encode(new, &mut code[1..], &elements.chunk())?;
    code.truncate(1 + len);
    Ok(code)
}

/// Whether [`apply`] reads what the block held.
pub fn needs_old(code: &[u8]) -> bool {
    code.first() != Some(&WHOLE)
}

/// Turns the old block into the new one, in place. Any `code` may come.
pub fn apply(kernels: &Kernels, elements: Elements, code: &[u8], block: &mut [u8]) -> Result<()> {
    let is_sound = match code.split_first() {
        _ if block.len() > BLOCK_SIZE || !block.len().is_multiple_of(elements.width) => false,
        None => true,
        Some((&WHOLE, packed)) => {
            FloatPack::default().decode(packed, block, &elements.chunk())? == block.len()
        }
        Some((&SPARSE, code)) => elements.with_classes(kernels, block, |bytes, classes| {
            let block = sparse::Block::new(kernels, classes, elements.columns);
            for_width!(elements, sparse::apply(&block, code, bytes)).is_some()
        })?,
        Some((&DENSE, code)) => elements.with_classes(kernels, block, |bytes, classes| {
            for_width!(elements, dense::apply(classes, code, bytes)).is_some()
        })?,
        Some(_) => false,
    };
    if !is_sound {
        return Err(corrupt!("a block of changes is malformed"));
    }
    Ok(())
}
