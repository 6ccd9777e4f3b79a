//! `.tk` files: torch's pickle and storages, each as a pipeline's stream in a zip.
//!
//! `docs/tk-format.md` is the specification.

mod blocks;
mod container;
pub mod delta;
mod reader;
mod writer;

use indexmap::IndexMap;
pub(crate) use reader::{Opened, matches, read};
use serde::{Deserialize, Serialize};
use tensorkeep_transform::{Pipeline, random_bytes};
pub(crate) use writer::draft_lowered;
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
    /// Only in a delta: the way from its folder to its base.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base: Option<String>,
}

impl Manifest {
    fn new(version: u64, pipeline: &Pipeline, base: Option<&str>) -> crate::Result<Self> {
        let id = pipeline.is_encrypted().then(random_bytes).transpose()?;
        Ok(Self {
            version,
            transforms: pipeline.descriptors().map(String::from).collect(),
            id: id.map(|id| format!("{:032x}", u128::from_le_bytes(id))),
            base: base.map(String::from),
        })
    }

    fn to_bytes(&self) -> Vec<u8> {
        serde_json::json!(self).to_string().into()
    }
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
