//! What people mistake for checkpoints.

/// What a failed download or write leaves in a checkpoint's place.
const PLACEHOLDERS: &[(&[u8], &str)] = &[
    (
        b"version https://git-lfs",
        "a Git LFS pointer; run `git lfs pull` to fetch the real file",
    ),
    (
        b"<?xml",
        "an XML document, probably the error page of a failed download",
    ),
    (b"<", "an HTML page, probably from a failed download"),
    (
        &[0; 16],
        "a file that starts with zeros, probably an incomplete download or write",
    ),
];

/// Sound files of kinds that a folder's checkpoints are not. joblib compresses with any of several codecs.
const KINDS: &[(&[u8], &str)] = &[
    (b"GGUF", "a GGUF file whose version is damaged"),
    (b"lmgg", "a GGML file"),
    (b"tjgg", "a GGML file"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x93NUMPY", "a NumPy .npy file"),
    (b"PAR1", "a Parquet file"),
    (b"ARROW1", "an Arrow file"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\x1f\x8b", "a gzip file inside a gzip file"),
    (b"\x28\xb5\x2f\xfd", "a zstd file; decompress it first"),
    (
        b"BZh",
        "a bzip2 file; decompress it first, or use joblib.load if joblib wrote it",
    ),
    (
        b"\xfd7zXZ",
        "an xz file; decompress it first, or use joblib.load if joblib wrote it",
    ),
    (
        b"\x5d\0\0",
        "an LZMA file; decompress it first, or use joblib.load if joblib wrote it",
    ),
    (
        b"\x04\x22\x4d\x18",
        "an LZ4 file; decompress it first, or use joblib.load if joblib wrote it",
    ),
    (b"ZF0x", "a compressed joblib file; use joblib.load"),
    (b"7z\xbc\xaf", "a 7z archive; extract it first"),
    (b"Rar!", "a RAR archive; extract it first"),
];

fn find(table: &[(&[u8], &'static str)], head: &[u8]) -> Option<&'static str> {
    let text = head
        .strip_prefix(b"\xef\xbb\xbf")
        .unwrap_or(head)
        .trim_ascii_start();
    let row = table.iter().find(|(start, _)| text.starts_with(start));
    row.map(|&(_, what)| what)
}

pub fn placeholder(head: &[u8]) -> Option<&'static str> {
    find(PLACEHOLDERS, head)
}

pub fn other_kind(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => {
            Some("a zlib stream, probably a compressed joblib file; use joblib.load")
        }
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => Some("a TensorFlow Lite model"),
        _ => find(KINDS, head),
    }
}
