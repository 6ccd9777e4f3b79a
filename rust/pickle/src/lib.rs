//! A pickle interpreter that executes nothing, and a writer.
//!
//! Both work on a [`Graph`], in which a call that the pickle asks for is only a record of that call.

#![forbid(unsafe_code)]

mod dropped;
mod error;
mod graph;
mod input;
mod limits;
mod opcode;
mod reader;
mod stack;
mod text;
mod writer;

pub use error::{Error, ErrorKind};
pub use graph::{Construction, Global, Graph, Id, Items, Node, Object};
pub use limits::check_limits;
pub use reader::{read, read_growing};
pub use stack::check_stack;
pub use writer::{write, write_with_copies};

/// How deep values may nest. Python 3.11 cannot pickle half as deep.
pub const MAX_DEPTH: usize = 1000;
