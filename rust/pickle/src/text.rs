//! Numbers and strings as pickles spell them.

use crate::Node;
use crate::error::{ErrorKind, Result};

/// Decimal conversion is quadratic. Python refuses the same length.
const MAX_DECIMAL_DIGITS: usize = 4300;

pub fn int_from_bytes(bytes: &[u8]) -> Node {
    let fill = if bytes.last().is_some_and(|top| top & 0x80 != 0) {
        0xff
    } else {
        0
    };
    let (low, high) = bytes.split_at(bytes.len().min(8));
    let mut wide = [fill; 8];
    wide[..low.len()].copy_from_slice(low);
    let value = i64::from_le_bytes(wide);
    if high.iter().all(|&byte| byte == fill) && (value < 0) == (fill != 0) {
        Node::Int(value)
    } else {
        Node::BigInt(bytes.into())
    }
}

pub fn int_from_decimal(text: &str) -> Result<Node> {
    let text = text.trim().trim_end_matches('L');
    if text.len() > MAX_DECIMAL_DIGITS {
        return Err(ErrorKind::Limit("the digits of a decimal integer"));
    }
    let value: num_bigint::BigInt = text
        .parse()
        .map_err(|_| ErrorKind::Malformed("an integer is not a number"))?;
    Ok(int_from_bytes(&value.to_signed_bytes_le()))
}

#[inline]
pub fn unicode(bytes: &[u8]) -> Result<Node> {
    let mut rest = match str::from_utf8(bytes) {
        Ok(text) => return Ok(Node::Str(text.into())),
        Err(_) => bytes,
    };
    while let Err(error) = str::from_utf8(rest) {
        match &rest[error.valid_up_to()..] {
            [0xed, 0xa0..=0xbf, 0x80..=0xbf, after @ ..] => rest = after,
            _ => return Err(ErrorKind::Malformed("a string is not UTF-8")),
        }
    }
    Ok(Node::SurrogateStr(bytes.into()))
}

/// Python 2 had one type for text and bytes. Either reading keeps every byte.
pub fn python2_string(bytes: &[u8]) -> Node {
    match str::from_utf8(bytes) {
        Ok(text) => Node::Str(text.into()),
        Err(_) => Node::Bytes(bytes.into()),
    }
}

const BAD_ESCAPE: ErrorKind = ErrorKind::Malformed("a string has a bad escape");

fn take_hex(rest: &mut &[u8], digits: usize) -> Result<u32> {
    let hex = rest.split_off(..digits).ok_or(BAD_ESCAPE)?;
    hex.iter().try_fold(0, |value, &digit| {
        Ok(value << 4 | char::from(digit).to_digit(16).ok_or(BAD_ESCAPE)?)
    })
}

/// The `repr` of a Python 2 string.
pub fn quoted_string(line: &[u8]) -> Result<Node> {
    let ([b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"']) = line else {
        return Err(ErrorKind::Malformed("a string is not quoted"));
    };
    let (mut rest, mut bytes) = (inner, Vec::new());
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'\\' {
            bytes.push(byte);
            continue;
        }
        bytes.push(match *rest.split_off_first().ok_or(BAD_ESCAPE)? {
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'x' => take_hex(&mut rest, 2)? as u8,
            literal @ (b'\\' | b'\'' | b'"') => literal,
            _ => return Err(BAD_ESCAPE),
        });
    }
    Ok(python2_string(&bytes))
}

/// Python's `raw-unicode-escape`: Latin-1, with `\uXXXX` and `\UXXXXXXXX`.
pub fn escaped_unicode(mut rest: &[u8]) -> Result<Node> {
    let mut bytes = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        let point = match (byte, rest) {
            (b'\\', [kind @ (b'u' | b'U'), after @ ..]) => {
                rest = after;
                take_hex(&mut rest, if *kind == b'u' { 4 } else { 8 })?
            }
            _ => byte.into(),
        };
        match char::from_u32(point) {
            Some(found) => bytes.extend_from_slice(found.encode_utf8(&mut [0; 4]).as_bytes()),
            None if point <= 0xffff => {
                bytes.extend([
                    0xed,
                    0x80 | (point >> 6 & 0x3f) as u8,
                    0x80 | (point & 0x3f) as u8,
                ]);
            }
            None => return Err(BAD_ESCAPE),
        }
    }
    unicode(&bytes)
}
