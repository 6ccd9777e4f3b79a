use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Result;
use crate::error::{corrupt, unsupported};

#[derive(Deserialize, Serialize)]
pub struct Index {
    #[serde(default)]
    pub metadata: Option<IndexMap<String, Value>>,
    /// The shard that holds each tensor.
    pub weight_map: IndexMap<String, String>,
}

/// Windows tools add a byte order mark, and some of them write UTF-16.
fn text(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(unit)
                .collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

pub(crate) fn matches(head: &[u8]) -> bool {
    text(head).trim_start().starts_with('{')
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = text(bytes);
        if !text.contains("\"weight_map\"") {
            return Err(unsupported!(
                "it is a JSON file with no \"weight_map\", so neither a checkpoint nor a whole index"
            ));
        }
        serde_json::from_str(&text)
            .map_err(|error| corrupt!("the index is malformed or truncated: {error}"))
    }
}
