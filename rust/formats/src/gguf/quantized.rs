//! How a block-quantized tensor is spelt in a graph, and in a torch zip.

use tensorkeep_pickle::{Construction, Graph, Id, Items, Node, Object};

use crate::torch::RETYPE;

/// A call of this, with the bytes of the blocks, the scheme's name and the shape, is such a tensor.
const BLOCKS: (&str, &str) = ("torch._tensor", "<blocks>");
/// Stock torch has no such call, so it gets a tensor of bytes with these two attributes.
const SCHEME: &str = "gguf_scheme";
const SHAPE: &str = "gguf_shape";
const TENSOR: (&str, &str) = ("torch", "Tensor");

fn call(graph: &mut Graph, (module, name): (&str, &str), args: [Id; 3]) -> Node {
    let (callable, args) = (graph.add_global(module, name), graph.add_tuple(&args[..]));
    Object::new(Construction::Call, callable, args).into()
}

/// The arguments of the value `id`, if it is a call of `callable` on a row of the tensor table.
fn arguments(graph: &Graph, id: Id, callable: (&str, &str)) -> Option<[Id; 3]> {
    let object = graph.object(id)?;
    (graph.global(object.callable)? == callable).then_some(())?;
    let args: [Id; 3] = graph.sequence(object.args)?.try_into().ok()?;
    matches!(graph[args[0]], Node::External(_)).then_some(args)
}

pub fn add(graph: &mut Graph, blocks: Id, scheme: &str, shape: &[usize]) -> Id {
    let shape: Items = shape.iter().map(|&len| graph.add_int(len as i64)).collect();
    let args = [blocks, graph.add_str(scheme), graph.add_tuple(shape)];
    let node = call(graph, BLOCKS, args);
    graph.add(node)
}

/// Respells each such tensor so that stock torch loads it.
pub fn to_attributes(graph: &mut Graph) {
    for id in graph.ids_from(0) {
        if let Some([blocks, scheme, shape]) = arguments(graph, id, BLOCKS) {
            let state = vec![
                (graph.add_str(SCHEME), scheme),
                (graph.add_str(SHAPE), shape),
            ];
            let class = graph.add_global(TENSOR.0, TENSOR.1);
            let args = [blocks, class, graph.add(Node::Dict(state))];
            graph[id] = call(graph, RETYPE, args);
        }
    }
}

/// Undoes [`to_attributes`], for the values from position `start` on.
pub fn from_attributes(graph: &mut Graph, start: usize) {
    let recognise = |graph: &Graph, id| {
        let [blocks, class, state] = arguments(graph, id, RETYPE)?;
        (graph.global(class)? == TENSOR && graph.entries(state)?.len() == 2).then_some(())?;
        Some([blocks, graph.get(state, SCHEME)?, graph.get(state, SHAPE)?])
    };
    for id in graph.ids_from(start) {
        if let Some(args) = recognise(graph, id) {
            graph[id] = call(graph, BLOCKS, args);
        }
    }
}
