//! The stack machine. It records calls and never makes one.

use std::collections::HashMap;

use crate::dropped::{self, Dropped};
use crate::error::{Error, ErrorKind, Result};
use crate::input::Input;
use crate::{Construction, Graph, Id, Items, Node, Object, opcode as op, text};

/// Reads the pickle that starts `bytes` into `graph`, and returns its value and its length.
///
/// After an error the graph is as it was.
pub fn read(graph: &mut Graph, bytes: &[u8]) -> std::result::Result<(Id, usize), Error> {
    let start = graph.len();
    let outcome = Machine::new(graph).with_input(Input::new(bytes, 0)).run();
    outcome.inspect_err(|_| graph.truncate(start))
}

/// As [`read`], for a pickle of unknown length. Each byte is interpreted once.
///
/// Whenever `bytes` runs out, `grow` is given it and the length that it needs. It appends to it and
/// returns true, or returns false if there is no more.
pub fn read_growing(
    graph: &mut Graph,
    bytes: &mut Vec<u8>,
    mut grow: impl FnMut(&mut Vec<u8>, usize) -> bool,
) -> std::result::Result<(Id, usize), Error> {
    let start = graph.len();
    let (mut paused, mut position) = (Machine::new(graph), 0);
    let outcome = loop {
        let mut machine = paused.with_input(Input::new(bytes, position));
        let outcome = machine.run();
        paused = machine.with_input(Input::new(&[], 0));
        match outcome {
            Err(Error {
                kind: ErrorKind::Truncated { needed },
                offset,
            }) if grow(bytes, needed) => position = offset,
            outcome => break outcome,
        }
    };
    outcome.inspect_err(|_| graph.truncate(start))
}

/// Writers number their entries from 0 or 1; anything else must not size an allocation.
#[derive(Default)]
struct Memo {
    dense: Vec<Option<Id>>,
    sparse: HashMap<usize, Id>,
    count: usize,
}

impl Memo {
    #[inline(always)]
    fn put(&mut self, key: usize, id: Id) {
        if key == self.dense.len() && self.sparse.is_empty() {
            self.count += 1;
            self.dense.push(Some(id));
        } else {
            self.put_out_of_order(key, id);
        }
    }

    #[cold]
    fn put_out_of_order(&mut self, key: usize, id: Id) {
        self.count += usize::from(self.get(key).is_none());
        if key > self.dense.len() + 1 {
            self.sparse.insert(key, id);
            return;
        }
        if key >= self.dense.len() {
            self.dense.resize(key + 1, None);
        }
        self.dense[key] = Some(id);
    }

    #[inline(always)]
    fn get(&self, key: usize) -> Option<Id> {
        self.dense
            .get(key)
            .copied()
            .flatten()
            .or_else(|| self.sparse.get(&key).copied())
    }
}

struct Machine<'g, 'a> {
    graph: &'g mut Graph,
    input: Input<'a>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Memo,
    /// The bytes made from each string, so that repeating a call cannot multiply memory.
    encoded: HashMap<Id, Id>,
    dropped: Vec<Dropped>,
}

const UNDERFLOW: ErrorKind = ErrorKind::Malformed("the stack is empty");

impl<'g> Machine<'g, 'static> {
    fn new(graph: &'g mut Graph) -> Self {
        Self {
            graph,
            input: Input::new(&[], 0),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Memo::default(),
            encoded: HashMap::new(),
            dropped: Vec::new(),
        }
    }
}

impl<'g> Machine<'g, '_> {
    fn with_input<'b>(self, input: Input<'b>) -> Machine<'g, 'b> {
        Machine {
            graph: self.graph,
            input,
            stack: self.stack,
            marks: self.marks,
            memo: self.memo,
            encoded: self.encoded,
            dropped: self.dropped,
        }
    }

    fn run(&mut self) -> std::result::Result<(Id, usize), Error> {
        loop {
            let offset = self.input.position();
            if let Some(root) = self.step().map_err(|kind| Error { kind, offset })? {
                dropped::attach(self.graph, root, &self.dropped);
                return Ok((root, self.input.position()));
            }
        }
    }

    /// Runs one instruction. The last one gives the pickle's value.
    ///
    /// An instruction reads all of its input before it changes anything, so one that is cut short
    /// can be run again.
    #[inline(always)]
    fn step(&mut self) -> Result<Option<Id>> {
        let [code] = self.input.array()?;
        match code {
            op::STOP => return self.pop().map(Some),
            op::PROTO if self.input.uint::<1>()? > 5 => {
                return Err(ErrorKind::Unsupported("a protocol newer than 5"));
            }
            op::PROTO => {}
            op::FRAME => _ = self.input.take(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => self.discard()?,
            op::POP_MARK => drop(self.pop_marked()?),
            op::PUT | op::BINPUT | op::LONG_BINPUT | op::MEMOIZE => {
                let key = memo_key(&mut self.input, code, &self.memo)?;
                self.memo.put(key, self.top()?);
            }
            op::APPEND | op::APPENDS | op::ADDITEMS => {
                let items = if code == op::APPEND {
                    self.pop_many(1)?
                } else {
                    self.pop_marked()?
                };
                self.append(items)?;
            }
            op::SETITEM | op::SETITEMS => {
                let flat = if code == op::SETITEM {
                    self.pop_many(2)?
                } else {
                    self.pop_marked()?
                };
                self.set_items(&flat)?;
            }
            op::BUILD => {
                let state = self.pop()?;
                self.set_state(state)?;
            }
            op::READONLY_BUFFER => _ = self.top()?,
            _ => {
                if self.graph.len() >= Graph::MAX_LEN {
                    return Err(ErrorKind::Limit("the number of values"));
                }
                let value = self.value(code)?;
                self.stack.push(value);
            }
        }
        Ok(None)
    }

    /// Runs an instruction that pushes one value.
    #[inline(always)]
    fn value(&mut self, code: u8) -> Result<Id> {
        let input = &mut self.input;
        let node = match code {
            op::NONE => return Ok(Id::NONE),
            op::NEWTRUE => return Ok(Id::TRUE),
            op::NEWFALSE => return Ok(Id::FALSE),
            op::EMPTY_TUPLE => return Ok(Id::EMPTY_TUPLE),
            op::DUP => return self.top(),
            op::GET | op::BINGET | op::LONG_BINGET => {
                let key = memo_key(input, code, &self.memo)?;
                return self
                    .memo
                    .get(key)
                    .ok_or(ErrorKind::Malformed("a memo entry is missing"));
            }

            op::BININT1 => return Ok(self.graph.add_int(input.uint::<1>()? as i64)),
            op::BININT2 => Node::Int(input.uint::<2>()? as i64),
            op::BININT => Node::Int(i32::from_le_bytes(input.array()?).into()),
            op::LONG1 => text::int_from_bytes(input.counted::<1>()?),
            op::LONG4 => text::int_from_bytes(input.counted::<4>()?),
            op::INT | op::LONG => match input.text_line()? {
                "00" => return Ok(Id::FALSE),
                "01" => return Ok(Id::TRUE),
                digits => text::int_from_decimal(digits)?,
            },
            op::BINFLOAT => Node::Float(f64::from_be_bytes(input.array()?)),
            op::FLOAT => Node::Float(
                input
                    .text_line()?
                    .parse()
                    .map_err(|_| ErrorKind::Malformed("a float is not a number"))?,
            ),

            op::SHORT_BINUNICODE => text::unicode(input.counted::<1>()?)?,
            op::BINUNICODE => text::unicode(input.counted::<4>()?)?,
            op::BINUNICODE8 => text::unicode(input.counted::<8>()?)?,
            op::UNICODE => text::escaped_unicode(input.line()?)?,
            op::SHORT_BINSTRING => text::python2_string(input.counted::<1>()?),
            op::BINSTRING => text::python2_string(input.counted::<4>()?),
            op::STRING => text::quoted_string(input.line()?)?,
            op::SHORT_BINBYTES => Node::Bytes(input.counted::<1>()?.into()),
            op::BINBYTES => Node::Bytes(input.counted::<4>()?.into()),
            op::BINBYTES8 => Node::Bytes(input.counted::<8>()?.into()),
            op::BYTEARRAY8 => Node::ByteArray(input.counted::<8>()?.into()),

            op::TUPLE1..=op::TUPLE3 => {
                Node::Tuple(self.pop_many(usize::from(code - op::TUPLE1) + 1)?)
            }
            op::TUPLE => Node::Tuple(self.pop_marked()?),
            op::EMPTY_LIST => Node::List(Items::new()),
            op::LIST => Node::List(self.pop_marked()?),
            op::EMPTY_DICT => Node::Dict(Vec::new()),
            op::DICT => Node::Dict(pairs(&self.pop_marked()?)?.collect()),
            op::EMPTY_SET => Node::Set(Items::new()),
            op::FROZENSET => Node::FrozenSet(self.pop_marked()?),

            op::GLOBAL => return self.global_from_lines(),
            op::STACK_GLOBAL => return self.global_from_stack(),
            op::REDUCE => return self.reduce(),
            op::NEWOBJ => self.pop_object(Construction::New)?.into(),
            op::NEWOBJ_EX => {
                let kwargs = Some(self.pop()?);
                Object {
                    kwargs,
                    ..self.pop_object(Construction::New)?
                }
                .into()
            }
            op::INST | op::OBJ => self.python2_instance(code)?.into(),
            op::BINPERSID => Node::Persistent(self.pop()?),
            op::PERSID => Node::Persistent(self.graph.add_str(input.text_line()?)),

            op::EXT1 | op::EXT2 | op::EXT4 => {
                return Err(ErrorKind::Unsupported("copyreg extension codes"));
            }
            op::NEXT_BUFFER => return Err(ErrorKind::Unsupported("out-of-band buffers")),
            _ => return Err(ErrorKind::UnknownOpcode(code)),
        };
        Ok(self.graph.add(node))
    }

    /// Where the last `count` values start. They may not lie under a mark.
    #[inline(always)]
    fn start_of_last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack
            .len()
            .checked_sub(count)
            .filter(|&start| start >= floor)
            .ok_or(UNDERFLOW)
    }

    #[inline(always)]
    fn top(&self) -> Result<Id> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    #[inline(always)]
    fn pop(&mut self) -> Result<Id> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    #[inline(always)]
    fn pop_many(&mut self, count: usize) -> Result<Items> {
        let start = self.start_of_last(count)?;
        Ok(self.pop_from(start))
    }

    #[inline(always)]
    fn pop_from(&mut self, start: usize) -> Items {
        // A copy of fixed length takes no call.
        let popped = &self.stack[start..];
        let inline: [Id; 6] = std::array::from_fn(|at| popped.get(at).copied().unwrap_or(Id::NONE));
        let items = match popped.len() {
            len if len <= inline.len() => Items::from_buf_and_len(inline, len),
            _ => Items::from_slice(popped),
        };
        self.stack.truncate(start);
        items
    }

    #[inline(always)]
    fn pop_marked(&mut self) -> Result<Items> {
        let start = self
            .marks
            .pop()
            .ok_or(ErrorKind::Malformed("a mark is missing"))?;
        Ok(self.pop_from(start))
    }

    fn discard(&mut self) -> Result<()> {
        if self.marks.last() == Some(&self.stack.len()) {
            self.marks.pop();
            return Ok(());
        }
        let call = self.top()?;
        let is_effect = self.graph.object(call).is_some() && !self.is_replaced_by_twin(call)?;
        self.stack.pop();
        if is_effect {
            let top = self.top().ok();
            self.dropped.push(Dropped { call, top });
        }
        Ok(())
    }

    /// An object in a cycle through its own arguments is made twice. The pickle drops the second
    /// one, and fetches the first with its next instruction.
    fn is_replaced_by_twin(&self, dropped: Id) -> Result<bool> {
        let mut ahead = self.input.clone();
        let [code @ (op::GET | op::BINGET | op::LONG_BINGET)] = ahead.array()? else {
            return Ok(false);
        };
        let fetched = self.memo.get(memo_key(&mut ahead, code, &self.memo)?);
        let callable = |id| self.graph.object(id).map(|call| &self.graph[call.callable]);
        Ok(fetched.and_then(callable) == callable(dropped))
    }

    fn append(&mut self, new: Items) -> Result<()> {
        let target = self.top()?;
        match &mut self.graph[target] {
            Node::List(items) | Node::Set(items) => items.extend(new),
            Node::Object(object) => object.items.extend(new),
            _ => {
                return Err(ErrorKind::Malformed(
                    "items are added to a value that cannot hold them",
                ));
            }
        }
        Ok(())
    }

    fn set_items(&mut self, flat: &[Id]) -> Result<()> {
        let target = self.top()?;
        match &mut self.graph[target] {
            Node::Dict(entries) => entries.extend(pairs(flat)?),
            Node::Object(object) => object.entries.extend(pairs(flat)?),
            _ => {
                return Err(ErrorKind::Malformed(
                    "keys are set on a value that cannot hold them",
                ));
            }
        }
        Ok(())
    }

    fn set_state(&mut self, state: Id) -> Result<()> {
        let target = self.top()?;
        match &mut self.graph[target] {
            // An object in a cycle through its own arguments is given its state twice.
            Node::Object(object) => object.state = Some(state),
            _ => {
                return Err(ErrorKind::Malformed(
                    "state is set on a value that is not an object",
                ));
            }
        }
        Ok(())
    }

    fn global_from_lines(&mut self) -> Result<Id> {
        let (module, name) = (self.input.text_line()?, self.input.text_line()?);
        self.global(module, name)
    }

    fn global_from_stack(&mut self) -> Result<Id> {
        let (name, module) = (self.pop()?, self.pop()?);
        match (self.graph.str(module), self.graph.str(name)) {
            (Some(module), Some(name)) => self.global(&String::from(module), &String::from(name)),
            _ => Err(ErrorKind::Malformed("the name of a class is not a string")),
        }
    }

    fn global(&mut self, module: &str, name: &str) -> Result<Id> {
        if module.len() + name.len() > 1024 {
            return Err(ErrorKind::Limit("the length of a class name"));
        }
        Ok(self.graph.add_global(module, name))
    }

    #[inline(always)]
    fn pop_object(&mut self, construction: Construction) -> Result<Object> {
        let (args, callable) = (self.pop()?, self.pop()?);
        match self.graph[args] {
            Node::Tuple(_) => Ok(Object::new(construction, callable, args)),
            _ => Err(ErrorKind::Malformed(
                "the arguments of a call are not a tuple",
            )),
        }
    }

    fn reduce(&mut self) -> Result<Id> {
        let call = self.pop_object(Construction::Call)?;
        let value = match self.graph.global(call.callable) {
            Some(("_codecs", "encode")) => self.encoded_bytes(call.args),
            Some(("dill._dill" | "dill.dill", "_load_type")) => self.dill_type(call.args),
            _ => None,
        };
        Ok(value.unwrap_or_else(|| self.graph.add(call)))
    }

    /// dill spells a built-in type as a call of `_load_type` with its name.
    fn dill_type(&mut self, args: Id) -> Option<Id> {
        const DATA_TYPES: [&str; 15] = [
            "bool",
            "bytearray",
            "bytes",
            "complex",
            "dict",
            "float",
            "frozenset",
            "int",
            "list",
            "object",
            "range",
            "set",
            "slice",
            "str",
            "tuple",
        ];
        let graph = &*self.graph;
        let &[name] = graph.sequence(args)? else {
            return None;
        };
        let name = DATA_TYPES
            .into_iter()
            .find(|known| graph.str(name) == Some(known))?;
        Some(self.graph.add_global("builtins", name))
    }

    /// Before protocol 3, bytes are spelled `_codecs.encode(text, "latin1")`.
    fn encoded_bytes(&mut self, args: Id) -> Option<Id> {
        let graph = &*self.graph;
        let &[text, encoding] = graph.sequence(args)? else {
            return None;
        };
        if !matches!(graph.str(encoding)?, "latin1" | "latin-1") {
            return None;
        }
        if let Some(&bytes) = self.encoded.get(&text) {
            return Some(bytes);
        }
        let bytes: Option<Vec<u8>> = graph
            .str(text)?
            .chars()
            .map(|point| u8::try_from(point).ok())
            .collect();
        let bytes = self.graph.add(Node::Bytes(bytes?.into()));
        self.encoded.insert(text, bytes);
        Some(bytes)
    }

    fn python2_instance(&mut self, code: u8) -> Result<Object> {
        let named = (code == op::INST).then(|| self.global_from_lines());
        let (named, mut args) = (named.transpose()?, self.pop_marked()?);
        let class = match named {
            Some(class) => class,
            None if args.is_empty() => return Err(UNDERFLOW),
            None => args.remove(0),
        };
        let construction = if args.is_empty() {
            Construction::New
        } else {
            Construction::Call
        };
        Ok(Object::new(construction, class, self.graph.add_tuple(args)))
    }
}

#[inline(always)]
fn memo_key(input: &mut Input, code: u8, memo: &Memo) -> Result<usize> {
    match code {
        op::BINPUT | op::BINGET => input.uint::<1>(),
        op::LONG_BINPUT | op::LONG_BINGET => input.uint::<4>(),
        op::MEMOIZE => Ok(memo.count),
        _ => (input.text_line()?.parse())
            .map_err(|_| ErrorKind::Malformed("a memo key is not a number")),
    }
}

fn pairs(flat: &[Id]) -> Result<impl Iterator<Item = (Id, Id)>> {
    match flat.as_chunks() {
        (pairs, []) => Ok(pairs.iter().map(|&[key, value]| (key, value))),
        _ => Err(ErrorKind::Malformed("a key has no value")),
    }
}
