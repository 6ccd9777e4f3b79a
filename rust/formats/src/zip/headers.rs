//! The bytes of a zip's own structure, for entries that are stored as they are.

use super::{LOCAL_HEADER_SIZE, LOCAL_SIGNATURE};

/// The signature that the CRC follows, after an entry's data.
pub const DESCRIPTOR: &[u8] = b"PK\x07\x08";
pub const UTF8_NAME: u16 = 0x0800;
/// The CRC and the sizes follow the data.
pub const HAS_DESCRIPTOR: u16 = 0x0008;
const ZIP64_VERSION: u16 = 45;
/// 1 January 1980: a fixed date keeps the bytes the same from save to save.
const DATE: u16 = 0x0021;
const OVERFLOW: u64 = u32::MAX as u64;

macro_rules! fields {
    ($($number:expr),+ $(,)?) => { &[$(&$number.to_le_bytes()[..]),+].concat()[..] };
}

/// Which numbers go into the wide fields of Zip64.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wide {
    WhereNeeded,
    /// For a writer that does not know an entry's size when it begins it.
    Always,
}

impl Wide {
    fn applies_to(self, value: u64) -> bool {
        self == Wide::Always || value >= OVERFLOW
    }

    /// What the narrow field holds.
    fn narrow(self, value: u64) -> u32 {
        if self.applies_to(value) {
            u32::MAX
        } else {
            value as u32
        }
    }
}

/// What an entry's headers say, apart from its CRC.
pub struct EntryHeaders {
    pub name: String,
    pub flags: u16,
    pub offset: u64,
    pub size: u64,
    pub wide: Wide,
}

impl EntryHeaders {
    fn is_zip64(&self) -> bool {
        self.wide.applies_to(self.size.max(self.offset))
    }

    /// The fields that local and central headers share, from the version needed to the date.
    fn common(&self) -> Vec<u8> {
        let version = if self.is_zip64() { ZIP64_VERSION } else { 20 };
        fields![version, self.flags, 0_u16, 0_u16, DATE].into()
    }

    fn local_zip64_size(&self) -> u16 {
        if self.is_zip64() { 20 } else { 0 }
    }

    /// Where [`local`](Self::local) ends in the file.
    pub fn local_end(&self) -> u64 {
        self.offset
            + LOCAL_HEADER_SIZE
            + self.name.len() as u64
            + u64::from(self.local_zip64_size())
    }

    /// The header before the data. The caller appends `more` bytes of extra fields.
    pub fn local(&self, more: u16) -> Vec<u8> {
        let unknown = if self.is_zip64() { u32::MAX } else { 0 };
        let own = self.local_zip64_size();
        [
            LOCAL_SIGNATURE,
            &self.common(),
            fields![0_u32, unknown, unknown, self.name.len() as u16, own + more],
            self.name.as_bytes(),
            &fields![1_u16, 16_u16, 0_u64, 0_u64][..own.into()],
        ]
        .concat()
    }

    /// What follows the CRC after the data.
    pub fn sizes(&self) -> Vec<u8> {
        if self.is_zip64() {
            fields![self.size, self.size].into()
        } else {
            fields![self.size as u32, self.size as u32].into()
        }
    }

    /// The header in the directory: what comes before the CRC, and what comes after it. The caller
    /// appends `more` bytes of extra fields.
    pub fn central(&self, more: u16) -> [Vec<u8>; 2] {
        let values = [self.size, self.size, self.offset].into_iter();
        let values = values.filter(|&value| self.wide.applies_to(value));
        let mut zip64: Vec<u8> = values.flat_map(u64::to_le_bytes).collect();
        if !zip64.is_empty() {
            zip64 = [fields![1_u16, zip64.len() as u16], &zip64].concat();
        }
        let (size, offset) = (self.wide.narrow(self.size), self.wide.narrow(self.offset));
        let before = [b"PK\x01\x02", fields![ZIP64_VERSION], &self.common()].concat();
        let after = [
            fields![
                size,
                size,
                self.name.len() as u16,
                zip64.len() as u16 + more
            ],
            fields![0_u16, 0_u16, 0_u16, 0_u32, offset],
            self.name.as_bytes(),
            &zip64,
        ];
        [before, after.concat()]
    }
}

/// What follows a directory of `count` entries, which lies from `start` to `end`.
pub fn ending(count: u64, (start, end): (u64, u64), wide: Wide, comment: &str) -> Vec<u8> {
    let (size, version) = (end - start, ZIP64_VERSION);
    let zip64 = [
        b"PK\x06\x06",
        fields![
            44_u64, version, version, 0_u32, 0_u32, count, count, size, start
        ],
        b"PK\x06\x07",
        fields![0_u32, end, 1_u32],
    ];
    let short_count = wide.narrow(count).min(0xffff) as u16;
    let last = [
        b"PK\x05\x06",
        fields![0_u16, 0_u16, short_count, short_count],
        fields![wide.narrow(size), wide.narrow(start), comment.len() as u16],
        comment.as_bytes(),
    ];
    // Readers know an empty zip by its starting with the last record.
    let zip64 = if end == 0 { &[] } else { &zip64[..] };
    [zip64, &last].concat().concat()
}
