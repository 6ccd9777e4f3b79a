//! `LazyTensor.shape`, which programs ask of every tensor in a file.

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::checkpoint::view::TensorView;
use crate::once::intern;
use crate::python_names::lazy_tensor::{LOADER, SHAPE_FOR, VIEW};

#[pymethods]
impl TensorView {
    /// Answers with a tuple. It leaves torch's cases to Python: a `torch.Size`, and a call from a
    /// module that is loading its state.
    #[staticmethod]
    fn _shape_of_lazy<'py>(lazy: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, caller) = (lazy.py(), calling_frame(lazy.py()));
        let function = caller.as_ref().map(function_name).transpose()?;
        let framework = slot(lazy, LOADER.name(py))?.getattr(intern!(py, "framework"))?;
        let is = |text: &Bound<'_, PyAny>, expected| {
            text.cast::<PyString>().is_ok_and(|it| it == expected)
        };
        if is(&framework, "torch") || function.is_some_and(|it| is(&it, "_load_from_state_dict")) {
            return SHAPE_FOR.call(lazy, (caller,));
        }
        let view = slot(lazy, VIEW.name(py))?;
        let shape = view.cast::<TensorView>()?.get().0.tensor.layout().shape();
        PyTuple::new(py, shape).map(Bound::into_any)
    }
}

fn calling_frame(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    // SAFETY: this thread has the GIL, and the result is null or a borrowed reference.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) }
}

fn function_name<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let code = frame.getattr(intern!(frame.py(), "f_code"))?;
    code.getattr(intern!(frame.py(), "co_name"))
}

/// `object.__getattribute__`, which is quicker than a lookup in a class with a `__getattr__`.
fn slot<'py>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: both objects are alive, and the result is null or a new reference.
    unsafe {
        let found = ffi::PyObject_GenericGetAttr(object.as_ptr(), name.as_ptr());
        Bound::from_owned_ptr_or_err(object.py(), found)
    }
}
