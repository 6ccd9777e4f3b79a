use std::io::Write;

use tensorkeep_buffer::shared::{Access, Segment};
use tensorkeep_buffer::{
    ALIGNMENT, AllocError, Buffer, BufferMut, MapMode, cached_bytes, release_cached,
};

const MIB: usize = 1 << 20;

/// One test, because the cache is global.
#[test]
fn allocations_are_aligned_and_the_cache_sets_no_new_peak() {
    for len in [0, 1, 4097, 2 * MIB + 1] {
        let buffer = BufferMut::zeroed(len).unwrap();
        assert_eq!(buffer.as_ptr().addr() % ALIGNMENT, 0);
        assert_eq!(*buffer, vec![0; len]);
    }
    assert_eq!(
        BufferMut::zeroed(usize::MAX).unwrap_err(),
        AllocError { size: usize::MAX }
    );
    release_cached();
    if cfg!(target_os = "linux") {
        let address = BufferMut::for_overwrite(8 * MIB).unwrap().as_ptr();
        assert_eq!(cached_bytes(), 8 * MIB);
        assert_eq!(BufferMut::for_overwrite(8 * MIB).unwrap().as_ptr(), address);
        let _another_size = BufferMut::for_overwrite(6 * MIB).unwrap();
        assert_eq!(cached_bytes(), 0);
    }
}

#[test]
fn only_a_shared_mapping_writes_to_its_file() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"abcd").unwrap();
    let map = |mode| Buffer::map_file(&file, 1, 2, mode).unwrap();
    for (mode, expected) in [(MapMode::CopyOnWrite, b"bc"), (MapMode::Shared, b"xx")] {
        let mapped = map(mode);
        // SAFETY: no other slice is in use.
        unsafe { mapped.as_mut_slice() }.unwrap().fill(b'x');
        assert_eq!(map(MapMode::ReadOnly).as_slice(), expected);
    }
    assert!(!map(MapMode::ReadOnly).is_writable());
    assert!(Buffer::map_file(&file, 1, 4, MapMode::ReadOnly).is_err());
}

#[test]
fn a_descriptor_maps_the_same_memory() {
    let segment = Segment::new(2 * MIB + 5, Access::Descriptor).unwrap();
    let fd = || segment.fd().try_clone_to_owned().unwrap();
    let twin = Segment::from_fd(fd(), 2 * MIB + 5).unwrap();
    // SAFETY: no other slice is in use.
    unsafe { segment.buffer().as_mut_slice() }.unwrap().fill(7);
    assert!(twin.buffer().as_slice().iter().all(|byte| *byte == 7));
    assert!(Segment::from_fd(fd(), 4 * MIB).is_err());
}
