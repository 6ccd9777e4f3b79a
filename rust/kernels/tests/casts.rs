//! Casts: every instruction set against scalar, and scalar against the formats' definitions.

use tensorkeep_kernels::DType::{self, *};
use tensorkeep_kernels::{CastError, Kernels, cast};

mod common;
use common::random_bytes;

const NARROW: [DType; 7] = [
    Float16,
    BFloat16,
    Float8E4M3Fn,
    Float8E4M3Fnuz,
    Float8E5M2,
    Float8E5M2Fnuz,
    Float8E8M0Fnu,
];

fn castable() -> impl Iterator<Item = DType> {
    DType::ALL.into_iter().filter(|dtype| dtype.is_castable())
}

fn cast_with(kernels: &Kernels, from: DType, src: &[u8], to: DType) -> Vec<u8> {
    let mut dst = vec![0xA5; src.len() / from.size() * to.size()];
    kernels.cast(from, src, to, &mut dst).unwrap();
    dst
}

fn scalar(from: DType, src: &[u8], to: DType) -> Vec<u8> {
    cast_with(Kernels::available().next().unwrap(), from, src, to)
}

fn assert_all_sets_agree(from: DType, src: &[u8], to: DType) {
    let expected = scalar(from, src, to);
    for kernels in Kernels::available().skip(1) {
        let found = cast_with(kernels, from, src, to);
        if found != expected {
            let index = found
                .iter()
                .zip(&expected)
                .position(|(a, b)| a != b)
                .unwrap()
                / to.size();
            let input = &src[index * from.size()..][..from.size()];
            panic!(
                "{}: {from} {input:02x?} to {to} differs from scalar",
                kernels.name()
            );
        }
    }
}

fn code_bytes(dtype: DType, code: u16) -> Vec<u8> {
    if dtype.size() == 1 {
        vec![code as u8]
    } else {
        code.to_ne_bytes().to_vec()
    }
}

fn every_code(dtype: DType) -> Vec<u8> {
    (0..=u16::MAX)
        .take(1 << (8 * dtype.size()))
        .flat_map(|code| code_bytes(dtype, code))
        .collect()
}

fn widened(dtype: DType, code: u16) -> f32 {
    f32::from_ne_bytes(
        scalar(dtype, &code_bytes(dtype, code), Float32)
            .try_into()
            .unwrap(),
    )
}

fn narrowed(dtype: DType, value: f32) -> u16 {
    match scalar(Float32, &value.to_ne_bytes(), dtype)[..] {
        [code] => code.into(),
        ref code => u16::from_ne_bytes(code.try_into().unwrap()),
    }
}

#[test]
fn sets_agree_on_every_input_of_one_or_two_bytes() {
    for from in castable().filter(|dtype| dtype.size() <= 2) {
        let src = every_code(from);
        castable().for_each(|to| assert_all_sets_agree(from, &src, to));
    }
}

#[test]
fn sets_agree_on_float32_ties_and_their_neighbours() {
    // All signs, exponents and first eleven mantissa bits hold every tie of every narrow float.
    let src: Vec<u8> = (0..1u32 << 20)
        .flat_map(|high| [0, 1, 0xFFF].map(|low| high << 12 | low))
        .flat_map(u32::to_ne_bytes)
        .collect();
    NARROW
        .into_iter()
        .for_each(|to| assert_all_sets_agree(Float32, &src, to));
}

#[test]
#[ignore = "takes about a minute"]
fn sets_agree_on_every_float32() {
    for high in 0..1u32 << 16 {
        let src: Vec<u8> = (0..1 << 16)
            .flat_map(|low| u32::to_ne_bytes(high << 16 | low))
            .collect();
        NARROW
            .into_iter()
            .for_each(|to| assert_all_sets_agree(Float32, &src, to));
    }
}

#[test]
fn sets_agree_on_random_bits() {
    for from in castable() {
        let src = random_bytes(from as u64, 20_011 * from.size());
        castable().for_each(|to| assert_all_sets_agree(from, &src, to));
    }
}

#[test]
fn sets_agree_on_inputs_long_enough_to_be_interleaved() {
    for narrow in [DType::Float16, DType::BFloat16, DType::Float8E4M3Fn] {
        for (from, to) in [(DType::Float32, narrow), (narrow, DType::Float32)] {
            assert_all_sets_agree(from, &random_bytes(7, 300_007 * from.size()), to);
        }
    }
}

#[test]
fn length_and_alignment_change_nothing() {
    let noise = random_bytes(1, 2100 * 16 + 64);
    for (from, to) in castable().flat_map(|from| castable().map(move |to| (from, to))) {
        let offset = 1 + (from as usize + to as usize) % 63;
        let src = &noise[offset..][..2100 * from.size()];
        let expected: Vec<u8> = src
            .chunks(from.size())
            .flat_map(|one| scalar(from, one, to))
            .collect();
        for kernels in Kernels::available() {
            for count in (0..=130).chain([1023, 1025, 2100]) {
                let (start, len) = (count % 64, count * to.size());
                let mut dst = vec![0xA5; start + len + 64];
                kernels
                    .cast(
                        from,
                        &src[..count * from.size()],
                        to,
                        &mut dst[start..][..len],
                    )
                    .unwrap();
                assert_eq!(
                    dst[start..][..len],
                    expected[..len],
                    "{} {from} to {to}",
                    kernels.name()
                );
                assert!(
                    dst[..start]
                        .iter()
                        .chain(&dst[start + len..])
                        .all(|&byte| byte == 0xA5)
                );
            }
        }
    }
}

#[test]
fn finite_codes_mean_their_value_and_ties_go_to_even() {
    for (dtype, mantissa, bias, largest) in [
        (Float16, 10, 15, 0x7BFF),
        (BFloat16, 7, 127, 0x7F7F),
        (Float8E4M3Fn, 3, 7, 0x7E),
        (Float8E4M3Fnuz, 3, 8, 0x7F),
        (Float8E5M2, 2, 15, 0x7B),
        (Float8E5M2Fnuz, 2, 16, 0x7F),
    ] {
        let sign = 1 << (8 * dtype.size() - 1);
        let value = |code: u16| {
            let fraction = f64::from(code % (1 << mantissa)) / f64::from(1 << mantissa);
            match i32::from(code >> mantissa) {
                0 => fraction * 2f64.powi(1 - bias),
                exponent => (1.0 + fraction) * 2f64.powi(exponent - bias),
            }
        };
        for code in 1..=largest {
            let exact = value(code) as f32;
            assert_eq!(
                (widened(dtype, code), widened(dtype, sign | code)),
                (exact, -exact)
            );
            assert_eq!(
                (narrowed(dtype, exact), narrowed(dtype, -exact)),
                (code, sign | code)
            );
            let tie = ((value(code - 1) + value(code)) / 2.0) as f32;
            assert_eq!(
                narrowed(dtype, tie.next_down()),
                code - 1,
                "{dtype} below {tie}"
            );
            assert_eq!(narrowed(dtype, tie), code & !1, "{dtype} at {tie}");
            assert_eq!(narrowed(dtype, tie.next_up()), code, "{dtype} above {tie}");
        }
    }
}

#[test]
fn each_format_has_its_own_edges() {
    let inputs = [f32::MAX, f32::INFINITY, f32::NEG_INFINITY, -0.0, -1e-44];
    for (dtype, codes) in [
        (Float16, [0x7C00, 0x7C00, 0xFC00, 0x8000, 0x8000]),
        (BFloat16, [0x7F80, 0x7F80, 0xFF80, 0x8000, 0x8000]),
        (Float8E4M3Fn, [0x7E, 0x7E, 0xFE, 0x80, 0x80]),
        (Float8E4M3Fnuz, [0x80, 0x80, 0x80, 0, 0]),
        (Float8E5M2, [0x7C, 0x7C, 0xFC, 0x80, 0x80]),
        (Float8E5M2Fnuz, [0x80, 0x80, 0x80, 0, 0]),
        (Float8E8M0Fnu, [0xFF, 0xFF, 0xFF, 0, 0]),
    ] {
        assert_eq!(inputs.map(|value| narrowed(dtype, value)), codes, "{dtype}");
        for nan in [0x7F80_0001, 0x7FC0_0000, 0xFFFF_FFFF] {
            assert!(
                widened(dtype, narrowed(dtype, f32::from_bits(nan))).is_nan(),
                "{dtype}"
            );
        }
    }
    assert_eq!(widened(Float8E5M2, 0xFC), f32::NEG_INFINITY);
    assert_eq!(
        [1.0, 1.49, 1.5, 3.0, -4.0].map(|x| narrowed(Float8E8M0Fnu, x)),
        [127, 127, 128, 129, 129]
    );
    let around_the_first_tie = [0x40_0001, 0x5F_FFFF, 0x60_0000].map(f32::from_bits);
    assert_eq!(
        around_the_first_tie.map(|x| narrowed(Float8E8M0Fnu, x)),
        [0, 0, 1]
    );
    assert_eq!(f64::from(widened(Float8E8M0Fnu, 0)), 2f64.powi(-127));
}

#[test]
fn float64_rounds_once() {
    let just_above_a_tie = 1.0 + 2f64.powi(-8) + 2f64.powi(-40);
    assert_eq!(
        scalar(Float64, &just_above_a_tie.to_ne_bytes(), BFloat16),
        0x3F81u16.to_ne_bytes()
    );
}

#[test]
fn floats_saturate_to_integers_but_wrap_to_uint8() {
    let src = [-1.9, 300.7, f32::NAN, f32::INFINITY, f32::NEG_INFINITY]
        .map(f32::to_ne_bytes)
        .concat();
    assert_eq!(
        scalar(Float32, &src, Int8),
        [-1, 127, 0, 127, -128].map(i8::cast_unsigned)
    );
    assert_eq!(
        scalar(Float32, &src, UInt16),
        [0, 300, 0, 65535, 0].map(u16::to_ne_bytes).concat()
    );
    assert_eq!(scalar(Float32, &src, UInt8), [255, 44, 0, 255, 0]);
}

#[test]
fn complex_and_bool_follow_torch() {
    let floats = |values: &[f32]| {
        values
            .iter()
            .flat_map(|x| x.to_ne_bytes())
            .collect::<Vec<_>>()
    };
    let complex = floats(&[0.0, 2.0, -0.0, 0.0, 3.0, 4.0]);
    assert_eq!(scalar(Complex64, &complex, Bool), [1, 0, 1]);
    assert_eq!(scalar(Complex64, &complex, Int8), [0, 0, 3]);
    assert_eq!(
        scalar(
            Complex32,
            &scalar(Complex64, &complex, Complex32),
            Complex64
        ),
        complex
    );
    assert_eq!(
        scalar(Bool, &[0, 7], Complex64),
        floats(&[0.0, 0.0, 1.0, 0.0])
    );
    assert_eq!(
        scalar(Float32, &floats(&[f32::NAN, -0.0, 1e-45]), Bool),
        [1, 0, 1]
    );
}

#[test]
fn impossible_casts_are_errors() {
    assert_eq!(
        cast(QInt8, &[1], Int8, &mut [0]),
        Err(CastError::Unsupported {
            from: QInt8,
            to: Int8
        })
    );
    assert!(matches!(
        cast(Float32, &[0; 5], Int8, &mut [0]),
        Err(CastError::Length { .. })
    ));
    assert!(matches!(
        cast(Float32, &[0; 4], Int8, &mut [0; 2]),
        Err(CastError::Length { .. })
    ));
    assert_eq!(scalar(Bits8, &[9], Bits8), [9]);
}
