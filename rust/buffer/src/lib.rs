//! One buffer type over heap, huge pages, mapped files and foreign memory.
