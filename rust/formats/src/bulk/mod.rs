//! Loading, verifying and comparing tensors, whatever format they come from.

mod compare;
mod load;
mod verify;

pub use compare::{Difference, compare};
pub use load::{Request, load, map, read_into};
pub use verify::{Verdict, verify};
