//! `.tk` files: torch's pickle and storages, each as a pipeline's stream in a zip.
//!
//! `docs/tk-format.md` is the specification.

mod blocks;
mod container;
mod reader;
mod writer;

use indexmap::IndexMap;
pub(crate) use reader::{matches, read};
use serde::{Deserialize, Serialize};
pub use writer::{TkDraft, draft};

const VERSION: u64 = 1;

const MANIFEST: &str = "tensorkeep.json";
const INDEX: &str = "index";
const PICKLE: &str = "pickle";
const METADATA: &str = "metadata";

/// The one part that is never transformed.
#[derive(Deserialize, Serialize)]
struct Manifest {
    version: u64,
    transforms: Vec<String>,
    /// Random in an encrypted file, so that no record of it fits in another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<String>,
}

type Index = IndexMap<String, Indexed>;

#[derive(Deserialize, Serialize)]
struct Indexed {
    size: u64,
    /// The length and the CRC-32 of each chunk's payload.
    chunks: Vec<(u32, u32)>,
}

/// Ties a record's stream to its file and to its name.
fn context(manifest: &[u8], name: &str) -> Vec<u8> {
    [manifest, b"\0", name.as_bytes()].concat()
}

/// What a record that is parsed in memory may decode to.
fn most_parsed(stored_size: u64) -> u64 {
    stored_size.saturating_mul(100).max(256 << 20)
}
