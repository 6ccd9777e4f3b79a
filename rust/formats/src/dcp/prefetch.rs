//! Reads neighbouring small items together, for a store in which every read is a request.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::metadata::Place;
use crate::Result;
use crate::source::{Folder, Span};

/// Neither an item that is read early nor a gap that is read with it is larger than this.
const MAX_LENGTH: u64 = 256 << 10;
const MAX_TOTAL: u64 = 64 << 20;

/// Runs of bytes, by their file and their offset in it.
#[derive(Default)]
pub struct Prefetched(BTreeMap<(String, u64), Span>);

impl Prefetched {
    pub fn read<'a>(folder: &mut Folder, places: impl Iterator<Item = &'a Place>) -> Result<Self> {
        let mut places: Vec<_> = places.filter(|place| place.length <= MAX_LENGTH).collect();
        places.sort_by_key(|place| (&place.file, place.offset));
        let mut runs: Vec<(&str, Range<u64>)> = Vec::new();
        for place in places {
            let end = place.offset.saturating_add(place.length);
            match runs.last_mut() {
                Some((file, run))
                    if *file == place.file
                        && place.offset.saturating_sub(run.end) <= MAX_LENGTH =>
                {
                    run.end = run.end.max(end);
                }
                _ => runs.push((&place.file, place.offset..end)),
            }
        }
        let (mut fetched, mut room) = (BTreeMap::new(), MAX_TOTAL);
        for (name, run) in runs {
            let (file, length) = (folder.open(name)?, room.min(run.end - run.start));
            room -= length;
            if length > 0 {
                let bytes: Arc<[u8]> = file.slice(run.start, length)?.read_all()?.into();
                let span = Span::new(bytes, file.name().clone());
                fetched.insert((name.into(), run.start), span);
            }
        }
        Ok(Self(fetched))
    }

    /// The item's bytes, if they were read.
    pub fn get(&self, place: &Place) -> Option<Span> {
        if self.0.is_empty() {
            return None;
        }
        let mut before = self.0.range(..=(place.file.clone(), place.offset));
        let ((_, start), run) = before.next_back().filter(|(key, _)| key.0 == place.file)?;
        run.slice(place.offset - start, place.length).ok()
    }
}

#[cfg(test)]
mod tests {
    use tensorkeep_store::{Condition, Create, Location, MemoryStore, Naming};

    use super::*;

    #[test]
    fn neighbours_take_one_read_and_large_items_none() {
        let location = Location::new(Arc::new(MemoryStore::new("memory://test")), "run");
        let bytes: Vec<_> = (0..1 << 20).map(|at| (at % 251) as u8).collect();
        let options = Create {
            naming: Naming::Fresh,
            durable: false,
            like: None,
        };
        let file = location.join("items");
        file.write_bytes(&options, Condition::Anything, &bytes)
            .unwrap();
        let place = |(offset, length)| Place {
            file: "items".into(),
            offset,
            length,
            transforms: Vec::new(),
        };
        let small = [(900, 100), (0, 64), (64, 9), (900_000, 5)].map(place);
        let large = place((1000, 800_000));

        let places = small.iter().chain([&large]);
        let fetched = Prefetched::read(&mut Folder::new(location), places).unwrap();
        assert_eq!(fetched.0.len(), 2);
        assert!(fetched.get(&large).is_none());
        for place in &small {
            let expected = &bytes[place.offset as usize..][..place.length as usize];
            assert_eq!(fetched.get(place).unwrap().read_all().unwrap(), expected);
        }
    }
}
