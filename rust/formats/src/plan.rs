//! Decides which storages a save or a load makes, so that views that share memory keep sharing it.

use std::collections::HashMap;
use std::ops::Range;

use tensorkeep_kernels::DType;

use crate::{Entry, Layout, Result, Role, Storage, Tensor};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    WholeStorages,
    /// Bytes that no view uses are left out.
    UsedBytes,
}

/// A storage to make: the values of `source`, as `dtype`.
pub struct Planned {
    pub source: Tensor,
    pub dtype: DType,
    /// Whether views of several dtypes share it, so that it must be untyped.
    pub mixed: bool,
}

/// A tensor as a view of a planned storage.
#[derive(Clone)]
pub struct Placed {
    pub storage: usize,
    pub dtype: DType,
    pub layout: Layout,
}

/// What holds a view's bytes. All memory is one space, told apart by address.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Space {
    Memory,
    File(u64),
}

struct View<'a> {
    index: usize,
    entry: &'a Entry,
    dtype: DType,
    space: Space,
    /// The addresses of the whole storage, and of the view's extent.
    whole: Range<usize>,
    bytes: Range<usize>,
}

impl View<'_> {
    fn tensor(&self) -> &Tensor {
        &self.entry.tensor
    }

    /// Views that are cast or byte-swapped can share only with their own dtype.
    fn conversion(&self) -> Option<usize> {
        let from = self.tensor().dtype();
        (from != self.dtype || self.tensor().big_endian).then_some(from as usize)
    }
}

#[derive(Default)]
pub struct Plan {
    pub storages: Vec<Planned>,
    /// For each entry; `None` for a meta tensor.
    pub placements: Vec<Option<Placed>>,
}

impl Plan {
    /// `cast` applies as [`Entry::dtype_after`] says.
    pub fn new(entries: &[Entry], cast: Option<DType>, keep: Keep) -> Result<Self> {
        let mut plan = Self {
            storages: Vec::new(),
            placements: vec![None; entries.len()],
        };
        let mut views = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let dtype = entry.dtype_after(cast);
            let (storage, width) = (entry.tensor.storage(), entry.tensor.dtype().size());
            let (space, start) = match (storage, storage.id()) {
                (Storage::Memory(memory), _) => (Space::Memory, memory.as_ptr().addr()),
                (_, Some(id)) => (Space::File(id), 0),
                (_, None) => continue,
            };
            let (extent, size) = (
                entry.tensor.layout().extent(),
                storage.size().unwrap_or(0) as usize,
            );
            let bytes = start + extent.start * width..start + extent.end * width;
            let view = View {
                index,
                entry,
                dtype,
                space,
                whole: start..start + size,
                bytes,
            };
            if view.bytes.is_empty() {
                plan.place_compact(&view)?;
            } else {
                views.push(view);
            }
        }
        views.sort_by_key(|view| {
            (
                view.space,
                view.conversion(),
                view.whole.start,
                std::cmp::Reverse(view.whole.end),
            )
        });
        let mut rest = &mut views[..];
        while let Some(first) = rest.first() {
            let inside = |view: &&View| {
                (view.space, view.conversion()) == (first.space, first.conversion())
                    && view.whole.end <= first.whole.end
            };
            let (family, after) = rest.split_at_mut(rest.iter().take_while(inside).count());
            plan.place_family(family, keep)?;
            rest = after;
        }
        Ok(plan)
    }

    /// Places views whose storages all lie inside the first one's.
    fn place_family(&mut self, family: &mut [View], keep: Keep) -> Result<()> {
        let (base, base_start) = (family[0].tensor().clone(), family[0].whole.start);
        let whole = (keep == Keep::WholeStorages).then(|| (family[0].whole.clone(), Vec::new()));
        family.sort_by_key(|view| view.bytes.start);
        let aligned = |view: &View| {
            (view.bytes.start - base_start).is_multiple_of(view.tensor().dtype().size())
        };

        let mut runs: Vec<(Range<usize>, Vec<&View>)> = whole.into_iter().collect();
        for view in family
            .iter()
            .filter(|view| view.tensor().layout().is_gapless() && aligned(view))
        {
            match runs.last_mut() {
                Some((run, _)) if view.bytes.start <= run.end => {
                    run.end = run.end.max(view.bytes.end)
                }
                _ => runs.push((view.bytes.clone(), Vec::new())),
            }
        }
        let mut compacted = HashMap::<_, Placed>::new();
        for view in family.iter() {
            let before = runs.partition_point(|(run, _)| run.start <= view.bytes.start);
            match runs[..before].last_mut() {
                Some((run, members)) if view.bytes.end <= run.end && aligned(view) => {
                    members.push(view)
                }
                _ => {
                    let layout = view.tensor().layout();
                    let twin = (
                        view.bytes.start,
                        view.tensor().dtype(),
                        layout.shape(),
                        layout.strides(),
                    );
                    match compacted.get(&twin) {
                        Some(placed) => self.placements[view.index] = Some(placed.clone()),
                        None => _ = compacted.insert(twin, self.place_compact(view)?),
                    }
                }
            }
        }
        runs.iter()
            .try_for_each(|(run, members)| self.place_run(&base, base_start, run.clone(), members))
    }

    fn place_run(
        &mut self,
        base: &Tensor,
        base_start: usize,
        run: Range<usize>,
        members: &[&View],
    ) -> Result<()> {
        let first = members[0];
        let mixed = members
            .iter()
            .any(|view| view.tensor().dtype() != first.tensor().dtype());
        // A bare storage is all of its record, with a type of its own: it cannot always share.
        let fits = |view: &View| {
            view.entry.role == Role::Tensor
                || (view.bytes == run && (!mixed || view.entry.role == Role::UntypedStorage))
        };
        let widest = members
            .iter()
            .map(|view| view.tensor().dtype().size())
            .max()
            .unwrap_or(1);
        let start = (run.start - base_start) / widest * widest;
        let (from, dtype) = if mixed {
            (DType::UInt8, DType::UInt8)
        } else {
            (first.tensor().dtype(), first.dtype)
        };
        let elements = start / from.size()..(run.end - base_start) / from.size();
        let mut source = base.view(from, Layout::flat(elements))?;
        (source.conj, source.neg) = (false, false);
        let storage = self.storages.len();
        self.storages.push(Planned {
            source,
            dtype,
            mixed,
        });
        for view in members {
            if fits(view) && (view.entry.role == Role::Tensor || start + base_start == run.start) {
                let offset = (view.bytes.start - base_start - start) / view.tensor().dtype().size();
                let layout = view.tensor().layout().with_offset(offset);
                self.placements[view.index] = Some(Placed {
                    storage,
                    dtype: view.dtype,
                    layout,
                });
            } else {
                self.place_compact(view)?;
            }
        }
        Ok(())
    }

    /// Gives a view a row-major storage of its own.
    fn place_compact(&mut self, view: &View) -> Result<Placed> {
        let mut source = view.tensor().clone();
        (source.conj, source.neg) = (false, false);
        source.check_readable(view.dtype)?;
        let layout = match source.layout() {
            empty if empty.numel() == 0 => empty.with_offset(0),
            layout => Layout::row_major(layout.shape().into())?,
        };
        let placed = Placed {
            storage: self.storages.len(),
            dtype: view.dtype,
            layout,
        };
        self.storages.push(Planned {
            source,
            dtype: view.dtype,
            mixed: false,
        });
        self.placements[view.index] = Some(placed.clone());
        Ok(placed)
    }
}
