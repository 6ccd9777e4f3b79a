use std::collections::HashMap;

use proptest::test_runner::{Config, RngSeed};
use tensorkeep_pickle::{Construction, Graph, Id, Node, read};

pub fn seeded() -> Config {
    Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The value of a whole pickle, as [`show`] gives it.
pub fn shown(pickle: &[u8]) -> String {
    let mut graph = Graph::default();
    let (root, used) = read(&mut graph, pickle).unwrap();
    assert_eq!(used, pickle.len());
    show(&graph, root)
}

/// Much as Python's `repr`. `@2` is the list, dict or object that was met third.
pub fn show(graph: &Graph, root: Id) -> String {
    let met = HashMap::new();
    Printer { graph, met }.value(root)
}

struct Printer<'a> {
    graph: &'a Graph,
    met: HashMap<Id, usize>,
}

impl Printer<'_> {
    fn items(&mut self, items: &[Id]) -> String {
        let items: Vec<_> = items.iter().map(|&item| self.value(item)).collect();
        items.join(", ")
    }

    fn entries(&mut self, entries: &[(Id, Id)]) -> String {
        let entry = |&(key, value): &(Id, Id)| self.value(key) + ": " + &self.value(value);
        entries.iter().map(entry).collect::<Vec<_>>().join(", ")
    }

    fn value(&mut self, id: Id) -> String {
        let node = &self.graph[id];
        if let Some(number) = self.met.get(&id) {
            return format!("@{number}");
        } else if matches!(node, Node::List(_) | Node::Dict(_) | Node::Object(_)) {
            self.met.insert(id, self.met.len());
        }
        match node {
            Node::None => "None".into(),
            Node::Bool(value) => value.to_string(),
            Node::Int(value) => value.to_string(),
            Node::BigInt(bytes) => format!("big{bytes:?}"),
            Node::Float(value) => format!("{value:?}"),
            Node::Str(text) => format!("'{}'", text.escape_debug()),
            Node::SurrogateStr(bytes) => format!("s'{}'", bytes.escape_ascii()),
            Node::Bytes(bytes) => format!("b'{}'", bytes.escape_ascii()),
            Node::ByteArray(bytes) => format!("array'{}'", bytes.escape_ascii()),
            Node::Tuple(items) => format!("({})", self.items(items)),
            Node::List(items) => format!("[{}]", self.items(items)),
            Node::Set(items) => format!("set{{{}}}", self.items(items)),
            Node::FrozenSet(items) => format!("frozenset{{{}}}", self.items(items)),
            Node::Dict(entries) => format!("{{{}}}", self.entries(entries)),
            Node::Global(global) => format!("{}.{}", global.module, global.name),
            Node::Persistent(key) => format!("persistent {}", self.value(*key)),
            Node::External(row) => format!("row {row}"),
            Node::Object(object) => {
                let is_new = object.construction == Construction::New;
                let mut text = String::from(if is_new { "new " } else { "" });
                text += &(self.value(object.callable) + &self.value(object.args));
                let parts = [
                    ("kwargs", self.items(object.kwargs.as_slice())),
                    ("items", self.items(&object.items)),
                    ("entries", self.entries(&object.entries)),
                    ("state", self.items(object.state.as_slice())),
                    ("setter", self.items(object.setter.as_slice())),
                    ("effects", self.items(&object.effects)),
                ];
                for (name, part) in parts.iter().filter(|(_, part)| !part.is_empty()) {
                    text += &format!("<{name} {part}>");
                }
                text
            }
        }
    }
}
