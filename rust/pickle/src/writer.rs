//! Writes protocol 2, keeping to the opcodes that `torch.load(weights_only=True)` knows.

use crate::error::{Error, ErrorKind, Result};
use crate::{Construction, Graph, Id, MAX_DEPTH, Node, Object, check_stack, opcode as op};

/// Pickles the value `root`. The bytes depend only on the values and on which of them are shared.
pub fn write(graph: &Graph, root: Id) -> std::result::Result<Vec<u8>, Error> {
    write_with_copies(graph, root, &[])
}

/// As [`write`], but each value in `copied` is written anew wherever it is used. So one value in
/// the graph can stand for many equal ones that Python must not share. None may be in a cycle.
pub fn write_with_copies(
    graph: &Graph,
    root: Id,
    copied: &[Id],
) -> std::result::Result<Vec<u8>, Error> {
    let mut memo = shared_values(graph, root);
    for &id in copied {
        graph[id].for_each_child(|child| memo[child.index()] = Slot::Shared);
    }
    for &id in copied {
        memo[id.index()] = Slot::UsedOnce;
    }
    let mut writer = Writer {
        graph,
        out: vec![op::PROTO, 2],
        memo,
        memo_len: 0,
    };
    match writer.value(root, 0) {
        Ok(()) => {
            writer.out.push(op::STOP);
            Ok(writer.out)
        }
        Err(kind) => Err(Error {
            kind,
            offset: writer.out.len(),
        }),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Unused,
    UsedOnce,
    Shared,
    Written(u32),
}

fn shared_values(graph: &Graph, root: Id) -> Vec<Slot> {
    let mut slots = vec![Slot::Unused; graph.len()];
    let mut pending = vec![root];
    while let Some(id) = pending.pop() {
        let slot = &mut slots[id.index()];
        if *slot == Slot::Unused {
            *slot = Slot::UsedOnce;
            graph[id].for_each_child(|child| pending.push(child));
            // A setter is given the object itself.
            pending.extend(
                graph
                    .object(id)
                    .and_then(|object| object.setter.and(Some(id))),
            );
        } else if std::mem::replace(slot, Slot::Shared) == Slot::UsedOnce {
            // A cycle can come back to a value before it exists, and then writes its parts again.
            match &graph[id] {
                Node::List(_) | Node::Dict(_) => {}
                Node::Object(object) => {
                    pending.extend([object.args].into_iter().chain(object.kwargs))
                }
                node => node.for_each_child(|child| pending.push(child)),
            }
        }
    }
    slots
}

struct Writer<'a> {
    graph: &'a Graph,
    out: Vec<u8>,
    memo: Vec<Slot>,
    memo_len: u32,
}

impl Writer<'_> {
    fn value(&mut self, id: Id, depth: usize) -> Result<()> {
        if self.recall(id) {
            return Ok(());
        }
        // The slack is for what a tensor expands into.
        if depth >= MAX_DEPTH + 16 {
            return Err(ErrorKind::Limit("nesting"));
        }
        check_stack(depth)?;
        let depth = depth + 1;
        match &self.graph[id] {
            Node::None => self.out.push(op::NONE),
            Node::Bool(value) => self
                .out
                .push(if *value { op::NEWTRUE } else { op::NEWFALSE }),
            Node::Int(value) => self.int(*value)?,
            Node::Float(value) => self.emit(op::BINFLOAT, &value.to_be_bytes()),
            Node::Tuple(items) if items.is_empty() => self.out.push(op::EMPTY_TUPLE),
            Node::List(items) => {
                self.out.push(op::EMPTY_LIST);
                self.remember(id);
                self.items(items, depth)?;
            }
            Node::Dict(entries) => {
                self.out.push(op::EMPTY_DICT);
                self.remember(id);
                self.entries(entries, depth)?;
            }
            Node::Object(object) => self.object(id, object, depth)?,
            node => {
                self.immutable(node, depth)?;
                self.remember(id);
            }
        }
        Ok(())
    }

    /// A value that exists only once its parts are written.
    fn immutable(&mut self, node: &Node, depth: usize) -> Result<()> {
        match node {
            Node::BigInt(bytes) => self.long(bytes)?,
            Node::Str(text) => self.counted(op::BINUNICODE, text.as_bytes())?,
            Node::SurrogateStr(bytes) => self.counted(op::BINUNICODE, bytes)?,
            Node::Bytes(bytes) => self.bytes(bytes)?,
            Node::ByteArray(bytes) => {
                self.global("__builtin__", "bytearray")?;
                self.bytes(bytes)?;
                self.out.extend([op::TUPLE1, op::REDUCE]);
            }
            Node::Set(items) | Node::FrozenSet(items) => {
                self.global(
                    "__builtin__",
                    if matches!(node, Node::Set(_)) {
                        "set"
                    } else {
                        "frozenset"
                    },
                )?;
                self.out.push(op::EMPTY_LIST);
                self.items(items, depth)?;
                self.out.extend([op::TUPLE1, op::REDUCE]);
            }
            Node::Tuple(items) if items.len() <= 3 => {
                items.iter().try_for_each(|&item| self.value(item, depth))?;
                self.out.push(op::TUPLE1 - 1 + items.len() as u8);
            }
            Node::Tuple(items) => self.marked(items.iter().copied(), op::TUPLE, depth)?,
            Node::Global(global) => self.global(&global.module, &global.name)?,
            Node::Persistent(key) => {
                self.value(*key, depth)?;
                self.out.push(op::BINPERSID);
            }
            _ => return Err(ErrorKind::Unsupported("a value from outside the graph")),
        }
        Ok(())
    }

    fn object(&mut self, id: Id, object: &Object, depth: usize) -> Result<()> {
        for part in [object.callable, object.args]
            .into_iter()
            .chain(object.kwargs)
        {
            self.value(part, depth)?;
        }
        self.out.push(match (object.construction, object.kwargs) {
            (_, Some(_)) => op::NEWOBJ_EX,
            (Construction::New, None) => op::NEWOBJ,
            (Construction::Call, None) => op::REDUCE,
        });
        if !self.remember(id) {
            return Ok(());
        }
        self.items(&object.items, depth)?;
        self.entries(&object.entries, depth)?;
        match (object.state, object.setter) {
            (Some(state), Some(setter)) => {
                for part in [setter, id, state] {
                    self.value(part, depth)?;
                }
                self.out.extend([op::TUPLE2, op::REDUCE, op::POP]);
            }
            (Some(state), None) => {
                self.value(state, depth)?;
                self.out.push(op::BUILD);
            }
            (None, _) => {}
        }
        for &effect in &object.effects {
            self.value(effect, depth)?;
            self.out.push(op::POP);
        }
        Ok(())
    }

    fn items(&mut self, items: &[Id], depth: usize) -> Result<()> {
        if items.is_empty() {
            Ok(())
        } else {
            self.marked(items.iter().copied(), op::APPENDS, depth)
        }
    }

    fn entries(&mut self, entries: &[(Id, Id)], depth: usize) -> Result<()> {
        let flat = entries.iter().flat_map(|&(key, value)| [key, value]);
        if entries.is_empty() {
            Ok(())
        } else {
            self.marked(flat, op::SETITEMS, depth)
        }
    }

    fn marked(&mut self, values: impl Iterator<Item = Id>, code: u8, depth: usize) -> Result<()> {
        self.out.push(op::MARK);
        for value in values {
            self.value(value, depth)?;
        }
        self.out.push(code);
        Ok(())
    }

    /// Pushes a value that was written before, if it was.
    fn recall(&mut self, id: Id) -> bool {
        let Slot::Written(key) = self.memo[id.index()] else {
            return false;
        };
        self.memo_instruction(op::BINGET, op::LONG_BINGET, key);
        true
    }

    /// Notes the value just pushed. If a cycle has written it meanwhile, swaps in that first copy
    /// and returns false.
    fn remember(&mut self, id: Id) -> bool {
        match self.memo[id.index()] {
            Slot::Written(_) => {
                self.out.push(op::POP);
                return !self.recall(id);
            }
            Slot::Shared => {
                self.memo[id.index()] = Slot::Written(self.memo_len);
                self.memo_instruction(op::BINPUT, op::LONG_BINPUT, self.memo_len);
                self.memo_len += 1;
            }
            Slot::Unused | Slot::UsedOnce => {}
        }
        true
    }

    fn memo_instruction(&mut self, short: u8, long: u8, key: u32) {
        match u8::try_from(key) {
            Ok(key) => self.emit(short, &[key]),
            Err(_) => self.emit(long, &key.to_le_bytes()),
        }
    }

    fn int(&mut self, value: i64) -> Result<()> {
        let bytes = value.to_le_bytes();
        match value {
            0..=0xff => self.emit(op::BININT1, &bytes[..1]),
            0x100..=0xffff => self.emit(op::BININT2, &bytes[..2]),
            -0x8000_0000..=0x7fff_ffff => self.emit(op::BININT, &bytes[..4]),
            _ => self.long(&bytes)?,
        }
        Ok(())
    }

    fn long(&mut self, bytes: &[u8]) -> Result<()> {
        let Ok(len) = u8::try_from(bytes.len()) else {
            return self.counted(op::LONG4, bytes);
        };
        self.out.push(op::LONG1);
        self.emit(len, bytes);
        Ok(())
    }

    /// Empty bytes take this form too: torch refuses Python's own spelling of them.
    fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.global("_codecs", "encode")?;
        let text: String = bytes.iter().copied().map(char::from).collect();
        self.counted(op::BINUNICODE, text.as_bytes())?;
        self.counted(op::BINUNICODE, b"latin1")?;
        self.out.extend([op::TUPLE2, op::REDUCE]);
        Ok(())
    }

    fn global(&mut self, module: &str, name: &str) -> Result<()> {
        if module.contains('\n') || name.contains('\n') {
            return Err(ErrorKind::Unsupported("a line break in a class name"));
        }
        // Protocol 2 has no dotted names: a nested class is an attribute of the outer one.
        if let Some((outer, inner)) = name.rsplit_once('.') {
            self.global("__builtin__", "getattr")?;
            self.global(module, outer)?;
            self.counted(op::BINUNICODE, inner.as_bytes())?;
            self.out.extend([op::TUPLE2, op::REDUCE]);
        } else {
            self.emit(op::GLOBAL, format!("{module}\n{name}\n").as_bytes());
        }
        Ok(())
    }

    fn counted(&mut self, code: u8, bytes: &[u8]) -> Result<()> {
        let len = u32::try_from(bytes.len())
            .map_err(|_| ErrorKind::Limit("one string or bytes value (4 GiB)"))?;
        self.emit(code, &len.to_le_bytes());
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn emit(&mut self, code: u8, operand: &[u8]) {
        self.out.push(code);
        self.out.extend_from_slice(operand);
    }
}
