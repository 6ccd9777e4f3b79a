//! Transfers straight into pinned memory, all queued before any is waited for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tensorkeep_buffer::fork::PerProcess;

use crate::{Device, DeviceBuffer, Result, Stream};

/// One stream for each device, which neither waits for the program's work nor holds it up.
static SIDE_STREAMS: PerProcess<HashMap<Device, Stream>> = PerProcess::new();

#[derive(Default)]
struct InFlight(HashMap<Device, Stream>);

impl InFlight {
    fn stream(&mut self, device: Device) -> Result<Stream> {
        let stream = match SIDE_STREAMS.lock().entry(device) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(Stream::independent(device)?),
        };
        self.0.insert(device, stream);
        Ok(stream)
    }

    /// Waits for every stream, even if one has failed.
    fn finish(&mut self) -> Result<()> {
        let outcomes = self.0.drain().map(|(_, stream)| stream.synchronize());
        outcomes.fold(Ok(()), Result::and)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

/// Copies each source to its target in one transfer, and runs `meanwhile` as they travel.
///
/// The caller first waits for the work that must come before.
pub fn download_all<T>(
    pairs: &mut [(DeviceBuffer, &mut [u8])],
    meanwhile: impl FnOnce() -> T,
) -> Result<T> {
    let mut in_flight = InFlight::default();
    for (from, to) in pairs {
        // SAFETY: both sides are borrowed until `in_flight` is dropped, which waits for the copy.
        unsafe { in_flight.stream(from.device())?.start_download(from, to) }?;
    }
    let outcome = meanwhile();
    in_flight.finish().map(|()| outcome)
}
