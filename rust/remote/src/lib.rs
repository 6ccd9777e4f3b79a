//! Buckets, web servers and the Hugging Face Hub as stores, on the `object_store` crate.
//!
//! That crate signs, retries and uploads in parts. This one pins a file's ranges to one version,
//! keeps secrets out of messages and redirects, and makes it all work across forks and interrupts.

#![forbid(unsafe_code)]

mod bucket;
mod client;
mod clouds;
mod credentials;
mod download;
mod fault;
mod runtime;
mod settings;
mod traffic;
mod transport;
mod upload;
mod web;

pub use bucket::Bucket;
pub use clouds::{Access, Cloud};
pub use credentials::{AskForKeys, Keys};

pub use settings::Options;
pub use traffic::{Traffic, traffic};
pub use web::{Hub, Repo, Web};
