//! The environment variables that override the choice of threads and of SIMD.

use std::env;

use crate::Kernels;
use crate::pool::MAX_THREADS;

/// An environment variable holds a value that cannot be followed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable} is {found:?}, but must be {expected}")]
pub struct EnvironmentError {
    variable: &'static str,
    found: String,
    expected: String,
}

/// Reports a bad `TENSORKEEP_NUM_THREADS` or `TENSORKEEP_SIMD`, which the kernels would ignore.
pub fn check_environment() -> Result<(), EnvironmentError> {
    requested_threads()?;
    requested_kernels()?;
    Ok(())
}

pub(crate) fn requested_threads() -> Result<Option<usize>, EnvironmentError> {
    read(
        "TENSORKEEP_NUM_THREADS",
        |text| {
            text.parse()
                .ok()
                .filter(|count| (1..=MAX_THREADS).contains(count))
        },
        || format!("a whole number from 1 to {MAX_THREADS}"),
    )
}

pub(crate) fn requested_kernels() -> Result<Option<&'static Kernels>, EnvironmentError> {
    read(
        "TENSORKEEP_SIMD",
        |text| Kernels::available().find(|kernels| kernels.name().eq_ignore_ascii_case(text)),
        || {
            let names: Vec<_> = Kernels::available().map(Kernels::name).collect();
            format!("one that this CPU supports: {}", names.join(", "))
        },
    )
}

/// An empty variable counts as unset.
fn read<T>(
    variable: &'static str,
    parse: impl FnOnce(&str) -> Option<T>,
    expected: impl FnOnce() -> String,
) -> Result<Option<T>, EnvironmentError> {
    let value = env::var_os(variable).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text).map(Some).ok_or_else(|| EnvironmentError {
            variable,
            found: text.to_owned(),
            expected: expected(),
        }),
    }
}
