//! Python objects that are looked up once.
//!
//! PyO3's `PyOnceLock` and `intern!` wait for the GIL with a lock held, so a fork by another thread
//! can leave that lock held in the child. These have no lock.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tensorkeep_buffer::fork::OnceBox;

/// An attribute of a module, imported on first use.
pub struct Imported {
    module: &'static str,
    name: &'static str,
    value: OnceBox<Py<PyAny>>,
}

impl Imported {
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        let value = OnceBox::new();
        Self {
            module,
            name,
            value,
        }
    }

    pub fn is_imported(&self) -> bool {
        self.value.get().is_some()
    }

    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        let import = || {
            let value = py.import(self.module)?.getattr(self.name)?;
            PyResult::Ok(Box::new(value.unbind()))
        };
        Ok(self.value.get_or_try_init(import)?.bind(py))
    }

    pub fn call<'py>(
        &self,
        py: Python<'py>,
        args: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.get(py)?.call1(args)
    }
}

/// The name of a method or an attribute of a Python class, interned on first use.
pub struct Member {
    name: &'static str,
    interned: OnceBox<Py<PyString>>,
}

impl Member {
    pub const fn new(name: &'static str) -> Self {
        let interned = OnceBox::new();
        Self { name, interned }
    }

    pub fn name<'py>(&self, py: Python<'py>) -> &Bound<'py, PyString> {
        let intern = || Box::new(PyString::intern(py, self.name).unbind());
        self.interned.get_or_init(intern).bind(py)
    }

    /// Calls the method of `object` that has this name.
    pub fn call<'py>(
        &self,
        object: &Bound<'py, PyAny>,
        args: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        object.call_method1(self.name(object.py()), args)
    }
}

/// The interned Python string for a literal.
macro_rules! intern {
    ($py:expr, $text:expr) => {{
        use pyo3::types::PyString;
        use tensorkeep_buffer::fork::OnceBox;
        static INTERNED: OnceBox<pyo3::Py<PyString>> = OnceBox::new();
        let py = $py;
        INTERNED
            .get_or_init(|| Box::new(PyString::intern(py, $text).unbind()))
            .bind(py)
    }};
}
pub(crate) use intern;
