//! Buckets, web servers and the Hub.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorkeep_formats::extents_of;
use tensorkeep_remote::{Access, AskForKeys, Bucket, Cloud, Keys, Options};
use tensorkeep_store::{self as store, distant};

use super::error::{detached, to_python};
use super::view::TensorView;

/// In the dict's order, since a later entry wins.
pub(super) fn options_of(dict: &Bound<'_, PyDict>) -> PyResult<Options> {
    dict.items().extract()
}

pub(super) fn bucket(
    scheme: &str,
    name: &str,
    options: Options,
    credentials: Option<Py<PyAny>>,
    may_be_anonymous: bool,
) -> PyResult<store::Location> {
    let cloud = Cloud::of_scheme(scheme)
        .ok_or_else(|| PyValueError::new_err(format!("{scheme:?} names no cloud")))?;
    let access = Access {
        options,
        keys: credentials.map(asking),
        may_be_anonymous,
    };
    let bucket = Bucket::new(cloud, name, access).map_err(to_python)?;
    Ok(store::Location::new(Arc::new(bucket), ""))
}

fn asking(credentials: Py<PyAny>) -> AskForKeys {
    Box::new(move || {
        let asked = Python::try_attach(|py| credentials.call0(py)?.extract(py));
        let (id, secret, token) = asked
            .ok_or(store::ErrorKind::Interrupted)?
            .map_err(|error: PyErr| std::io::Error::other(error))?;
        Ok(Keys { id, secret, token })
    })
}

/// While it is entered, the views of each list are downloaded ahead of their use.
#[pyclass(module = "tensorkeep._native")]
struct ReadAhead(Vec<distant::ReadAhead>);

#[pymethods]
impl ReadAhead {
    #[new]
    #[pyo3(signature = (*series))]
    fn new(py: Python<'_>, series: Vec<Vec<Bound<'_, TensorView>>>) -> PyResult<Self> {
        let start = |views: &Vec<Bound<'_, TensorView>>| {
            let tensors = views.iter().map(|view| &view.get().0.tensor);
            let distant: Vec<_> = tensors.filter(|t| t.storage().is_distant()).collect();
            let count = series.len();
            detached(py, || {
                distant::ReadAhead::overall(extents_of(&distant)?.concat(), count)
            })
        };
        series.iter().map(start).collect::<PyResult<_>>().map(Self)
    }

    fn __enter__(&self) {}

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyAny>) {
        self.0.clear();
    }
}

/// This process's requests, retries, bytes received and bytes sent.
#[pyfunction]
fn remote_counts() -> (u64, u64, u64, u64) {
    let traffic = tensorkeep_remote::traffic();
    (
        traffic.requests,
        traffic.retries,
        traffic.bytes_received,
        traffic.bytes_sent,
    )
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ReadAhead>()?;
    module.add_function(wrap_pyfunction!(remote_counts, module)?)
}
