use std::cell::Cell;

use tensorkeep_kernels::interrupt::with_check;
use tensorkeep_transform::stages::ZStandard;
use tensorkeep_transform::zstd_stream::{Compressor, decompress};
use tensorkeep_transform::{Error, Pipeline, Result};

/// Four random symbols, which give zstd's search the most to do.
fn slow_data(len: usize) -> Vec<u8> {
    let next = |state: &u64| {
        Some(
            state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1),
        )
    };
    let states = std::iter::successors(Some(5), next);
    states.map(|state| (state >> 62) as u8).take(len).collect()
}

fn stops_at_check<T>(number: usize, work: impl FnOnce() -> Result<T>) -> bool {
    let checks = Cell::new(0);
    let outcome = with_check(|| checks.replace(checks.get() + 1) + 1 >= number, work);
    matches!(outcome, Err(Error::Interrupted(_)))
}

#[test]
fn a_slow_stage_stops_inside_a_chunk() {
    let pipeline = Pipeline::new(vec![Box::new(ZStandard { level: 9 })]).unwrap();
    let data = slow_data(pipeline.chunk_size());
    assert!(stops_at_check(2, || pipeline.encode(&data, b"")));
    let stream = pipeline.encode(&data, b"").unwrap();
    let decoded = pipeline.decode(stream.as_slice(), b"", u64::MAX).unwrap();
    assert!(decoded.as_slice() == data);
}

#[test]
fn a_slow_stream_stops_inside_a_step_and_for_good() {
    let (mut compressor, data) = (Compressor::new(19), slow_data(2 << 20));
    assert!(stops_at_check(4, || compressor.push(&data, true, true)));
    assert!(compressor.push(b"", true, true).is_err());
}

#[test]
fn a_few_bytes_decode_in_many_steps() {
    let stream = Compressor::new(1)
        .push(&vec![0; 16 << 20], true, true)
        .unwrap();
    assert!(stops_at_check(32, || decompress(&stream, u64::MAX)));
}
