//! The writer, and the limits that keep a small graph from being ruinous.

mod common;

use common::{seeded, show, shown};
use proptest::prelude::*;
use proptest::sample::Index;
use tensorkeep_pickle::ErrorKind::{Limit, Unsupported};
use tensorkeep_pickle::{Construction, Graph, Id, MAX_DEPTH, Node, Object, check_limits, write};

fn written(build: impl FnOnce(&mut Graph) -> Id) -> Vec<u8> {
    let mut graph = Graph::default();
    let root = build(&mut graph);
    write(&graph, root).unwrap()
}

fn scalar() -> impl Strategy<Value = Node> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..300);
    prop_oneof![
        (any::<i64>(), 0..64).prop_map(|(bits, shift)| Node::Int(bits >> shift)),
        any::<f64>().prop_map(Node::Float),
        any::<String>().prop_map(|text| Node::Str(text.into())),
        bytes().prop_map(|bytes| Node::Bytes(bytes.into())),
        bytes().prop_map(|high| Node::BigInt([vec![0; 8], high, vec![1]].concat().into())),
    ]
}

/// Containers of the scalars and of one another. Lists and dicts may close cycles.
fn tangle(scalars: Vec<Node>, containers: &[(u8, Vec<Index>)]) -> (Graph, Id) {
    let mut graph = Graph::default();
    let mut ids: Vec<_> = scalars.into_iter().map(|node| graph.add(node)).collect();
    let (class, first) = (graph.add_global("m", "C"), ids.len());
    ids.extend(containers.iter().map(|_| graph.add(Node::None)));
    for (at, (kind, members)) in (first..).zip(containers) {
        let among = |ids: &[Id]| members.iter().map(|it| *it.get(ids)).collect::<Vec<_>>();
        let (any, earlier) = (among(&ids), among(&ids[..at]));
        graph[ids[at]] = match kind {
            0 => Node::List(any.into()),
            1 => Node::Dict(among(&ids[..first]).into_iter().zip(any).collect()),
            2 => Node::Tuple(earlier.into()),
            _ => Node::from(Object {
                state: any.first().copied(),
                items: earlier,
                ..Object::new(Construction::New, class, Id::EMPTY_TUPLE)
            }),
        };
    }
    (graph, ids[ids.len() - 1])
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn values_sharing_and_cycles_come_back(
        scalars in prop::collection::vec(scalar(), 1..6),
        containers in prop::collection::vec(
            (0..4_u8, prop::collection::vec(any::<Index>(), 0..6)),
            0..8,
        ),
    ) {
        let (graph, root) = tangle(scalars, &containers);
        prop_assert_eq!(shown(&write(&graph, root).unwrap()), show(&graph, root));
    }
}

#[test]
fn integers_take_their_shortest_form() {
    let cases: [(i64, &[u8]); 5] = [
        (255, b"K\xff"),
        (256, b"M\0\x01"),
        (65536, b"J\0\0\x01\0"),
        (-1, b"J\xff\xff\xff\xff"),
        (1 << 31, b"\x8a\x08\0\0\0\x80\0\0\0\0"),
    ];
    for (value, spelled) in cases {
        let expected = [b"\x80\x02", spelled, b"."].concat();
        assert_eq!(written(|graph| graph.add_int(value)), expected);
    }
}

#[test]
fn what_protocol_2_lacks_is_spelled_as_a_call() {
    let one = Graph::default().add_int(1);
    let cases = [
        (Node::Set(vec![one].into()), "__builtin__.set([1])"),
        (
            Node::FrozenSet(vec![one].into()),
            "__builtin__.frozenset([1])",
        ),
        (
            Node::ByteArray(b"a"[..].into()),
            "__builtin__.bytearray(b'a')",
        ),
    ];
    for (node, expected) in cases {
        assert_eq!(shown(&written(|graph| graph.add(node))), expected);
    }
    let nested = written(|graph| graph.add_global("m", "Outer.Inner"));
    assert_eq!(shown(&nested), "__builtin__.getattr(m.Outer, 'Inner')");
}

#[test]
fn setters_effects_and_persistent_ids_come_back() {
    for pickle in [
        &b"cm\nC\n)Rq\0cm\nf\nh\0K\x01\x86R0."[..],
        b"cm\nC\n)Rq\0cm\nf\nh\0\x85R0.",
        b"cm\nC\n)}\x92K\x01K\x02s.",
        b"K\x07Q.",
    ] {
        let again = written(|graph| tensorkeep_pickle::read(graph, pickle).unwrap().0);
        assert_eq!(shown(&again), shown(pickle));
    }
}

#[test]
fn more_than_256_values_can_be_shared() {
    let mut graph = Graph::default();
    let lists: Vec<_> = (0..300)
        .map(|_| graph.add(Node::List(vec![].into())))
        .collect();
    let root = graph.add_tuple(lists.repeat(2));
    assert_eq!(shown(&write(&graph, root).unwrap()), show(&graph, root));
}

#[test]
fn a_copied_value_is_not_shared_but_its_parts_are() {
    let mut graph = Graph::default();
    let part = graph.add(Node::List(vec![].into()));
    let copied = graph.add(Node::List(vec![part].into()));
    let root = graph.add_tuple(vec![copied, copied]);
    assert_eq!(shown(&write(&graph, root).unwrap()), "([[]], @0)");
    let pickle = tensorkeep_pickle::write_with_copies(&graph, root, &[copied]).unwrap();
    assert_eq!(shown(&pickle), "([[]], [@1])");
}

#[test]
fn what_no_pickle_can_hold_is_refused() {
    let mut graph = Graph::default();
    for root in [graph.add(Node::External(0)), graph.add_global("m", "a\nb")] {
        assert!(matches!(
            write(&graph, root).unwrap_err().kind,
            Unsupported(_)
        ));
    }
}

/// Tuples around one another, each of which holds the next `width` times.
fn nested(graph: &mut Graph, inner: Id, depth: usize, width: usize) -> Id {
    (0..depth).fold(inner, |inner, _| graph.add_tuple(vec![inner; width]))
}

fn on_stack_of<T: Send>(size: usize, work: impl FnOnce() -> T + Send) -> T {
    let thread = std::thread::Builder::new().stack_size(size);
    std::thread::scope(|scope| thread.spawn_scoped(scope, work).unwrap().join().unwrap())
}

#[test]
fn nesting_has_a_limit() {
    let mut graph = Graph::default();
    let deepest = nested(&mut graph, Id::NONE, MAX_DEPTH, 1);
    let too_deep = nested(&mut graph, deepest, 1, 1);
    let absurd = nested(&mut graph, deepest, 100_000, 1);
    // The walk meets the lower half first near the top, and must add its height later.
    let lower = nested(&mut graph, Id::NONE, 600, 1);
    let upper = nested(&mut graph, lower, 600, 1);
    let by_sharing = graph.add_tuple(vec![lower, upper]);
    on_stack_of(16 << 20, || {
        assert_eq!(check_limits(&graph, deepest), Ok(()));
        assert!(write(&graph, deepest).is_ok());
        for root in [too_deep, absurd, by_sharing] {
            assert!(matches!(check_limits(&graph, root), Err(Limit(_))));
        }
        assert!(matches!(write(&graph, absurd).unwrap_err().kind, Limit(_)));
    });
}

#[test]
fn a_small_stack_gives_an_error_and_no_overflow() {
    let mut graph = Graph::default();
    let root = nested(&mut graph, Id::NONE, MAX_DEPTH, 1);
    let too_small = || Limit("nesting that this thread's stack can hold");
    on_stack_of(64 << 10, || {
        assert_eq!(check_limits(&graph, root), Err(too_small()));
        assert_eq!(write(&graph, root).unwrap_err().kind, too_small());
    });
}

#[test]
fn a_key_that_would_never_finish_hashing_is_refused() {
    let mut graph = Graph::default();
    let doubling = nested(&mut graph, Id::NONE, 60, 2);
    let as_value = graph.add(Node::Dict(vec![(Id::NONE, doubling)]));
    assert_eq!(check_limits(&graph, as_value), Ok(()));
    assert!(write(&graph, as_value).unwrap().len() < 1000);
    for holder in [
        Node::Dict(vec![(doubling, Id::NONE)]),
        Node::Set(vec![doubling].into()),
    ] {
        let root = graph.add(holder);
        let refusal = Limit("shared references inside keys");
        assert_eq!(check_limits(&graph, root), Err(refusal));
    }
}
