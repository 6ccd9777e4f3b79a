//! Memory that other processes can map.
//!
//! A [`Segment`] is one shared file, mapped whole: [`Segment::new`] makes a sealed one with its
//! memory reserved, [`Segment::fd`] gives the descriptor to send, and [`Segment::from_fd`] maps it
//! on the other side. A [`Region`] is a part of a segment; small regions are pooled.

mod headroom;
mod named;
mod region;
mod reserve;
mod segment;

pub use named::remove_abandoned;
pub use region::{Region, release_pool};
pub use reserve::{Draft, Part};
pub use segment::{Access, Segment, SegmentId};
