//! A pickle interpreter that executes nothing, and a writer.
