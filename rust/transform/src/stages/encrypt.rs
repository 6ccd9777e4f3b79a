use ring::aead::{Aad, LessSafeKey, Nonce, Tag};

use super::malformed;
use crate::error::corrupt;
use crate::{Chunk, Error, Key, Result, Stage, descriptor};

const TAG_SIZE: usize = 16;

/// AES-256-GCM under the stream's own subkey.
pub struct Encrypt(pub Key);

/// The nonce is the chunk's position, and the end of the stream is authenticated.
fn inputs<'a>(chunk: &Chunk<'a>) -> Result<(&'a LessSafeKey, Nonce, Aad<[u8; 1]>)> {
    let mut nonce = [0; 12];
    nonce[..4].copy_from_slice(&chunk.position.index.to_le_bytes());
    nonce[4..].copy_from_slice(&chunk.position.offset.to_le_bytes());
    Ok((
        chunk.cipher.ok_or(Error::MissingKey)?,
        Nonce::assume_unique_for_key(nonce),
        Aad::from([chunk.is_last.into()]),
    ))
}

impl Stage for Encrypt {
    fn descriptor(&self) -> &str {
        descriptor::ENCRYPT
    }

    fn max_encoded_len(&self, len: usize) -> usize {
        len + TAG_SIZE
    }

    fn encode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let (cipher, nonce, aad) = inputs(chunk)?;
        let (data, rest) = dst.split_at_mut(src.len());
        data.copy_from_slice(src);
        let tag = cipher
            .seal_in_place_separate_tag(nonce, aad, data)
            .map_err(|_| Error::Invalid("the chunk is too long to encrypt".into()))?;
        rest[..TAG_SIZE].copy_from_slice(tag.as_ref());
        Ok(src.len() + TAG_SIZE)
    }

    fn decode(&self, src: &[u8], dst: &mut [u8], chunk: &Chunk) -> Result<usize> {
        let (cipher, nonce, aad) = inputs(chunk)?;
        let parts = src
            .split_last_chunk::<TAG_SIZE>()
            .filter(|(data, _)| data.len() <= dst.len());
        let (data, &tag) = parts.ok_or_else(|| malformed("Encrypt", chunk))?;
        let dst = &mut dst[..data.len()];
        dst.copy_from_slice(data);
        match cipher.open_in_place_separate_tag(nonce, aad, Tag::from(tag), dst, 0..) {
            Ok(plain) => Ok(plain.len()),
            Err(_) => Err(corrupt!(
                "chunk {} fails authentication: it was changed, moved or taken from another stream",
                chunk.position.index
            )),
        }
    }

    fn key(&self) -> Option<&Key> {
        Some(&self.0)
    }
}
