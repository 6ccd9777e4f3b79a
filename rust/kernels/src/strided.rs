//! Copies between two strided layouts of one shape.

use std::cmp::Reverse;

/// The side of the square that a transpose moves at a time.
const TILE: usize = 64;

/// A plane with a side shorter than this is not worth staging in a tile.
const SHORT_SIDE: usize = 8;

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    src: usize,
    dst: usize,
}

/// Copies a tensor of `width`-byte elements. Strides count elements, from the start of each slice.
///
/// A source stride of zero repeats elements. Where destination elements overlap, one of their
/// values wins.
///
/// # Panics
/// If the ranks differ, or if a layout reaches beyond its slice.
pub fn copy_strided(
    shape: &[usize],
    width: usize,
    src: &[u8],
    src_strides: &[usize],
    dst: &mut [u8],
    dst_strides: &[usize],
) {
    assert!(
        shape.len() == src_strides.len() && shape.len() == dst_strides.len(),
        "each dimension needs a stride"
    );
    if width == 0 || shape.contains(&0) {
        return;
    }
    assert!(
        fits(shape, src_strides, src.len() / width),
        "the source is too short for its layout"
    );
    assert!(
        fits(shape, dst_strides, dst.len() / width),
        "the destination is too short for its layout"
    );

    let mut axes = simplify(shape, src_strides, dst_strides);
    let run = axes
        .pop_if(|axis| axis.src == 1 && axis.dst == 1)
        .map_or(1, |axis| axis.len);
    // A short contiguous run, such as a pair, moves faster as one wider element.
    let aligned = axes
        .iter()
        .all(|axis| axis.src.is_multiple_of(run) && axis.dst.is_multiple_of(run));
    match run * width {
        1 if aligned => copy_elements::<1>(axes, run, src, dst),
        2 if aligned => copy_elements::<2>(axes, run, src, dst),
        4 if aligned => copy_elements::<4>(axes, run, src, dst),
        8 if aligned => copy_elements::<8>(axes, run, src, dst),
        16 if aligned => copy_elements::<16>(axes, run, src, dst),
        bytes => visit(&axes, 0, 0, &mut |from, to| {
            dst[to * width..][..bytes].copy_from_slice(&src[from * width..][..bytes]);
        }),
    }
}

fn fits(shape: &[usize], strides: &[usize], available: usize) -> bool {
    let last = shape
        .iter()
        .zip(strides)
        .try_fold(0usize, |last, (len, &stride)| {
            last.checked_add((len - 1).checked_mul(stride)?)
        });
    last.is_some_and(|last| last < available)
}

/// The fewest axes that describe the copy, outermost in the destination first.
fn simplify(shape: &[usize], src_strides: &[usize], dst_strides: &[usize]) -> Vec<Axis> {
    let mut axes: Vec<_> = (0..shape.len())
        .map(|i| Axis {
            len: shape[i],
            src: src_strides[i],
            dst: dst_strides[i],
        })
        .filter(|axis| axis.len > 1 && axis.dst > 0)
        .collect();
    axes.sort_by_key(|axis| Reverse(axis.dst));
    axes.dedup_by(|inner, outer| {
        let continues = outer.src == inner.src * inner.len && outer.dst == inner.dst * inner.len;
        if continues {
            *outer = Axis {
                len: outer.len * inner.len,
                ..*inner
            };
        }
        continues
    });
    axes
}

/// Calls `leaf` with the source and destination offset of every index over `axes`.
fn visit(axes: &[Axis], from: usize, to: usize, leaf: &mut impl FnMut(usize, usize)) {
    match axes {
        [] => leaf(from, to),
        [axis] => (0..axis.len).for_each(|i| leaf(from + i * axis.src, to + i * axis.dst)),
        [axis, inner @ ..] => {
            (0..axis.len).for_each(|i| visit(inner, from + i * axis.src, to + i * axis.dst, leaf));
        }
    }
}

/// Copies elements of `N` bytes, each of which is `run` of the elements that `axes` count.
fn copy_elements<const N: usize>(mut axes: Vec<Axis>, run: usize, src: &[u8], dst: &mut [u8]) {
    let (src, dst) = (src.as_chunks::<N>().0, dst.as_chunks_mut::<N>().0);
    for axis in &mut axes {
        axis.src /= run;
        axis.dst /= run;
    }
    let Some(written) = axes.pop() else {
        dst[0] = src[0];
        return;
    };
    let densest_in_source = (0..axes.len())
        .filter(|&i| (1..written.src).contains(&axes[i].src))
        .min_by_key(|&i| axes[i].src);
    let Some(read) = densest_in_source.map(|i| axes.remove(i)) else {
        return visit(&axes, 0, 0, &mut |from, to| {
            copy_line(written, &src[from..], &mut dst[to..])
        });
    };
    let mut tile = vec![[[0; N]; TILE]; written.len.min(TILE)];
    visit(&axes, 0, 0, &mut |from, to| {
        for row in (0..read.len).step_by(TILE) {
            for column in (0..written.len).step_by(TILE) {
                transpose_tile(
                    Axis {
                        len: TILE.min(read.len - row),
                        ..read
                    },
                    Axis {
                        len: TILE.min(written.len - column),
                        ..written
                    },
                    &src[from + row * read.src + column * written.src..],
                    &mut dst[to + row * read.dst + column * written.dst..],
                    &mut tile,
                );
            }
        }
    });
}

/// `read` is the axis that is dense in the source, and `written` the one dense in the destination.
fn transpose_tile<T: Copy>(
    read: Axis,
    written: Axis,
    src: &[T],
    dst: &mut [T],
    tile: &mut [[T; TILE]],
) {
    if read.len.min(written.len) < SHORT_SIDE || written.dst != 1 {
        let (short, long) = if read.len < written.len {
            (read, written)
        } else {
            (written, read)
        };
        return visit(&[short], 0, 0, &mut |from, to| {
            copy_line(long, &src[from..], &mut dst[to..])
        });
    }
    // Staging touches each cache line once. Without it, power-of-two strides evict each other.
    let tile = &mut tile[..written.len];
    for (i, line) in tile.iter_mut().enumerate() {
        copy_line(Axis { dst: 1, ..read }, &src[i * written.src..], line);
    }
    for i in 0..read.len.min(TILE) {
        for (element, line) in dst[i * read.dst..][..written.len].iter_mut().zip(&*tile) {
            *element = line[i];
        }
    }
}

#[inline]
fn copy_line<T: Copy>(axis: Axis, src: &[T], dst: &mut [T]) {
    match (axis.src, axis.dst) {
        (1, 1) => dst[..axis.len].copy_from_slice(&src[..axis.len]),
        (0, 1) => dst[..axis.len].fill(src[0]),
        _ => (0..axis.len).for_each(|i| dst[i * axis.dst] = src[i * axis.src]),
    }
}
