//! Loading, verifying, comparing and describing tensors, whatever format they come from.

mod compare;
mod distance;
mod finite;
mod histogram;
mod load;
mod numbers;
mod parts;
mod scan;
mod statistics;
mod ties;
mod verify;

pub use compare::{compare, measure_change};
pub use distance::{Difference, Tolerance};
pub use finite::NonFinite;
pub use histogram::Histogram;
pub use load::{Request, load, map, read_into};
pub use parts::{ReadPart, read_in_parts};
pub use statistics::{Moments, Statistics, statistics};
pub use ties::first_of_ties;
pub use verify::{Verdict, verify, verify_finite, verify_tensors};
