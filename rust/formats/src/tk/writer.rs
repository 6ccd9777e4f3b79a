//! Reads, encodes and writes on all threads. Only the append to the output takes turns.

use std::ops::Range;

use crc32fast::Hasher;
use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;
use tensorkeep_transform::{Encoder, Pipeline, Position};

use super::blocks::{Blocks, Drain};
use super::container::Container;
use super::{
    INDEX, Index, Indexed, MANIFEST, METADATA, Manifest, PICKLE, VERSION, context, most_parsed,
};
use crate::error::invalid;
use crate::output::{Draft, Order, Piece, Sink};
use crate::schedule::{InOrder, run_lanes};
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead;
use crate::torch::{Lowered, lower};
use crate::{Contents, Metadata, Progress, Result, Tensor, Verify};

/// Each write of it draws new salts.
pub struct TkDraft {
    pipeline: Pipeline,
    records: Vec<(String, Piece)>,
}

/// The file that holds the value `root`, with its real floating-point tensors cast to `cast`.
pub fn draft(
    mut contents: Contents,
    root: Id,
    cast: Option<DType>,
    pipeline: Pipeline,
) -> Result<TkDraft> {
    let metadata = std::mem::take(&mut contents.metadata);
    let lowered = lower(contents, root, cast)?;
    Ok(draft_lowered(&metadata, lowered, pipeline))
}

pub(crate) fn draft_lowered(metadata: &Metadata, lowered: Lowered, pipeline: Pipeline) -> TkDraft {
    let metadata = (!metadata.is_empty()).then(|| serde_json::json!(metadata).to_string());
    let Lowered {
        pickle, storages, ..
    } = lowered;
    let mut records = vec![(PICKLE.into(), Piece::Bytes(pickle))];
    records.extend(metadata.map(|json| (METADATA.into(), Piece::Bytes(json.into()))));
    let keyed = storages.into_iter().enumerate();
    records.extend(keyed.map(|(key, storage)| (format!("data/{key}"), storage)));
    TkDraft { pipeline, records }
}

/// Whole chunks of one record.
struct Task<'a> {
    name: &'a str,
    piece: &'a Piece,
    encoder: &'a Encoder,
    range: Range<usize>,
}

/// What [`Task::encode`] put in a lane's output.
struct Encoded {
    len: usize,
    crc: u32,
    chunks: Vec<(u32, u32)>,
}

impl Task<'_> {
    fn ends_record(&self) -> bool {
        self.range.end as u64 == self.piece.size()
    }

    fn encode(&self, input: &[u8], chunk_size: usize, output: &mut [u8]) -> Result<Encoded> {
        let (mut len, mut crc, mut chunks) = (0, Hasher::new(), Vec::new());
        for start in (0..input.len().max(1)).step_by(chunk_size) {
            let (end, offset) = (
                input.len().min(start + chunk_size),
                self.range.start + start,
            );
            let position = Position {
                index: u32::try_from(offset / chunk_size).map_err(|_| {
                    invalid!("a tensor is too large for chunks of {chunk_size} bytes")
                })?,
                offset: offset as u64,
            };
            let is_last = self.ends_record() && end == input.len();
            let (frame, written) =
                self.encoder
                    .encode(position, is_last, &input[start..end], &mut output[len..])?;
            chunks.push((frame.payload_len, frame.payload_crc));
            // The payload has a CRC already, which saves the zip's a second pass over it.
            crc.update(&output[len..len + written - frame.payload_len as usize]);
            crc.combine(&Hasher::new_with_initial_len(
                frame.payload_crc,
                frame.payload_len.into(),
            ));
            len += written;
        }
        let crc = crc.finalize();
        Ok(Encoded { len, crc, chunks })
    }

    fn append(
        &self,
        encoded: Encoded,
        output: &[u8],
        zip: &mut Container,
        index: &mut Index,
    ) -> Result<()> {
        if self.range.start == 0 {
            zip.open_entry(self.name)?;
        }
        zip.append(&output[..encoded.len], encoded.crc)?;
        let indexed = index.entry(self.name.into()).or_insert_with(|| Indexed {
            size: self.piece.size(),
            chunks: Vec::new(),
        });
        indexed.chunks.extend(encoded.chunks);
        if self.ends_record() {
            let stored_size = zip.close_entry(self.name)?;
            if self.piece.as_tensor().is_none() {
                check_parsable(self.name, self.piece.size(), stored_size)?;
            }
        }
        Ok(())
    }
}

/// A file that readers would take for a decompression bomb must not be saved.
pub(super) fn check_parsable(name: &str, size: u64, stored_size: u64) -> Result<()> {
    if size > most_parsed(stored_size) {
        return Err(invalid!(
            "the {name} of {size} bytes compresses too far for readers to accept it; store large arrays as tensors"
        ));
    }
    Ok(())
}

impl TkDraft {
    fn tasks<'a>(&'a self, encoders: &'a [Encoder]) -> Vec<Task<'a>> {
        let mut tasks = Vec::new();
        for ((name, piece), encoder) in self.records.iter().zip(encoders) {
            let block = piece.as_tensor().map_or(1, Tensor::block_size);
            let (step, size) = (
                block.next_multiple_of(self.pipeline.chunk_size()),
                piece.size() as usize,
            );
            tasks.extend((0..size.max(1)).step_by(step).map(|start| Task {
                name,
                piece,
                encoder,
                range: start..size.min(start + step),
            }));
        }
        tasks
    }

    fn is_concurrent(&self) -> bool {
        let mut tensors = self
            .records
            .iter()
            .filter_map(|(_, piece)| piece.as_tensor());
        self.pipeline.is_concurrent() && tensors.all(|tensor| tensor.storage().is_concurrent())
    }
}

impl Draft for TkDraft {
    fn pieces_mut(&mut self) -> Option<Vec<&mut Piece>> {
        Some(self.records.iter_mut().map(|(_, piece)| piece).collect())
    }

    fn work(&self) -> u64 {
        self.records.iter().map(|(_, piece)| piece.size()).sum()
    }

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()> {
        let manifest = Manifest::new(VERSION, &self.pipeline, None)?.to_bytes();
        let encoder = |(name, piece): &(String, Piece)| {
            let width = match piece {
                Piece::Tensor(_, dtype) if dtype.size() > 1 => Some(dtype.component().size()),
                // Bytes may be an untyped storage of wider elements.
                _ => None,
            };
            Ok(Encoder::new(
                &self.pipeline,
                &context(&manifest, name),
                width,
            )?)
        };
        let encoders = self
            .records
            .iter()
            .map(encoder)
            .collect::<Result<Vec<_>>>()?;
        let tasks = &self.tasks(&encoders);
        let most_input = tasks.iter().map(|task| task.range.len()).max().unwrap_or(0);
        let most_output = encoders[0].max_run_len(most_input);

        // Data that does not compress grows by its headers.
        sink.estimate(self.work() + self.work() / 64 + 1024 * self.records.len() as u64);
        let ahead = read_ahead(
            self.records
                .iter()
                .filter_map(|(_, piece)| piece.as_tensor()),
        )?;
        let drain = &Drain::new(sink);
        let mut zip = Container::new(Blocks::new(drain)?);
        zip.add_entry(MANIFEST, &manifest)?;
        // The new file vouches for what it holds, so its sources are always checked.
        let (pass, line) = (
            &Pass::new(Verify::Always),
            &InOrder::new((zip, Index::new())),
        );
        let scratch = most_input + most_output + sink.block_size().max(most_output);
        run_lanes(
            tasks.len(),
            scratch,
            sink.order() != Order::SequentialOnCaller && self.is_concurrent(),
            || {
                let mut input = BufferMut::for_overwrite(most_input)?;
                let mut output = BufferMut::for_overwrite(most_output)?;
                Ok(move |number: usize| {
                    let (ticket, task) = (line.ticket(number), &tasks[number]);
                    let input = &mut input[..task.range.len()];
                    task.piece.read(pass, task.range.start, input)?;
                    let encoded = task.encode(input, self.pipeline.chunk_size(), &mut output)?;
                    drain.write(ticket.take_turn(|(zip, index)| {
                        task.append(encoded, &output, zip, index)?;
                        if sink.order() != Order::Any {
                            drain.write(zip.blocks.take_full())?;
                        }
                        Ok(zip.blocks.take_full())
                    })?)?;
                    progress.advance(input.len() as u64);
                    Ok(())
                })
            },
        )?;
        drop(ahead);
        pass.finish()?;

        line.ticket(tasks.len()).take_turn(|(zip, index)| {
            let json = serde_json::to_vec(index).map_err(std::io::Error::from)?;
            let stored = self.pipeline.encode(&json, &context(&manifest, INDEX))?;
            zip.add_entry(INDEX, stored.as_slice())?;
            zip.finish()
        })
    }
}
