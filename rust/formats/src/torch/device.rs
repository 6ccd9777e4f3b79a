//! Tensors of the devices whose memory torch cannot save, such as XLA, HPU and MPS.
//!
//! They are saved as a NumPy array or a CPU tensor, with the dtype to give it. They open as CPU
//! tensors, since the device is seldom there.

use std::collections::HashSet;
use std::sync::Arc;

use tensorkeep_kernels::DType;
use tensorkeep_pickle::{ErrorKind, Graph, Id, Node, Object};

use super::rebuild::{count, dimensions, dtype};
use crate::error::{corrupt, unsupported};
use crate::source::Span;
use crate::tensor::{Dimensions, Pass, Record};
use crate::{Contents, Entry, Layout, Result, Storage, Tensor, Verify};

const FUNCTIONS: [&str; 4] = [
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_xla_tensor",
    "_rebuild_mlc_tensor",
];
/// The copies may be this many times the size of what they are made from.
const MOST_GROWTH: u64 = 16;

#[derive(Default)]
pub struct DeviceTensors {
    copied: u64,
    /// The storages that were cast, and their total size.
    cast: (HashSet<Option<u64>>, u64),
}

impl DeviceTensors {
    /// The tensor that a call builds, if it is one of these.
    pub fn tensor(&mut self, contents: &Contents, call: &Object) -> Result<Option<Entry>> {
        let graph = &contents.graph;
        let (Some(("torch._utils", name)), Some(&[data, kind, _device, grad])) =
            (graph.global(call.callable), graph.sequence(call.args))
        else {
            return Ok(None);
        };
        if !FUNCTIONS.contains(&name) {
            return Ok(None);
        }
        let dtype = dtype(graph, kind)?;
        let tensor = match contents.entry(data).map(|entry| &entry.tensor) {
            Some(saved) if saved.dtype() == dtype => saved.clone(),
            Some(saved) => {
                if self.cast.0.insert(saved.storage().id()) {
                    self.cast.1 += saved.storage().size().unwrap_or(0);
                }
                self.copy(contents, saved, dtype)?
            }
            None => self.copy(contents, &numpy_array(graph, data)?, dtype)?,
        };
        Ok(Some(Entry {
            requires_grad: graph.int(grad).is_some_and(|flag| flag != 0),
            ..tensor.into()
        }))
    }

    fn copy(&mut self, contents: &Contents, saved: &Tensor, dtype: DType) -> Result<Tensor> {
        if !(saved.dtype().is_castable() && dtype.is_castable()) {
            return Err(unsupported!(
                "a device's {dtype} tensor is saved as {}, and there is no such cast",
                saved.dtype()
            ));
        }
        let size = saved.size_as(dtype);
        self.copied = self.copied.saturating_add(size as u64);
        if self.copied / MOST_GROWTH > contents.pickled_size + self.cast.1 {
            return Err(ErrorKind::Limit("shared references").into());
        }
        let (mut bytes, pass) = (vec![0; size], Pass::new(Verify::Always));
        saved.read(&pass, 0, dtype, &mut bytes)?;
        pass.finish()?;
        let layout = Layout::row_major(saved.layout().shape().into())?;
        Tensor::new(dtype, layout, Storage::Memory(bytes.into()))
    }
}

/// An array as NumPy pickles it, before protocol 5 or from then on.
fn numpy_array(graph: &Graph, id: Id) -> Result<Tensor> {
    let parse = || {
        let array = graph.object(id)?;
        let (shape, kind, data, is_fortran, axes) = match graph.global(array.callable)?.1 {
            "_reconstruct" => match *graph.sequence(array.state?)? {
                [.., shape, kind, fortran, data] => {
                    (shape, kind, data, graph.int(fortran)? != 0, None)
                }
                _ => return None,
            },
            "_frombuffer" => match *graph.sequence(array.args)? {
                [data, kind, shape, order, ref axes @ ..] => {
                    let axes = axes.first().and_then(|&axes| graph.sequence(axes));
                    (shape, kind, data, graph.str(order)? == "F", axes)
                }
                _ => return None,
            },
            _ => return None,
        };
        let mut shape: Dimensions = dimensions(graph, shape)?;
        let mut order: Vec<_> = match axes {
            Some(axes) => axes.iter().take(65).map(|&at| count(graph, at)).collect(),
            None => (0..shape.len()).map(Some).collect(),
        };
        if is_fortran {
            shape.reverse();
            order.reverse();
        }
        let layout = Layout::row_major(shape).ok()?.arrange(&order).ok()?;
        let ((dtype, big_endian), bytes) = (numpy_dtype(graph, kind)?, raw_bytes(graph, data)?);
        if layout.numel().checked_mul(dtype.size())? != bytes.len() {
            return None;
        }
        let record = Record::new("an array", Span::new(bytes, "an array"), None);
        let mut tensor = Tensor::new(dtype, layout, record.into()).ok()?;
        tensor.big_endian = big_endian;
        Some(tensor)
    };
    parse().ok_or_else(|| corrupt!("a device's tensor holds no tensor or array of numbers"))
}

/// The dtype, and whether it is big-endian.
fn numpy_dtype(graph: &Graph, id: Id) -> Option<(DType, bool)> {
    let call = graph.object(id)?;
    let (kind, width) = graph
        .str(*graph.sequence(call.args)?.first()?)?
        .split_at_checked(1)?;
    let bits = u32::from(width.parse::<u8>().ok()?) * 8;
    let name = match kind {
        "b" => "bool".into(),
        "i" => format!("int{bits}"),
        "u" => format!("uint{bits}"),
        "f" => format!("float{bits}"),
        "c" => format!("complex{bits}"),
        _ => return None,
    };
    let order = graph.str(*graph.sequence(call.state?)?.get(1)?)?;
    Some((DType::from_name(&name)?, order == ">"))
}

fn raw_bytes(graph: &Graph, id: Id) -> Option<Arc<[u8]>> {
    match &graph[id] {
        Node::Bytes(bytes) | Node::ByteArray(bytes) => Some(bytes.clone()),
        // Python 2's strings are read as text where they happen to be UTF-8.
        Node::Str(text) => Some(text.as_bytes().into()),
        // Early protocols spell no bytes as `bytes()`.
        Node::Object(call) if call.args == Id::EMPTY_TUPLE => Some(Arc::default()),
        _ => None,
    }
}
