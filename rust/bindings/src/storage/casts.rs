//! Conversion between dtypes.

use pyo3::exceptions::{PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use tensorkeep_kernels::{CastError, DType, parallel};

use super::contents::{StorageBytes, bulk};
use super::exchange::as_storage;
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error};
use crate::device::StorageDevice;
use crate::dtype;

impl Storage {
    fn check_castable(&self, to: DType) -> PyResult<()> {
        let from = self.dtype;
        if from == to || (from.is_castable() && to.is_castable()) {
            return Ok(());
        }
        Err(PyNotImplementedError::new_err(
            CastError::Unsupported { from, to }.to_string(),
        ))
    }

    pub(super) fn converted<'py>(
        &self,
        py: Python<'py>,
        to: DType,
    ) -> PyResult<Bound<'py, TypedStorage>> {
        self.check_castable(to)?;
        let source = self.block.contents();
        let count = source.len() / self.dtype.size();
        let len = count
            .checked_mul(to.size())
            .filter(|len| isize::try_from(*len).is_ok());
        let len =
            len.ok_or_else(|| error::memory(py, "the result's size does not fit in 64 bits"))?;
        let contents = if source.place() == StorageDevice::Meta {
            StorageBytes::zeroed(py, len, StorageDevice::Meta)?
        } else {
            let (place, source) = (source.place(), source.values(py)?);
            StorageBytes::filled(py, len, |out| {
                let cast = if out.is_fresh() {
                    parallel::cast_to_fresh
                } else {
                    parallel::cast
                };
                cast(
                    self.dtype,
                    &source.as_slice()[..count * self.dtype.size()],
                    to,
                    out,
                )
            })?
            .delivered_to(py, place)?
        };
        TypedStorage::wrap(&UntypedStorage::create(py, contents)?, to)
    }

    fn convert_into(&self, to: DType, out: &Bound<'_, PyAny>) -> PyResult<()> {
        self.check_castable(to)?;
        let py = out.py();
        let target = match out.cast::<Storage>() {
            Ok(storage) => storage.clone(),
            Err(_) => as_storage(out)?.into_super(),
        };
        let Storage { block, dtype } = target.get();
        if *dtype != to && !out.is_instance_of::<UntypedStorage>() {
            return Err(PyTypeError::new_err(format!(
                "out has dtype {dtype}, not {to}"
            )));
        }
        block.write(py, |bytes| {
            let mut source = self.block.contents().values(py)?;
            let count = source.len() / self.dtype.size();
            if count.checked_mul(to.size()) != Some(bytes.len()) {
                return Err(PyValueError::new_err(format!(
                    "out has {} bytes, which are not {count} elements of {to}",
                    bytes.len()
                )));
            }
            if source.overlaps(&block.contents().buffer) {
                source = StorageBytes::copy_of(py, source.as_slice())?.buffer;
            }
            let source = &source.as_slice()[..count * self.dtype.size()];
            bulk(py, bytes.len(), || {
                parallel::cast(self.dtype, source, to, bytes)
            })?
            .map_err(error::runtime)
        })
    }
}

#[pymethods]
impl Storage {
    /// The values as `dtype`: in a new `TypedStorage`, or in `out`, which is then returned.
    #[pyo3(name = "cast", signature = (dtype, *, out=None))]
    fn convert<'py>(
        &self,
        dtype: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let to = dtype::from_python(dtype)?;
        match out {
            Some(out) => self.convert_into(to, &out).map(|()| out),
            None => Ok(self.converted(dtype.py(), to)?.into_any()),
        }
    }
}

macro_rules! cast_methods {
    ($($method:ident: $dtype:ident,)*) => {
        #[pymethods]
        impl Storage {
            $(
                /// A copy, cast to the dtype that the method is named after.
                fn $method<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, TypedStorage>> {
                    self.converted(py, DType::$dtype)
                }
            )*
        }
    };
}

cast_methods! {
    double: Float64,
    float: Float32,
    half: Float16,
    bfloat16: BFloat16,
    long: Int64,
    int: Int32,
    short: Int16,
    char: Int8,
    byte: UInt8,
    bool: Bool,
    complex_double: Complex128,
    complex_float: Complex64,
    float8_e5m2: Float8E5M2,
    float8_e4m3fn: Float8E4M3Fn,
    float8_e5m2fnuz: Float8E5M2Fnuz,
    float8_e4m3fnuz: Float8E4M3Fnuz,
}
