//! Keeps one odd key from failing the listing of a whole folder.
//!
//! `object_store` refuses a listing that has a key with an empty part, a `.` or a control
//! character. Other programs write such keys, as in `run//events`, and none is a file of ours.

use object_store::path::Path;

/// A listing in S3's form, less the entries that `object_store` cannot name.
pub fn without_odd_keys(listing: Vec<u8>) -> Vec<u8> {
    let Ok(text) = str::from_utf8(&listing) else {
        return listing;
    };
    let text = without_odd_entries(text, "Contents", "Key");
    without_odd_entries(&text, "CommonPrefixes", "Prefix").into_bytes()
}

fn without_odd_entries(mut rest: &str, entry: &str, field: &str) -> String {
    let mut kept = String::with_capacity(rest.len());
    while let Some((before, content, after)) = split_at_element(rest, entry) {
        let is_odd = split_at_element(content, field).is_some_and(|(_, key, _)| is_odd(key));
        kept.push_str(if is_odd {
            before
        } else {
            &rest[..rest.len() - after.len()]
        });
        rest = after;
    }
    kept + rest
}

/// What comes before the first such element, its content, and what comes after it.
fn split_at_element<'a>(text: &'a str, name: &str) -> Option<(&'a str, &'a str, &'a str)> {
    let (before, rest) = text.split_once(&format!("<{name}>"))?;
    let (content, after) = rest.split_once(&format!("</{name}>"))?;
    Some((before, content, after))
}

/// `key` is as XML spells it, where a control character may be written by its number.
fn is_odd(key: &str) -> bool {
    let number = |reference: &str| match reference.split_once(';')?.0 {
        hex if hex.starts_with('x') => u8::from_str_radix(&hex[1..], 16).ok(),
        decimal => decimal.parse().ok(),
    };
    let mut referred = key.split("&#").skip(1).filter_map(number);
    Path::parse(key).is_err() || referred.any(|byte| byte.is_ascii_control())
}
