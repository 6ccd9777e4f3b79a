//! Dtypes, SIMD casts and the thread pool.
//!
//! Kernels take byte slices of any alignment, in the machine's byte order, and run on the calling
//! thread. [`parallel`] spreads the same kernels over the [`pool`].
//!
//! ```
//! use tensorkeep_kernels::{DType, cast};
//!
//! let mut half = [0; 2];
//! cast(DType::Float32, &1.5f32.to_ne_bytes(), DType::Float16, &mut half).unwrap();
//! assert_eq!(u16::from_ne_bytes(half), 0x3E00);
//! ```

mod batch;
mod cast;
pub mod changes;
mod cpu;
mod crc32;
mod dtype;
pub mod entropy;
mod environment;
mod float_mode;
mod in_place;
pub mod interrupt;
pub mod parallel;
pub mod planes;
pub mod pool;
mod simd;
mod small_float;
mod stores;
mod strided;

pub use batch::copy_all;
pub use cast::{CastError, cast};
pub use crc32::crc32;
pub use dtype::DType;
pub use environment::{EnvironmentError, check_environment};
pub use in_place::{byteswap, conjugate, negate};
pub use interrupt::Interrupted;
pub use simd::Kernels;
pub use strided::copy_strided;
