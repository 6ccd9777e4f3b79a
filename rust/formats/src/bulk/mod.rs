//! Loading, verifying and comparing tensors, whatever format they come from.

mod compare;
mod load;
mod parts;
mod verify;

pub use compare::{Difference, compare};
pub use load::{Request, load, map, read_into};
pub use parts::{ReadPart, read_in_parts};
pub use verify::{Verdict, verify, verify_tensors};
