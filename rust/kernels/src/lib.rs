//! Dtypes, SIMD casts and the thread pool.
