//! Downloads what an operation will read, a bounded way ahead of its reads.
//!
//! The wanted ranges are laid end to end in the order of their use, and a *position* is a distance
//! along that line. Reads move a cursor along it. The pieces within a window around the cursor are
//! held, and the others are not.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use tensorkeep_buffer::fork::PerProcess;

use super::piece::Piece;
use super::{DistantFile, Extent, unplanned};
use crate::Result;

/// Unwanted bytes up to this many are downloaded too, which is cheaper than another request.
pub const MERGED_GAP: u64 = 128 << 10;
const AHEAD: u64 = 64 << 20;
/// For threads that are slower than the one that moved the cursor.
const BEHIND: u64 = 12 << 20;
const MIN_PIECE: u64 = 512 << 10;
const MAX_PIECE: u64 = 4 << 20;
/// The least that a piece counts for on the line, which bounds how many the window holds.
const MIN_COST: u64 = 64 << 10;
/// A read of less than `LARGE_READ` moves the cursor by at most `SMALL_STEP`. One that is further
/// ahead is a look at the end of something, such as a zip's directory.
const LARGE_READ: u64 = 128 << 10;
const SMALL_STEP: u64 = 6 << 20;

/// Dropping it stops its downloads and frees their memory.
#[derive(Default)]
pub struct ReadAhead {
    _plan: Option<Arc<Plan>>,
}

pub struct Plan {
    steps: Vec<Step>,
    ahead: u64,
    /// Whether it covers several operations, which then make no plans of their own.
    is_overall: bool,
    window: PerProcess<Window>,
}

struct Step {
    file: DistantFile,
    range: Range<u64>,
    position: u64,
}

#[derive(Default)]
struct Window {
    cursor: u64,
    /// The pieces of the steps from `first` on.
    pieces: VecDeque<Arc<Piece>>,
    first: usize,
}

impl ReadAhead {
    /// For one operation. `extents` are in the order in which it reads them.
    pub fn new(extents: Vec<Extent>) -> Result<Self> {
        Self::start(extents, AHEAD, false)
    }

    /// For an operation that reads several series of extents in step. They share the memory.
    pub fn side_by_side(mut series: Vec<Vec<Extent>>) -> Result<Vec<Self>> {
        series.retain(|extents| !extents.is_empty());
        let ahead = AHEAD / series.len().max(1) as u64;
        let start = |extents| Self::start(extents, ahead, false);
        series.into_iter().map(start).collect()
    }

    /// For a series of operations, beside `count` - 1 other series that share the memory.
    pub fn overall(extents: Vec<Extent>, count: usize) -> Result<Self> {
        Self::start(extents, AHEAD / count.max(1) as u64, true)
    }

    fn start(mut extents: Vec<Extent>, ahead: u64, is_overall: bool) -> Result<Self> {
        if !is_overall {
            extents.retain(|(file, _)| !file.plans().iter().any(|plan| plan.is_overall));
        }
        if extents.is_empty() {
            return Ok(Self::default());
        }
        let plan = Arc::new(Plan {
            steps: cut(merged(extents)),
            ahead,
            is_overall,
            window: PerProcess::new(),
        });
        let handle = Arc::downgrade(&plan);
        for Step { file, .. } in &plan.steps {
            let mut plans = file.0.plans.lock();
            if !plans.iter().any(|known| known.ptr_eq(&handle)) {
                plans.push(handle.clone());
            }
        }
        plan.slide(&mut plan.window.lock())?;
        Ok(Self { _plan: Some(plan) })
    }
}

/// Joins each extent to the last one of its file, if it starts inside that one or soon after.
/// Extents of other files may lie between the two, as long as they are few bytes.
fn merged(extents: Vec<Extent>) -> Vec<Extent> {
    let (mut joined, mut total) = (Vec::<Extent>::new(), 0);
    // For each file, the index of its last extent, and the total when that one began.
    let mut latest = HashMap::<usize, (usize, u64)>::new();
    for (file, next) in extents {
        let is_recent = |&&(index, began): &&(usize, u64)| {
            index + 1 == joined.len() || total + (next.end - next.start) - began <= MAX_PIECE
        };
        let recent = latest.get(&file.id()).filter(is_recent);
        let last = recent.map(|&(index, _)| &mut joined[index].1);
        let is_near = |last: &&mut Range<u64>| {
            let held_from = last.start.max(last.end.saturating_sub(SMALL_STEP));
            (held_from..=last.end + MERGED_GAP).contains(&next.start)
        };
        match last.filter(is_near) {
            Some(last) => last.end = last.end.max(next.end),
            None => {
                latest.insert(file.id(), (joined.len(), total));
                joined.push((file, next.clone()));
            }
        }
        total += next.end - next.start;
    }
    joined
}

/// Pieces are short at both ends of the line, so that all connections start and finish together.
/// What opening the file has fetched of an extent's two ends gets steps of its own.
fn cut(extents: Vec<Extent>) -> Vec<Step> {
    let total: u64 = extents.iter().map(|(_, r)| r.end - r.start).sum();
    let (mut steps, mut done, mut position) = (Vec::new(), 0, 0);
    for (file, mut rest) in extents {
        let held_at = |offset| unplanned::find(&file, |held| held.contains(&offset));
        let tail = held_at(rest.end.saturating_sub(1)).map_or(rest.end, |held| held.range.start);
        while !rest.is_empty() {
            let ideal = (done / 6).min((total - done) / 12);
            let ideal = ideal.clamp(MIN_PIECE, MAX_PIECE);
            let left = if rest.start < tail { tail } else { rest.end } - rest.start;
            let len = match held_at(rest.start) {
                Some(held) => held.range.end.min(rest.end) - rest.start,
                None if left < ideal + ideal / 4 => left,
                None => ideal,
            };
            steps.push(Step {
                file: file.clone(),
                range: rest.start..rest.start + len,
                position,
            });
            (rest.start, done) = (rest.start + len, done + len);
            position += len.max(MIN_COST);
        }
    }
    steps
}

impl Step {
    fn end_position(&self) -> u64 {
        self.position + (self.range.end - self.range.start)
    }
}

impl Plan {
    /// The piece that has the first byte of `wanted`, unless the window is not to go there.
    pub fn piece_for(&self, file: &DistantFile, wanted: &Range<u64>) -> Result<Option<Arc<Piece>>> {
        let mut window = self.window.lock();
        let has_it =
            |step: &Step| step.file.id() == file.id() && step.range.contains(&wanted.start);
        let is_large = wanted.end - wanted.start >= LARGE_READ;
        let upcoming = &self.steps[window.first..];
        let searched = if is_large {
            upcoming
        } else {
            &upcoming[..window.pieces.len()]
        };
        let Some(found) = searched.iter().position(has_it) else {
            return Ok(None);
        };
        let (index, step) = (window.first + found, &searched[found]);
        let position = step.position + (wanted.start - step.range.start);
        if position > window.cursor && (is_large || position <= window.cursor + SMALL_STEP) {
            window.cursor = position;
            self.slide(&mut window)?;
        }
        Ok(window.pieces.get(index - window.first).cloned())
    }

    /// Drops the pieces that the cursor has left behind, and starts those that it has come near.
    fn slide(&self, window: &mut Window) -> Result<()> {
        let cursor = window.cursor;
        let is_behind = |step: &Step| step.end_position() + BEHIND < cursor;
        while self.steps.get(window.first).is_some_and(is_behind) {
            window.pieces.pop_front();
            window.first += 1;
        }
        let unstarted = self.steps[window.first + window.pieces.len()..].iter();
        for step in unstarted.take_while(|step| step.position <= cursor + self.ahead) {
            let Step { file, range, .. } = step;
            let held = unplanned::find(file, |held| {
                held.start <= range.start && range.end <= held.end
            });
            let piece = held.map_or_else(|| file.download(range.clone(), false), Ok)?;
            window.pieces.push_back(piece);
        }
        Ok(())
    }
}
