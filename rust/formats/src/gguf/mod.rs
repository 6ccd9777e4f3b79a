//! GGUF, llama.cpp's format: typed metadata, a table of tensors, and their aligned data.

mod header;
mod input;
pub(crate) mod quantized;
mod reader;
mod split;
mod types;

pub(crate) use reader::{matches, read};
pub(crate) use split::starts_model;
