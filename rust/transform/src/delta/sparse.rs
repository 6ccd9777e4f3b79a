//! The form for a block in which few elements changed. Only the changes are coded, each after the
//! [gap](super::gaps) before it.

use std::array::from_fn;
use std::ops::Range;

use tensorkeep_kernels::Kernels;
use tensorkeep_kernels::changes::{CLASSES, GROUP};

use super::SPARSE;
use super::change::{Change, is_negative};
use super::gaps::{GapModel, PRECISION, UNIT};
use super::range_coder::{Bit, Coder, Number, RangeDecoder, RangeEncoder};

/// A class's weight is stored as a level, of which there are four for each doubling.
const MAX_LEVEL: u64 = 85;
const COUNT_BITS: u32 = 17;

fn weight_of(level: u64) -> u32 {
    ([16_u32, 19, 23, 27][level as usize % 4] << (level / 4)) >> 4
}

/// The level that suits a class in which `changed` of `count` elements changed.
fn level_for(changed: u32, count: u32) -> u64 {
    let chance = (f64::from(changed) + 0.3) / (f64::from(count) + 0.6);
    let weight = -(1. - chance).ln() * UNIT as f64;
    ((4. * weight.log2()).round() as u64).min(MAX_LEVEL)
}

pub struct Block<'a> {
    kernels: &'a Kernels,
    classes: &'a [u8],
    columns: usize,
}

impl<'a> Block<'a> {
    pub fn new(kernels: &'a Kernels, classes: &'a [u8], columns: usize) -> Self {
        Self {
            kernels,
            classes,
            columns,
        }
    }

    /// Codes the level of each class, as its step from the one before.
    #[inline(always)]
    fn code_weights(&self, coder: &mut impl Coder, levels: [u64; CLASSES]) -> Option<Weights<'a>> {
        let (mut model, mut falls, mut last) = (Number::UNKNOWN, Bit::EVEN, 0_u64);
        let mut of_class = [0; CLASSES];
        for (weight, level) in of_class.iter_mut().zip(levels) {
            let step = coder.number(&mut model, 0, level.abs_diff(last));
            last = match step > 0 && coder.bit(&mut falls, level < last) {
                true => last.checked_sub(step)?,
                false => Some(last + step).filter(|&level| level <= MAX_LEVEL)?,
            };
            *weight = weight_of(last);
        }
        Some(Weights {
            classes: self.classes,
            of_group: self.kernels.sum_weights(self.classes, &of_class),
            of_class,
            passed: 0,
            group: 0,
            before_group: 0,
        })
    }
}

/// Walks forward over the elements' weights.
struct Weights<'a> {
    classes: &'a [u8],
    of_class: [u32; CLASSES],
    of_group: Vec<u32>,
    /// The weight of all elements up to the last change, and of that one.
    passed: u64,
    /// The group that the last change was in, and the weight of all before it.
    group: usize,
    before_group: u64,
}

impl Weights<'_> {
    #[inline(always)]
    fn of_elements(&self, elements: Range<usize>) -> impl Iterator<Item = u64> {
        let weight = |&class: &u8| u64::from(self.of_class[usize::from(class) % CLASSES]);
        self.classes[elements].iter().map(weight)
    }

    /// Moves past an element, given the weight of all before it. Gives its span, counted from the
    /// last change.
    #[inline(always)]
    fn pass(&mut self, element: usize, before: u64) -> Range<u64> {
        let after = before + self.of_elements(element..element + 1).sum::<u64>();
        let span = before - self.passed..after - self.passed;
        self.passed = after;
        span
    }

    /// The spans of `changes`, which are in order. Sums of a fixed length need no branches.
    fn spans_of(mut self, changes: &[u32]) -> Vec<Range<u64>> {
        const RUN: usize = 8;
        // Row `n` keeps the first `n` of eight values.
        let masks: [[u32; 8]; 8] = from_fn(|n| from_fn(|at| if at < n { u32::MAX } else { 0 }));
        let sum_first = |values: [u32; 8], count: usize| {
            let kept = values
                .iter()
                .zip(masks[count])
                .map(|(value, mask)| value & mask);
            u64::from(kept.sum::<u32>())
        };
        let mut of_group = std::mem::take(&mut self.of_group);
        of_group.resize((of_group.len() + 1).next_multiple_of(RUN), 0);
        let (runs, mut total) = (of_group.as_chunks::<RUN>().0, 0);
        let weigh = |run: &[u32; RUN]| {
            let before = total;
            total += u64::from(run.iter().sum::<u32>());
            before
        };
        let before_run: Vec<u64> = runs.iter().map(weigh).collect();
        let (groups, tail) = self.classes.as_chunks::<GROUP>();
        let last: [u8; GROUP] = from_fn(|at| tail.get(at).copied().unwrap_or(0));
        let span = |&element: &u32| {
            let (element, group) = (element as usize, element as usize / GROUP);
            let classes = groups.get(group).unwrap_or(&last);
            let weights = classes.map(|class| self.of_class[usize::from(class) % CLASSES]);
            let in_run = sum_first(runs[group / RUN], group % RUN);
            let in_group = sum_first(weights, element % GROUP);
            self.pass(element, before_run[group / RUN] + in_run + in_group)
        };
        changes.iter().map(span).collect()
    }

    /// The element whose span holds `gap`, and that span.
    #[inline(always)]
    fn find(&mut self, gap: u64) -> Option<(usize, Range<u64>)> {
        let target = self.passed + gap;
        while let Some(&weight) = self.of_group.get(self.group)
            && self.before_group + u64::from(weight) <= target
        {
            (self.group, self.before_group) =
                (self.group + 1, self.before_group + u64::from(weight));
        }
        let first = self.group * GROUP;
        let (mut element, mut before, mut sum) = (first, self.before_group, self.before_group);
        for weight in self.of_elements(first..self.classes.len().min(first + GROUP)) {
            sum += weight;
            element += usize::from(sum <= target);
            before += weight * u64::from(sum <= target);
        }
        (element < self.classes.len()).then(|| (element, self.pass(element, before)))
    }
}

/// What has been learnt from the block's changes so far.
struct Models {
    /// For recent gaps that were short, middling and long: some rows change more than others.
    gaps: [GapModel; 3],
    recent_gap: u64,
    flips_sign: [Bit; CLASSES],
    distance: [[Number; CLASSES]; 2],
    /// Updates have a low rank, so a column tends to move as it did in earlier rows, or against that.
    /// Each has 0 if it has not moved, and else 1 for up and 2 for down.
    last_moves: Vec<u8>,
    /// Whether the last two changes went against their columns.
    contrary: usize,
    is_contrary: [Bit; 4],
    shrinks: [Bit; 2],
}

impl Models {
    fn new(columns: usize) -> Self {
        let gaps = GapModel::new();
        Self {
            gaps: [gaps.clone(), gaps.clone(), gaps],
            recent_gap: UNIT,
            flips_sign: [Bit::EVEN; CLASSES],
            distance: [[Number::UNKNOWN; CLASSES]; 2],
            last_moves: vec![0; columns],
            contrary: 0,
            is_contrary: [Bit::EVEN; 4],
            shrinks: [Bit::EVEN; 2],
        }
    }

    #[inline(always)]
    fn gap_model(&mut self) -> &mut GapModel {
        let (is_middling, is_long) = (self.recent_gap > UNIT / 2, self.recent_gap > UNIT * 5 / 4);
        &mut self.gaps[usize::from(is_middling) + usize::from(is_long)]
    }

    #[inline(always)]
    fn learn_gap(&mut self, span: &Range<u64>) {
        let gap = self.gap_model().learn(span).min(8 * UNIT);
        self.recent_gap = (3 * self.recent_gap + gap) / 4;
    }

    #[inline(always)]
    fn code_change(
        &mut self,
        coder: &mut impl Coder,
        (element, class, is_negative): (usize, u8, bool),
        change: Change,
    ) -> Change {
        let class = usize::from(class) % CLASSES;
        let flips_sign = coder.bit(&mut self.flips_sign[class], change.flips_sign);
        let model = &mut self.distance[usize::from(flips_sign)][class];
        let distance = coder.number(model, u32::from(!flips_sign), change.distance);
        let column = (element as u32 % self.last_moves.len() as u32) as usize;
        let shrinks = match self.last_moves[column] {
            last @ 1.. if !flips_sign => {
                let expected = (last == 2) != is_negative;
                let model = &mut self.is_contrary[self.contrary];
                let is_contrary = coder.bit(model, change.shrinks != expected);
                self.contrary = (2 * self.contrary + usize::from(is_contrary)) % 4;
                expected != is_contrary
            }
            _ => coder.bit(&mut self.shrinks[usize::from(flips_sign)], change.shrinks),
        };
        self.last_moves[column] = 1 + u8::from((shrinks || flips_sign) != is_negative);
        Change {
            flips_sign,
            shrinks,
            distance,
        }
    }
}

pub fn encode<const WIDTH: usize>(
    block: &Block,
    (old, new): (&[u8], &[u8]),
    changes: &[u32],
) -> Vec<u8> {
    let (old, new) = (old.as_chunks::<WIDTH>().0, new.as_chunks::<WIDTH>().0);
    let (counts, mut changed) = (block.kernels.count_classes(block.classes), [0; CLASSES]);
    for &element in changes {
        changed[usize::from(block.classes[element as usize])] += 1;
    }
    let mut last = 0;
    let levels = from_fn(|class| {
        if counts[class] > 0 {
            last = level_for(changed[class], counts[class]);
        }
        last
    });
    let mut coder = RangeEncoder::new(vec![SPARSE]);
    coder.bits(COUNT_BITS, changes.len() as u64);
    let weights = (block.code_weights(&mut coder, levels)).expect("the levels are in range");
    let mut models = Models::new(block.columns);
    // Reading the elements in a loop of their own lets their cache misses overlap.
    let read = |element: usize| (element, old[element], new[element]);
    let pairs: Vec<_> = changes
        .iter()
        .map(|&element| read(element as usize))
        .collect();
    for ((element, old, new), span) in pairs.into_iter().zip(weights.spans_of(changes)) {
        let (start, len) = models.gap_model().interval(&span);
        coder.interval(PRECISION, start, len);
        models.learn_gap(&span);
        let context = (element, block.classes[element], is_negative(&old));
        let change = Change::between(&old, &new);
        models.code_change(&mut coder, context, change);
    }
    coder.finish()
}

pub fn apply<const WIDTH: usize>(block: &Block, code: &[u8], bytes: &mut [u8]) -> Option<()> {
    let (elements, mut coder) = (bytes.as_chunks_mut::<WIDTH>().0, RangeDecoder::new(code));
    let count = coder.bits(COUNT_BITS, 0);
    let mut weights = block.code_weights(&mut coder, [0; CLASSES])?;
    let mut models = Models::new(block.columns);
    for _ in 0..count {
        let model = models.gap_model();
        let (element, span) = weights.find(model.gap_at(coder.peek(PRECISION)))?;
        let (start, len) = model.interval(&span);
        coder.interval(PRECISION, start, len);
        models.learn_gap(&span);
        let context = (
            element,
            block.classes[element],
            is_negative(&elements[element]),
        );
        let change = models.code_change(&mut coder, context, Change::default());
        change.apply(&mut elements[element]);
    }
    Some(())
}
