"""Reading and writing checkpoints. Bytes are parsed in Rust; this side knows the frameworks."""
