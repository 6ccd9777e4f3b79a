//! Values as nodes in one arena, so that sharing and cycles cost nothing and no drop recurses.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use compact_str::CompactString;
use smallvec::SmallVec;

/// The tuples that spell a tensor fit inline. Allocation is most of what opening a file costs.
pub type Items = SmallVec<[Id; 6]>;

/// The identity of a value in its [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

impl Id {
    pub const NONE: Id = Id(0);
    pub const FALSE: Id = Id(1);
    pub const TRUE: Id = Id(2);
    pub const EMPTY_TUPLE: Id = Id(3);

    #[inline]
    pub fn bool(value: bool) -> Id {
        if value { Id::TRUE } else { Id::FALSE }
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    /// Little-endian two's complement, for what `Int` cannot hold.
    BigInt(Box<[u8]>),
    Float(f64),
    Str(CompactString),
    /// Text with lone surrogates, in Python's `surrogatepass` encoding.
    SurrogateStr(Box<[u8]>),
    Bytes(Arc<[u8]>),
    ByteArray(Arc<[u8]>),
    Tuple(Items),
    List(Items),
    Set(Items),
    FrozenSet(Items),
    Dict(Vec<(Id, Id)>),
    Global(Box<Global>),
    Object(Box<Object>),
    Persistent(Id),
    /// An index into a table that the graph's owner keeps. No pickle produces one.
    External(usize),
}

/// A class or function, by name. Nothing is ever imported.
#[derive(Clone, Debug, PartialEq)]
pub struct Global {
    pub module: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Construction {
    /// `callable(*args)`
    Call,
    /// `callable.__new__(callable, *args, **kwargs)`
    New,
}

/// The recipe for an object: how to create it, and what to put in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub construction: Construction,
    pub callable: Id,
    pub args: Id,
    pub kwargs: Option<Id>,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    pub entries: Vec<(Id, Id)>,
    /// The function that is given the object and its state, in place of `__setstate__`.
    pub setter: Option<Id>,
    /// Calls that are made once the object is filled, for their effect alone.
    pub effects: Vec<Id>,
}

impl Object {
    #[inline]
    pub fn new(construction: Construction, callable: Id, args: Id) -> Self {
        Self {
            construction,
            callable,
            args,
            kwargs: None,
            state: None,
            items: Vec::new(),
            entries: Vec::new(),
            setter: None,
            effects: Vec::new(),
        }
    }
}

impl From<Object> for Node {
    #[inline]
    fn from(object: Object) -> Self {
        Node::Object(Box::new(object))
    }
}

impl Node {
    /// Calls `visit` with each value that this one refers to.
    #[inline]
    pub fn for_each_child(&self, mut visit: impl FnMut(Id)) {
        let flatten = |&(key, value): &(Id, Id)| [key, value];
        match self {
            Node::Tuple(items) | Node::List(items) | Node::Set(items) | Node::FrozenSet(items) => {
                items.iter().copied().for_each(visit);
            }
            Node::Dict(entries) => entries.iter().flat_map(flatten).for_each(visit),
            Node::Object(object) => [object.callable, object.args]
                .into_iter()
                .chain(object.kwargs)
                .chain(object.items.iter().copied())
                .chain(object.entries.iter().flat_map(flatten))
                .chain(object.state)
                .chain(object.setter)
                .chain(object.effects.iter().copied())
                .for_each(visit),
            Node::Persistent(id) => visit(*id),
            _ => {}
        }
    }
}

#[derive(Clone, Debug)]
pub struct Graph {
    nodes: Vec<Node>,
}

const FIRST_SMALL_INT: u32 = 4;

impl Default for Graph {
    fn default() -> Self {
        let mut nodes = vec![
            Node::None,
            Node::Bool(false),
            Node::Bool(true),
            Node::Tuple(Items::new()),
        ];
        nodes.extend((0..=255).map(Node::Int));
        Self { nodes }
    }
}

impl Graph {
    /// The most values that readers put in one graph; it leaves room below `u32::MAX`.
    pub const MAX_LEN: usize = 1 << 28;

    #[expect(
        clippy::len_without_is_empty,
        reason = "the constants are always there"
    )]
    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The ids from position `start` on, in order of creation.
    pub fn ids_from(&self, start: usize) -> impl Iterator<Item = Id> + use<> {
        (start as u32..self.nodes.len() as u32).map(Id)
    }

    /// For each value by its index, whether `root` leads to it.
    pub fn reachable_from(&self, root: Id) -> Vec<bool> {
        let (mut seen, mut pending) = (vec![false; self.len()], vec![root]);
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut seen[id.index()], true) {
                self[id].for_each_child(|child| pending.push(child));
            }
        }
        seen
    }

    /// Only a hint: if the memory is not to be had, nothing happens.
    pub fn reserve(&mut self, additional: usize) {
        _ = self.nodes.try_reserve(additional);
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.nodes.truncate(len);
    }

    #[inline]
    pub fn add(&mut self, node: impl Into<Node>) -> Id {
        let id = u32::try_from(self.nodes.len()).expect("callers stay under MAX_LEN");
        self.nodes.push(node.into());
        Id(id)
    }

    #[inline]
    pub fn add_int(&mut self, value: i64) -> Id {
        match u8::try_from(value) {
            Ok(small) => Id(FIRST_SMALL_INT + u32::from(small)),
            Err(_) => self.add(Node::Int(value)),
        }
    }

    pub fn add_str(&mut self, text: &str) -> Id {
        self.add(Node::Str(text.into()))
    }

    pub fn add_tuple(&mut self, items: impl Into<Items>) -> Id {
        let items = items.into();
        if items.is_empty() {
            Id::EMPTY_TUPLE
        } else {
            self.add(Node::Tuple(items))
        }
    }

    pub fn add_global(&mut self, module: &str, name: &str) -> Id {
        self.add(Node::Global(Box::new(Global {
            module: module.into(),
            name: name.into(),
        })))
    }

    #[inline]
    pub fn int(&self, id: Id) -> Option<i64> {
        match self[id] {
            Node::Int(value) => Some(value),
            Node::Bool(value) => Some(value.into()),
            _ => None,
        }
    }

    #[inline]
    pub fn str(&self, id: Id) -> Option<&str> {
        match &self[id] {
            Node::Str(text) => Some(text),
            _ => None,
        }
    }

    /// The items of a tuple or a list.
    #[inline]
    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        match &self[id] {
            Node::Tuple(items) | Node::List(items) => Some(items),
            _ => None,
        }
    }

    /// The entries of a dict, or of an object that was filled like one.
    #[inline]
    pub fn entries(&self, id: Id) -> Option<&[(Id, Id)]> {
        match &self[id] {
            Node::Dict(entries) => Some(entries),
            Node::Object(object) => Some(&object.entries),
            _ => None,
        }
    }

    #[inline]
    pub fn global(&self, id: Id) -> Option<(&str, &str)> {
        match &self[id] {
            Node::Global(global) => Some((&global.module, &global.name)),
            _ => None,
        }
    }

    #[inline]
    pub fn object(&self, id: Id) -> Option<&Object> {
        match &self[id] {
            Node::Object(object) => Some(object),
            _ => None,
        }
    }

    /// The value under a string key of a dict.
    pub fn get(&self, dict: Id, key: &str) -> Option<Id> {
        let mut entries = self.entries(dict)?.iter();
        entries
            .rfind(|(found, _)| self.str(*found) == Some(key))
            .map(|(_, value)| *value)
    }

    /// An attribute of an object whose state is a dict.
    pub fn attribute(&self, object: Id, name: &str) -> Option<Id> {
        self.get(self.object(object)?.state?, name)
    }
}

impl Index<Id> for Graph {
    type Output = Node;

    #[inline]
    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.index()]
    }
}

impl IndexMut<Id> for Graph {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.nodes[id.index()]
    }
}
