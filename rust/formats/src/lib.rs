//! Checkpoint formats, byte sources and atomic files.
