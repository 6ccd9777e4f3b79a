//! Keys, and what is derived from them for each stream.

use std::io;

use ring::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};
use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, Result};

pub(crate) const SALT_SIZE: usize = 32;
pub(crate) const CHECK_SIZE: usize = 32;

/// 256 secret bits. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let wrong_size = |_| Error::Invalid(format!("a key has 32 bytes, not {}", bytes.len()));
        bytes.try_into().map(Self).map_err(wrong_size)
    }

    pub(crate) fn for_stream(&self, salt: &[u8]) -> StreamSecret {
        StreamSecret(Salt::new(HKDF_SHA256, salt).extract(&self.0))
    }
}

pub(crate) struct StreamSecret(Prk);

impl StreamSecret {
    fn expand(&self, info: &[&[u8]]) -> [u8; 32] {
        let mut derived = [0; 32];
        self.0
            .expand(info, HKDF_SHA256)
            .and_then(|output| output.fill(&mut derived))
            .expect("HKDF gives one block of output");
        derived
    }

    /// A public value that tells a wrong key from damaged data, and commits the stream to one key.
    pub fn check_value(&self) -> [u8; CHECK_SIZE] {
        self.expand(&[b"tensorkeep check"])
    }

    /// The stream's own cipher. No other header or binding gives the same one.
    pub fn cipher(&self, header: &[u8], binding: &[u8]) -> LessSafeKey {
        let subkey = self.expand(&[b"tensorkeep subkey", header, binding]);
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &subkey).expect("the key has 256 bits"))
    }
}

/// Bytes from the operating system's generator, which a fork does not repeat.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| io::Error::other("the system gives no random bytes"))?;
    Ok(bytes)
}
