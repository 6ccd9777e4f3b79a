//! Zips and tars around checkpoints. Each opens as a dict of its members by name.

mod checked;
mod member;
mod reader;
mod tar;

pub(crate) use self::tar::TarListing;
pub(crate) use member::Member;
pub(crate) use reader::{Nesting, read_tar, read_zip};
