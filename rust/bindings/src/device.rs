//! `tensorkeep.device`, and which devices can hold a storage.

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString, PyType};

/// torch's device types, in the order that its hashes use.
const TYPES: [&str; 20] = [
    "cpu", "cuda", "mkldnn", "opengl", "opencl", "ideep", "hip", "fpga", "maia", "xla", "vulkan",
    "metal", "xpu", "mps", "meta", "hpu", "ve", "lazy", "ipu", "mtia",
];

/// The devices that storages can live on.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum StorageDevice {
    Cpu,
    Meta,
    Cuda(tensorkeep_cuda::Device),
}

impl StorageDevice {
    /// The place that a `device=` argument means; the CPU for `None`.
    pub fn from_python(obj: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let Some(obj) = obj else {
            return Ok(Self::Cpu);
        };
        let Device { kind, index } = Device::from_python(obj)?;
        match kind {
            "cpu" => Ok(Self::Cpu),
            "meta" => Ok(Self::Meta),
            "cuda" => crate::cuda::device(obj.py(), index.map(usize::from)).map(Self::Cuda),
            _ => Err(Self::unsupported(kind)),
        }
    }

    pub fn unsupported(kind: &str) -> PyErr {
        PyRuntimeError::new_err(format!(
            "'{kind}' is not supported: tensorkeep storages live on 'cpu', 'cuda' or 'meta'"
        ))
    }

    pub fn device(self) -> Device {
        let (kind, index) = match self {
            Self::Cpu => ("cpu", None),
            Self::Meta => ("meta", None),
            Self::Cuda(device) => ("cuda", Some(device.ordinal() as u8)),
        };
        Device { kind, index }
    }
}

/// Where a storage or a tensor lives. Equal to its torch twin.
#[pyclass(frozen, name = "device", module = "tensorkeep")]
#[derive(Clone, Copy, PartialEq)]
pub struct Device {
    /// The kind of device, such as `"cpu"` or `"cuda"`.
    #[pyo3(get, name = "type")]
    pub kind: &'static str,
    /// Which device of its kind it is, or `None` if that was not said.
    #[pyo3(get)]
    pub index: Option<u8>,
}

impl Device {
    /// One of ours or torch's, a string such as `"cuda:1"`, or a CUDA index.
    pub fn from_python(obj: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(device) = obj.cast::<Self>() {
            Ok(*device.get())
        } else if obj.is_exact_instance_of::<PyInt>() {
            Self::parse(&format!("cuda:{obj}"))
        } else if obj.is_instance_of::<PyString>()
            || obj.get_type().fully_qualified_name()? == "torch.device"
        {
            Self::parse(obj.str()?.to_str()?)
        } else {
            Err(PyTypeError::new_err(format!(
                "expected a device or its name, not {}",
                obj.get_type()
            )))
        }
    }

    pub fn parse(text: &str) -> PyResult<Self> {
        let invalid = || PyRuntimeError::new_err(format!("invalid device '{text}'"));
        let (kind, index) = text
            .split_once(':')
            .map_or((text, None), |(kind, index)| (kind, Some(index)));
        // Without a sign or leading zeros.
        let number = |digits: &str| {
            digits
                .parse()
                .ok()
                .filter(|index: &u8| index.to_string() == digits)
        };
        Ok(Self {
            kind: TYPES
                .into_iter()
                .find(|known| *known == kind)
                .ok_or_else(invalid)?,
            index: index
                .map(|digits| number(digits).ok_or_else(invalid))
                .transpose()?,
        })
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.__str__())
    }
}

#[pymethods]
impl Device {
    #[new]
    #[pyo3(signature = (r#type, index=None))]
    fn new(r#type: &Bound<'_, PyAny>, index: Option<i64>) -> PyResult<Self> {
        let device = Self::from_python(r#type)?;
        index.map_or(Ok(device), |index| {
            Self::parse(&format!("{}:{index}", device.__str__()))
        })
    }

    fn __str__(&self) -> String {
        self.index.map_or(self.kind.to_owned(), |index| {
            format!("{}:{index}", self.kind)
        })
    }

    fn __repr__(&self) -> String {
        let index = self
            .index
            .map(|index| format!(", index={index}"))
            .unwrap_or_default();
        format!("device(type='{}'{index})", self.kind)
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
        let is_name = other.is_instance_of::<PyString>() || other.is_instance_of::<PyInt>();
        !is_name && Self::from_python(other).is_ok_and(|other| other == *self)
    }

    fn __hash__(&self) -> usize {
        let kind = TYPES
            .iter()
            .position(|kind| *kind == self.kind)
            .unwrap_or_default();
        kind << 16 | usize::from(self.index.unwrap_or(u8::MAX))
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> (Bound<'py, PyType>, (String,)) {
        (slf.get_type(), (slf.get().__str__(),))
    }
}
