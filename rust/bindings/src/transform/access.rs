//! The `key` and `registry` of a reading call.

use std::io::Read;
use std::sync::Arc;

use pyo3::prelude::*;
use tensorkeep_formats::source::Span;
use tensorkeep_formats::tk::delta::BaseChoice;
use tensorkeep_formats::{self as formats, Registry, Result, StreamTransform};
use tensorkeep_transform::{Key, Pipeline};

use super::extension::{EncodedBytes, PythonReader};
use super::{Chain, raise};
use crate::checkpoint::Location;
use crate::checkpoint::file_object::attached;
use crate::python_names as python;

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct Access(pub formats::Access);

#[pymethods]
impl Access {
    /// Without a `resolver`, the built-in transforms are known and Python is never called.
    #[new]
    fn new(key: Option<&[u8]>, resolver: Option<Py<PyAny>>) -> PyResult<Self> {
        let mut access = formats::Access::new(key.map(Key::new).transpose().map_err(raise)?);
        if let Some(resolver) = resolver {
            access.registry = Arc::new(Resolver(resolver));
        }
        Ok(Self(access))
    }

    /// The same, with a delta's base at `base`. With `None` it is not opened at all.
    fn with_base(&self, base: Option<&Location>) -> Self {
        let mut access = self.0.clone();
        access.base = base.map_or(BaseChoice::Unopened, |base| BaseChoice::At(base.0.clone()));
        Self(access)
    }
}

/// A `tensorkeep._transforms.resolver.Resolver`.
struct Resolver(Py<PyAny>);

impl Registry for Resolver {
    fn pipeline(&self, descriptors: &[String]) -> Result<Pipeline> {
        attached(|py| {
            let chain =
                python::resolver::PIPELINE.call(self.0.bind(py), (descriptors.to_vec(),))?;
            Ok(chain.cast::<Chain>()?.get().0.clone())
        })
    }

    fn stream(&self, descriptor: &str) -> Result<StreamTransform> {
        attached(|py| {
            let found = python::resolver::STREAM.call(self.0.bind(py), (descriptor,))?;
            if found.is_none() {
                return Ok(StreamTransform::Zstd);
            }
            if let Ok(chain) = found.cast::<Chain>() {
                return Ok(StreamTransform::Chunked(chain.get().0.clone()));
            }
            let open = found.unbind();
            Ok(StreamTransform::Other(Arc::new(move |encoded: &Span| {
                let read = attached(|py| open.call1(py, (EncodedBytes(encoded.clone()),)))?;
                Ok(Box::new(PythonReader(read)) as Box<dyn Read>)
            })))
        })
    }
}
