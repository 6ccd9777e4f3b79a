//! The kernels alone: each instruction set in cache, and all threads against memory.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tensorkeep_kernels::DType::{self, BFloat16, Float8E4M3Fn, Float8E5M2, Float16, Float32};
use tensorkeep_kernels::entropy::{Model, count};
use tensorkeep_kernels::{Interrupted, Kernels, cast, copy_strided, parallel, pool};

const IN_CACHE: usize = 8 << 10;
const IN_MEMORY: usize = 64 << 20;

const CASTS: [(DType, DType); 8] = [
    (Float32, BFloat16),
    (Float32, Float16),
    (Float32, Float8E4M3Fn),
    (Float32, Float8E5M2),
    (BFloat16, Float32),
    (Float16, Float32),
    (Float8E4M3Fn, Float32),
    (BFloat16, Float16),
];

/// `count` values between -1 and 1, in no order that a branch predictor could learn.
fn weights(dtype: DType, count: usize) -> Vec<u8> {
    let scrambled = |i: u32| i.wrapping_mul(i).wrapping_mul(0x9E37_79B1).cast_signed();
    let floats: Vec<_> = (0..count as u32)
        .map(|i| (scrambled(i) as f32 / i32::MAX as f32).to_ne_bytes())
        .collect();
    let mut data = vec![0; count * dtype.size()];
    cast(Float32, floats.as_flattened(), dtype, &mut data).unwrap();
    data
}

fn casts_in_cache(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cast");
    group.throughput(Throughput::Elements(IN_CACHE as u64));
    for (from, to) in CASTS {
        let (src, mut dst) = (weights(from, IN_CACHE), weights(to, IN_CACHE));
        for kernels in Kernels::available() {
            group.bench_function(format!("{from}-{to}/{}", kernels.name()), |bencher| {
                bencher.iter(|| kernels.cast(from, black_box(&src), to, &mut dst).unwrap());
            });
        }
    }
}

/// Throughput counts the bytes read and the bytes written. The destination is already touched.
fn all_threads(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("parallel");
    let (mut data, mut dst) = (weights(Float32, IN_MEMORY), vec![1; 4 * IN_MEMORY]);
    for (from, to) in CASTS {
        let dst = &mut dst[..IN_MEMORY * to.size()];
        let mut src = vec![0; IN_MEMORY * from.size()];
        parallel::cast(Float32, &data, from, &mut src).unwrap();
        group.throughput(Throughput::Bytes((src.len() + dst.len()) as u64));
        group.bench_function(format!("{from}-{to}"), |bencher| {
            bencher.iter(|| parallel::cast(from, &src, to, dst).unwrap());
        });
    }
    group.throughput(Throughput::Bytes(2 * data.len() as u64));
    group.bench_function("copy", |bencher| {
        bencher.iter(|| parallel::copy(&data, &mut dst).unwrap())
    });
    group.bench_function("byteswap", |bencher| {
        bencher.iter(|| parallel::byteswap(&mut data, 4).unwrap())
    });
    group.throughput(Throughput::Bytes(dst.len() as u64));
    group.bench_function("fill", |bencher| {
        bencher.iter(|| parallel::fill(&mut dst, &[1, 2, 3, 4]).unwrap())
    });
}

fn transposes(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("transpose");
    for (dtype, side) in [(BFloat16, 2048), (Float32, 2048), (Float32, 2000)] {
        let src = weights(dtype, side * side);
        let mut dst = src.clone();
        group.throughput(Throughput::Bytes(2 * src.len() as u64));
        group.bench_function(format!("{dtype}/{side}"), |bencher| {
            bencher.iter(|| {
                copy_strided(
                    &[side, side],
                    dtype.size(),
                    &src,
                    &[1, side],
                    &mut dst,
                    &[side, 1],
                )
            });
        });
    }
}

fn checksums(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("crc32");
    let block = weights(Float32, 64 << 10);
    group.throughput(Throughput::Bytes(block.len() as u64));
    group.bench_function("ours", |bencher| {
        bencher.iter(|| tensorkeep_kernels::crc32(black_box(&block)))
    });
    group.bench_function("crc32fast", |bencher| {
        bencher.iter(|| crc32fast::hash(black_box(&block)))
    });
}

/// One chunk's exponents, with about five bits of entropy each.
fn entropy_coder(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("entropy");
    let elements = weights(BFloat16, 256 << 10);
    let exponent = |element: &[u8; 2]| (u16::from_ne_bytes(*element) >> 4) as u8;
    let mut symbols: Vec<u8> = elements.as_chunks().0.iter().map(exponent).collect();
    let (model, mut code) = (Model::fit(&count(&symbols)).unwrap(), symbols.clone());
    group.throughput(Throughput::Elements(symbols.len() as u64));
    for kernels in Kernels::available() {
        group.bench_function(format!("encode/{}", kernels.name()), |bencher| {
            bencher.iter(|| kernels.entropy_encode(&model, &symbols, &mut code));
        });
        let len = kernels.entropy_encode(&model, &symbols, &mut code).unwrap();
        group.bench_function(format!("decode/{}", kernels.name()), |bencher| {
            bencher.iter(|| kernels.entropy_decode(&model, &code[..len], &mut symbols, &elements));
        });
    }
}

fn pool_overhead(criterion: &mut Criterion) {
    let work = |item: usize| {
        black_box(item);
        Ok::<_, Interrupted>(())
    };
    criterion.bench_function("pool/16 empty items", |bencher| {
        bencher.iter(|| pool::try_for_each(0..16, work).unwrap());
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .nresamples(10_000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = casts_in_cache, all_threads, transposes, checksums, entropy_coder, pool_overhead
}
criterion_main!(benches);
