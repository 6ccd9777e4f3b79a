//! The underscore names of torch's storages that other libraries call.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error};
use crate::dtype;
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

#[pymethods]
impl Storage {
    fn _weak_ref<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        python::weak::ACQUIRE.call(slf.py(), (slf,))
    }

    #[staticmethod]
    fn _new_with_weak_ptr<'py>(handle: &Object<'py>) -> PyResult<Object<'py>> {
        python::weak::RESOLVE.call(handle.py(), (handle,))
    }

    #[staticmethod]
    fn _expired(handle: &Object<'_>) -> PyResult<bool> {
        Ok(Self::_new_with_weak_ptr(handle)?.is_none())
    }

    #[staticmethod]
    fn _free_weak_ref(handle: &Object<'_>) -> PyResult<()> {
        python::weak::RELEASE.call(handle.py(), (handle,)).map(drop)
    }

    fn _set_cdata(&self, address: &Object<'_>) -> PyResult<()> {
        let _ = address;
        Err(error::runtime(
            "_set_cdata is refused: a raw address cannot be checked",
        ))
    }

    fn _to<'py>(&self, dtype: &Object<'py>) -> PyResult<Bound<'py, TypedStorage>> {
        self.converted(dtype.py(), dtype::from_python(dtype)?)
    }
}

#[pymethods]
impl UntypedStorage {
    fn _get_filename<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        slf.getattr("filename")
    }

    /// A storage holding the record at the position of a real file.
    #[staticmethod]
    fn _new_with_file<'py>(file: &Object<'py>, element_size: usize) -> PyResult<Object<'py>> {
        python::records::READ_NEW.call(file.py(), (file, element_size))
    }
}

/// In torch these skip the deprecation warning of their public twins.
macro_rules! quiet_twins {
    ($($twin:ident: $public:literal,)*) => {
        #[pymethods]
        impl TypedStorage {
            $(
                #[pyo3(signature = (*args))]
                fn $twin<'py>(
                    slf: &Bound<'py, Self>,
                    args: &Bound<'py, PyTuple>,
                ) -> PyResult<Object<'py>> {
                    slf.call_method1($public, args)
                }
            )*
        }
    };
}

quiet_twins! {
    _data_ptr: "data_ptr",
    _deepcopy: "__deepcopy__",
    _element_size: "element_size",
    _getitem: "__getitem__",
    _is_shared: "is_shared",
    _nbytes: "nbytes",
    _pickle_storage_type: "pickle_storage_type",
    _resize_: "resize_",
    _setitem: "__setitem__",
    _share_memory_: "share_memory_",
    _size: "size",
}
