//! The zip container.

pub(crate) mod headers;
mod reader;
mod writer;

pub(crate) use reader::ZipReader;
pub(crate) use writer::ZipWriter;

const LOCAL_SIGNATURE: &[u8] = b"PK\x03\x04";
const LOCAL_HEADER_SIZE: u64 = 30;
