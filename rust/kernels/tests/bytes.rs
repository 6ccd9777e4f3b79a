//! Dtype names, kernels that work in place, strided copies, and the parallel forms.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkeep_kernels::DType::{self, *};
use tensorkeep_kernels::{
    CastError, Interrupted, Kernels, cast, conjugate, copy_strided, interrupt, negate, parallel,
};

mod common;
use common::random_bytes;

fn reversed(data: &[u8], width: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.chunks_exact_mut(width).for_each(<[u8]>::reverse);
    data
}

fn cast_to(from: DType, src: &[u8], to: DType) -> Vec<u8> {
    let mut dst = vec![0; src.len() / from.size() * to.size()];
    cast(from, src, to, &mut dst).unwrap();
    dst
}

#[test]
fn names_and_storage_classes_are_unique() {
    for dtype in DType::ALL {
        assert_eq!(DType::from_name(&dtype.to_string()), Some(dtype));
    }
    let classic =
        |dtype: &DType| dtype.storage_class().and_then(DType::from_storage_class) == Some(*dtype);
    assert_eq!(DType::ALL.into_iter().filter(classic).count(), 17);
}

#[test]
fn every_set_swaps_bytes() {
    let noise = random_bytes(2, 1100);
    for kernels in Kernels::available() {
        for (width, len) in [1, 2, 3, 4, 8, 16]
            .into_iter()
            .flat_map(|w| (0..1000).map(move |n| (w, n)))
        {
            let (mut data, start) = (noise.clone(), len % 61);
            kernels.byteswap(&mut data[start..][..len], width);
            let expected = [
                &noise[..start],
                &reversed(&noise[start..][..len], width),
                &noise[start + len..],
            ];
            assert_eq!(data, expected.concat(), "{} {width}", kernels.name());
        }
    }
}

#[test]
fn negation_and_conjugation_change_the_right_signs() {
    let values = |dtype, values: [f64; 4]| {
        cast_to(Complex128, &values.map(f64::to_ne_bytes).concat(), dtype)
    };
    for dtype in DType::ALL
        .into_iter()
        .filter(|d| d.is_castable() && ![Bool, Float8E8M0Fnu].contains(d))
    {
        let mut data = values(dtype, [3.0, 1.0, 0.0, -2.0]);
        negate(dtype, &mut data);
        if dtype.is_integer() {
            assert_eq!(
                data,
                cast_to(Int8, &[(-3i8).cast_unsigned(), 0], dtype),
                "{dtype}"
            );
        } else {
            assert_eq!(data, values(dtype, [-3.0, -1.0, -0.0, 2.0]), "{dtype}");
            conjugate(dtype, &mut data);
            assert_eq!(data, values(dtype, [-3.0, 1.0, -0.0, -2.0]), "{dtype}");
        }
    }
}

/// Strides that nest the dimensions in `order`, each with a step and some padding.
fn strides(shape: &[usize], order: &[usize], gaps: &[(usize, usize)]) -> (Vec<usize>, usize) {
    let (mut strides, mut extent) = (vec![0; shape.len()], 1);
    for &axis in order.iter().filter(|&&axis| axis < shape.len()) {
        let (step, padding) = gaps[axis];
        strides[axis] = extent * step;
        extent = extent.max(strides[axis] * shape[axis]) + padding;
    }
    (strides, extent)
}

fn gaps(smallest_step: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    prop::collection::vec(
        prop_oneof![3 => Just((1, 0)), 1 => (smallest_step..3, 0..2usize)],
        4,
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn strided_copies_match_a_plain_loop(
        shape in prop_oneof![
            prop::collection::vec(0..7usize, 0..5),
            prop::collection::vec(1..140usize, 2),
            (1..4usize, 1..70usize, 1..70usize).prop_map(|(a, b, c)| vec![a, b, c]),
        ],
        width in prop::sample::select(vec![1, 2, 3, 4, 8, 16]),
        src_order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        dst_order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        src_gaps in gaps(0),
        dst_gaps in gaps(1),
    ) {
        let (src_strides, src_len) = strides(&shape, &src_order, &src_gaps);
        let (dst_strides, dst_len) = strides(&shape, &dst_order, &dst_gaps);
        let src = random_bytes(3, src_len * width);
        let mut expected = vec![0xA5; dst_len * width];
        let mut found = expected.clone();
        for mut flat in 0..shape.iter().product() {
            let (mut from, mut to) = (0, 0);
            for (axis, len) in shape.iter().enumerate() {
                from += flat % len * src_strides[axis] * width;
                to += flat % len * dst_strides[axis] * width;
                flat /= len;
            }
            expected[to..][..width].copy_from_slice(&src[from..][..width]);
        }
        copy_strided(&shape, width, &src, &src_strides, &mut found, &dst_strides);
        prop_assert!(found == expected);
    }
}

#[test]
#[should_panic(expected = "the source is too short")]
fn a_stride_that_overflows_is_refused() {
    copy_strided(
        &[3],
        1,
        &[0; 8],
        &[1 << (usize::BITS - 1)],
        &mut [0; 3],
        &[1],
    );
}

#[test]
fn parallel_kernels_match_serial_ones() {
    let noise = random_bytes(4, 35 << 20);
    let mut memory = vec![0; noise.len()];
    let aligned = memory.as_ptr().align_offset(64);
    // The longest outputs are written around the cache where their alignment allows it.
    for (len, offset) in [
        (0, 0),
        (12, 1),
        (3_000_012, 3),
        (34_000_012, aligned),
        (34_000_012, aligned + 5),
    ] {
        let (src, dst) = (&noise[..len], &mut memory[offset..][..len]);
        parallel::copy(src, dst).unwrap();
        assert!(dst == src);
        parallel::byteswap(dst, 4).unwrap();
        assert!(dst == reversed(src, 4));
        parallel::fill(dst, &[1, 2, 3]).unwrap();
        assert!(
            dst.chunks(3)
                .all(|piece| piece == &[1, 2, 3][..piece.len()])
        );
        for (from, to) in [(Float16, Float32), (Float8E5M2, Float32), (Int8, Float16)] {
            let src = &src[..len / to.size() * from.size()];
            parallel::cast(from, src, to, dst).unwrap();
            assert!(dst == cast_to(from, src, to), "{from} to {to}");
        }
    }
    let floats = noise.repeat(2);
    for to in [BFloat16, Float16] {
        let (src, dst) = (&floats[..68_000_012], &mut memory[aligned..][..34_000_006]);
        parallel::cast(Float32, src, to, dst).unwrap();
        assert!(dst == cast_to(Float32, src, to), "{to}");
    }
}

#[test]
fn parallel_kernels_can_be_interrupted() {
    let (src, mut dst) = (vec![1; 8 << 20], vec![0; 8 << 20]);
    interrupt::with_check(
        || true,
        || {
            assert_eq!(parallel::copy(&src, &mut dst), Err(Interrupted));
            assert_eq!(
                parallel::cast(Int8, &src, Bool, &mut dst),
                Err(CastError::Interrupted(Interrupted))
            );
        },
    );
}
