//! Apart from the other tests, because the cache is global.
#![cfg(target_os = "linux")]

use tensorkeep_buffer::{ALIGNMENT, BufferMut, cached_bytes, release_cached};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Has the system drop the pages around `buffer` that it was offered, as it does when memory is short.
fn reclaim_around(buffer: &[u8]) {
    let start = buffer.as_ptr().map_addr(|at| at / (2 * MIB) * (2 * MIB));
    let len = buffer.as_ptr_range().end.addr() - start.addr();
    // SAFETY: this advice drops only pages that were given up.
    unsafe { libc::madvise(start.cast_mut().cast(), len, libc::MADV_PAGEOUT) };
}

#[test]
fn neighbours_share_pages_and_outlive_each_other() {
    let odd = [0, 100, 64 * KIB + 1, 700 * KIB + 3, 2 * MIB, 5 * MIB - 7];
    let lens = [odd.repeat(12), vec![64 * MIB]].concat();
    let filled = || {
        let mut buffers = BufferMut::many_for_overwrite(&lens).unwrap();
        for ((buffer, mark), &len) in buffers.iter_mut().zip(1..).zip(&lens) {
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % ALIGNMENT), (len, 0));
            buffer.fill(mark);
        }
        buffers
    };
    let buffers = filled();
    assert_eq!(buffers[4].as_ptr_range().end, buffers[5].as_ptr());
    let address = buffers[2].as_ptr();
    drop(buffers);
    let size: usize = lens.iter().sum();
    assert!((size - MIB..size + size / 32).contains(&cached_bytes()));

    let buffers = filled();
    assert_eq!((buffers[2].as_ptr(), cached_bytes()), (address, 0));
    let is_kept = |(_, mark): &(_, u8)| mark % 5 == 3;
    let kept: Vec<_> = buffers.into_iter().zip(1..).filter(is_kept).collect();
    for before_reading in [reclaim_around, |_: &[u8]| release_cached()] {
        for (buffer, mark) in kept.iter().filter(|(buffer, _)| buffer.len() > 64 * KIB) {
            before_reading(buffer);
            assert!(buffer.iter().all(|byte| byte == mark), "buffer {mark}");
        }
    }

    // These may lie in the holes of the slabs, which must leave them alone when they go.
    let mut newcomers: Vec<_> = (0..16)
        .map(|_| BufferMut::for_overwrite(2 * MIB).unwrap())
        .collect();
    newcomers.iter_mut().for_each(|buffer| buffer.fill(7));
    drop(kept);
    release_cached();
    assert!(
        newcomers
            .iter()
            .all(|buffer| buffer.iter().all(|&byte| byte == 7))
    );

    let absurd = BufferMut::many_for_overwrite(&[2 * MIB, 2 * MIB, usize::MAX]);
    assert_eq!(absurd.unwrap_err().size, usize::MAX);
}
