//! Python numbers to elements and back, by torch's rules.

use pyo3::exceptions::{PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyList, PySequence, PyString};
use pyo3::{IntoPyObjectExt, ffi};
use tensorkeep_kernels::{DType, cast};

use super::error;

const DEEPEST_NESTING: usize = 128;

/// Whether a number comes from a constructor's sequence or an assignment: torch's checks differ.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Construct,
    Assign,
}

enum Number {
    Integer(i128),
    Real(f64),
    Complex(f64, f64),
}

/// The dtype through which elements are read and written: quantized ones as their integers.
pub fn numeric(dtype: DType) -> PyResult<DType> {
    match dtype {
        DType::QInt8 => Ok(DType::Int8),
        DType::QInt32 => Ok(DType::Int32),
        _ if dtype.is_quantized() => Ok(DType::UInt8),
        _ if dtype.is_castable() => Ok(dtype),
        _ => Err(PyNotImplementedError::new_err(format!(
            "elements of {dtype} are not numbers; use untyped()"
        ))),
    }
}

/// An integer of at most 64 bits, with torch's exception for a longer one.
pub fn int64(value: &Bound<'_, PyAny>) -> PyResult<i64> {
    value
        .extract()
        .map_err(|_| PyValueError::new_err("the integer does not fit in 64 bits"))
}

/// Whether `value` is a Python or NumPy integer, and not a bool.
pub fn is_integer(value: &Bound<'_, PyAny>) -> bool {
    if value.is_instance_of::<PyInt>() {
        return !value.is_instance_of::<PyBool>();
    }
    value.hasattr("__index__").unwrap_or(false) && !value.hasattr("__len__").unwrap_or(true)
}

/// The bytes in `count` elements of `dtype`.
pub fn byte_len(count: &Bound<'_, PyAny>, dtype: DType) -> PyResult<usize> {
    let count = int64(count)?;
    let len = count
        .checked_mul(dtype.size() as i64)
        .ok_or_else(|| PyValueError::new_err("the size does not fit in 64 bits"))?;
    usize::try_from(len)
        .map_err(|_| error::runtime(format!("a size cannot be negative, but is {count}")))
}

fn number(value: &Bound<'_, PyAny>, dtype: DType, usage: Use) -> PyResult<Number> {
    if let Ok(real) = value.cast::<PyFloat>() {
        Ok(Number::Real(real.value()))
    } else if value.is_instance_of::<PyInt>() || is_integer(value) {
        match (usage, dtype) {
            (Use::Construct, DType::UInt64) => Ok(Number::Integer(value.extract::<u64>()?.into())),
            (Use::Construct, _) if !dtype.is_integer() => Ok(Number::Real(value.extract()?)),
            (_, DType::UInt64) if value.extract::<u64>().is_ok() => {
                Ok(Number::Integer(value.extract::<u64>()?.into()))
            }
            _ => Ok(Number::Integer(int64(value)?.into())),
        }
    } else if let Ok(complex) = value.cast::<PyComplex>() {
        if usage == Use::Construct && !dtype.is_complex() && dtype != DType::Bool {
            return Err(PyTypeError::new_err(format!(
                "{dtype} cannot hold a complex number"
            )));
        }
        Ok(Number::Complex(complex.real(), complex.imag()))
    } else if value.hasattr("dtype")? && value.hasattr("item")? {
        let item = value.call_method0("item")?;
        if item.hasattr("item")? {
            Ok(Number::Real(item.extract()?))
        } else {
            number(&item, dtype, usage)
        }
    } else {
        Ok(Number::Real(value.extract()?))
    }
}

/// Whether torch would store `number` in `dtype` rather than report an overflow.
fn fits(number: &Number, dtype: DType, usage: Use) -> bool {
    let (real, imaginary) = match *number {
        Number::Integer(integer) => (integer as f64, 0.0),
        Number::Real(real) => (real, 0.0),
        Number::Complex(real, imaginary) => (real, imaginary),
    };
    if imaginary != 0.0 && !dtype.is_complex() {
        return dtype == DType::Bool;
    }
    if !dtype.is_integer() {
        let overflows = |part: f64| part.is_finite() && part.abs() > f64::from(f32::MAX);
        return usage == Use::Construct
            || dtype.component() != DType::Float32
            || !(overflows(real) || overflows(imaginary));
    }
    let signed = dtype.is_signed_integer();
    let max = (1i128 << (8 * dtype.size() - usize::from(signed))) - 1;
    let min = if signed { -max - 1 } else { 0 };
    match *number {
        // Negative integers wrap into unsigned types.
        Number::Integer(integer) => (min.min(-max)..=max).contains(&integer),
        _ => real >= min as f64 && real <= max as f64 && real as i128 <= max,
    }
}

/// Appends `value` to `out` as one element.
pub fn encode(
    value: &Bound<'_, PyAny>,
    dtype: DType,
    usage: Use,
    out: &mut Vec<u8>,
) -> PyResult<()> {
    let dtype = numeric(dtype)?;
    let number = number(value, dtype, usage)?;
    if !fits(&number, dtype, usage) {
        return Err(error::runtime(format!(
            "{value} cannot be converted to {dtype} without overflow"
        )));
    }
    out.try_reserve(dtype.size())
        .map_err(|cause| error::memory(value.py(), cause))?;
    let start = out.len();
    out.resize(start + dtype.size(), 0);
    let element = &mut out[start..];
    match number {
        Number::Integer(integer) => cast(
            DType::Int64,
            &(integer as i64).to_ne_bytes(),
            dtype,
            element,
        ),
        Number::Real(real) => cast(DType::Float64, &real.to_ne_bytes(), dtype, element),
        Number::Complex(real, imaginary) => cast(
            DType::Complex128,
            [real, imaginary].map(f64::to_ne_bytes).as_flattened(),
            dtype,
            element,
        ),
    }
    .map_err(error::runtime)
}

/// The elements of a sequence, which may be nested if it is rectangular.
pub fn encode_sequence(sequence: &Bound<'_, PySequence>, dtype: DType) -> PyResult<Vec<u8>> {
    if sequence.is_instance_of::<PyString>() || sequence.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err(
            "expected a sequence of numbers; from_buffer() takes bytes",
        ));
    }
    let mut shape = Vec::new();
    let mut first = Some(sequence.clone().into_any());
    while let Some(level) = first.take().filter(is_nested) {
        if shape.len() == DEEPEST_NESTING {
            return Err(PyValueError::new_err(
                "the sequence has too many dimensions",
            ));
        }
        shape.push(level.len()?);
        first = level.try_iter()?.next().transpose()?;
    }
    let mut out = Vec::new();
    let len = shape
        .iter()
        .fold(dtype.size(), |len, extent| len.saturating_mul(*extent));
    out.try_reserve(len)
        .map_err(|cause| error::memory(sequence.py(), cause))?;
    flatten(sequence, &shape, dtype, &mut out)?;
    Ok(out)
}

fn is_nested(value: &Bound<'_, PyAny>) -> bool {
    // SAFETY: `value` is a live object.
    let indexable = unsafe { ffi::PySequence_Check(value.as_ptr()) } != 0;
    indexable && value.len().is_ok()
}

fn flatten(
    value: &Bound<'_, PyAny>,
    shape: &[usize],
    dtype: DType,
    out: &mut Vec<u8>,
) -> PyResult<()> {
    let Some((&extent, inner)) = shape.split_first() else {
        return encode(value, dtype, Use::Construct, out);
    };
    if value.len()? != extent {
        return Err(PyValueError::new_err(format!(
            "expected a sequence of length {extent}, not {}",
            value.len()?
        )));
    }
    value.try_iter()?.try_for_each(|item| {
        value.py().check_signals()?;
        flatten(&item?, inner, dtype, out)
    })
}

/// Passes each whole element of `bytes` to `take` as a Python number.
fn decode<'py>(
    py: Python<'py>,
    bytes: &[u8],
    dtype: DType,
    mut take: impl FnMut(Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<()> {
    const BATCH: usize = 256;
    let dtype = numeric(dtype)?;
    let wide = match dtype {
        DType::UInt64 => dtype,
        _ if dtype.is_complex() => DType::Complex128,
        _ if dtype.is_float() => DType::Float64,
        _ => DType::Int64,
    };
    let mut scratch = [0; BATCH * 16];
    for batch in bytes[..bytes.len() - bytes.len() % dtype.size()].chunks(BATCH * dtype.size()) {
        py.check_signals()?;
        let widened = &mut scratch[..batch.len() / dtype.size() * wide.size()];
        cast(dtype, batch, wide, widened).map_err(error::runtime)?;
        for words in widened.as_chunks::<8>().0.chunks(wide.size() / 8) {
            let word = words[0];
            // SAFETY: each call returns a new reference, or null with an exception set. PyO3's own
            // constructors would panic when memory runs out.
            take(unsafe {
                Bound::from_owned_ptr_or_err(
                    py,
                    match wide {
                        DType::Float64 => ffi::PyFloat_FromDouble(f64::from_ne_bytes(word)),
                        DType::Complex128 => ffi::PyComplex_FromDoubles(
                            f64::from_ne_bytes(word),
                            f64::from_ne_bytes(words[1]),
                        ),
                        DType::UInt64 => ffi::PyLong_FromUnsignedLongLong(u64::from_ne_bytes(word)),
                        _ if dtype == DType::Bool => ffi::PyBool_FromLong((word != [0; 8]).into()),
                        _ => ffi::PyLong_FromLongLong(i64::from_ne_bytes(word)),
                    },
                )
            }?)?;
        }
    }
    Ok(())
}

/// The element at `index`, if `bytes` holds one there.
pub fn item<'py>(
    py: Python<'py>,
    bytes: &[u8],
    dtype: DType,
    index: usize,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let mut item = None;
    decode(
        py,
        bytes
            .chunks_exact(dtype.size())
            .nth(index)
            .unwrap_or_default(),
        dtype,
        |value| {
            item = Some(value);
            Ok(())
        },
    )?;
    Ok(item)
}

pub fn list<'py>(py: Python<'py>, bytes: &[u8], dtype: DType) -> PyResult<Bound<'py, PyAny>> {
    let list = PyList::empty(py);
    decode(py, bytes, dtype, |value| list.append(value))?;
    list.into_bound_py_any(py)
}
