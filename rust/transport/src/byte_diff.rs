//! The difference between two versions of some bytes, which mostly stay or shift a little.

use std::io;

use memchr::memmem;

use crate::wire::{self, Reader, malformed};

/// A shorter match would save less than its offset and length cost.
const SHORTEST_MATCH: usize = 48;
/// How far to look for bytes that have shifted.
const REACH: usize = 8 << 10;
/// In place of an offset in the old version: the bytes follow.
const LITERAL: usize = usize::MAX;

/// Appends the steps that make `new` from `old`: each is `offset, len`, after the total length.
pub fn encode(old: &[u8], new: &[u8], out: &mut Vec<u8>) {
    wire::put(out, &[new.len()]);
    let literal = |out: &mut Vec<u8>, bytes: &[u8]| {
        if !bytes.is_empty() {
            wire::put(out, &[LITERAL, bytes.len()]);
            out.extend_from_slice(bytes);
        }
    };
    let (mut written, mut at, mut shift, mut misses) = (0, 0, 0isize, 0usize);
    while let Some(probe) = new.get(at..at + SHORTEST_MATCH) {
        let expected = at.saturating_add_signed(shift);
        let matches = |from: &usize| old.get(*from..).is_some_and(|old| old.starts_with(probe));
        let searched = || {
            let start = expected.saturating_sub(REACH);
            let near = old.get(start..old.len().min(expected + REACH))?;
            Some(start + memmem::find(near, probe)?)
        };
        // Searches and probes thin out, so that bytes which are all new cost little.
        let found = [at, expected].into_iter().find(matches);
        match found.or_else(|| (misses > 1 && misses.is_power_of_two()).then(searched)?) {
            Some(from) => {
                let len = common_prefix(&old[from..], &new[at..]);
                literal(out, &new[written..at]);
                wire::put(out, &[from, len]);
                shift = from as isize - at as isize;
                at += len;
                (written, misses) = (at, 0);
            }
            None => {
                misses += 1;
                at += 16 + misses;
            }
        }
    }
    literal(out, &new[written..]);
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    for block in [4096, 64, 1] {
        let pairs = a[len..]
            .chunks_exact(block)
            .zip(b[len..].chunks_exact(block));
        len += block * pairs.take_while(|(a, b)| a == b).count();
    }
    len
}

enum Step<'a> {
    Keep { from: usize, len: usize },
    Write(&'a [u8]),
}

/// Reads what [`encode`] wrote. If nothing has shifted, only the changed bytes are touched.
pub fn apply(bytes: &mut Vec<u8>, reader: &mut Reader<'_>) -> io::Result<()> {
    let total = reader.word()?;
    let (mut steps, mut at, mut in_place) = (Vec::new(), 0, true);
    while at < total {
        let (from, len) = (reader.word()?, reader.word()?);
        if len > total - at || (from != LITERAL && from.saturating_add(len) > bytes.len()) {
            return Err(malformed());
        }
        in_place &= from == LITERAL || from == at;
        let step = if from == LITERAL {
            Step::Write(reader.bytes(len)?)
        } else {
            Step::Keep { from, len }
        };
        steps.push((at, step));
        at += len;
    }
    let mut fresh = Vec::new();
    if in_place {
        bytes.try_reserve(total.saturating_sub(bytes.len()))?;
    } else {
        fresh.try_reserve_exact(total)?;
    }
    let old = if in_place {
        fresh
    } else {
        std::mem::replace(bytes, fresh)
    };
    bytes.resize(total, 0);
    for (at, step) in steps {
        let source = match step {
            Step::Keep { .. } if in_place => continue,
            Step::Keep { from, len } => &old[from..from + len],
            Step::Write(source) => source,
        };
        bytes[at..at + source.len()].copy_from_slice(source);
    }
    Ok(())
}
