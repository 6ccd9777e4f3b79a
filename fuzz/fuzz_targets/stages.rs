#![no_main]

//! Any bytes as a chunk's payload, behind right CRCs, and as data that must come back.

use tensorkeep_transform::{Decoder, Frame, Key, Pipeline, Position, descriptor, zstd_stream};

const NAMES: [&str; 5] = [
    descriptor::FLOATPACK,
    descriptor::LZ4,
    descriptor::ZSTD,
    descriptor::CHECKSUM,
    descriptor::ENCRYPT,
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [choice, low, high, payload @ ..] = data else {
        return;
    };
    let (name, key) = (NAMES[usize::from(*choice) % 5], Key::new(&[7; 32]).unwrap());
    let pipeline = Pipeline::new(vec![descriptor::stage(name, Some(&key)).unwrap()]).unwrap();
    let stream = pipeline.encode(payload, b"").unwrap();
    let decoded = pipeline.decode(stream.as_slice(), b"", u64::MAX).unwrap();
    assert_eq!(decoded.as_slice(), payload);

    let frame = Frame {
        position: Position::default(),
        is_last: true,
        decoded_len: u16::from_le_bytes([*low, *high]).into(),
        payload_len: payload.len() as u32,
        payload_crc: crc32fast::hash(payload),
    };
    let decoder = Decoder::new(&pipeline, b"", stream.as_slice()).unwrap();
    _ = decoder.decode(&frame, payload, &mut vec![0; frame.decoded_len as usize]);
    if name == descriptor::ZSTD {
        _ = zstd_stream::decompress(payload, 1 << 20);
    }
});
