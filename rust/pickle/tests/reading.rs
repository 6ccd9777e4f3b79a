//! The reader, on Python's own streams and on malformed ones.

mod common;

use common::{seeded, show, shown};
use proptest::prelude::*;
use tensorkeep_pickle::ErrorKind::{self, Limit, Malformed, Truncated, UnknownOpcode, Unsupported};
use tensorkeep_pickle::{Graph, check_limits, read, read_growing, write};

/// From `streams/make.py`.
const STREAMS: [&[u8]; 6] = [
    include_bytes!("streams/protocol-0.bin"),
    include_bytes!("streams/protocol-1.bin"),
    include_bytes!("streams/protocol-2.bin"),
    include_bytes!("streams/protocol-3.bin"),
    include_bytes!("streams/protocol-4.bin"),
    include_bytes!("streams/protocol-5.bin"),
];

/// Instructions that those streams lack.
const RARE: &[(&[u8], &str)] = &[
    (b"S'a\\x41\\n'\n.", "'aA\\n'"),
    (b"U\x01\xff.", "b'\\xff'"),
    (b"T\x02\0\0\0hi.", "'hi'"),
    (b"L-5L\n.", "-5"),
    (b"\x8b\x02\0\0\0\0\x80.", "-32768"),
    (b"\x8a\x00.", "0"),
    (b"\x8d\x01\0\0\0\0\0\0\0a.", "'a'"),
    (b"B\x01\0\0\0a.", "b'a'"),
    (b"\x8e\x01\0\0\0\0\0\0\0a\x98.", "b'a'"),
    (b"\x96\x01\0\0\0\0\0\0\0a.", "array'a'"),
    (b"(K\x01\x91.", "frozenset{1}"),
    (b"]2\x86.", "([], @0)"),
    (b"N(K\x011(0.", "None"),
    (b"]r\xff\xff\xff\xffj\xff\xff\xff\xff\x86.", "([], @0)"),
    (b"Pkey\n.", "persistent 'key'"),
    (b"K\x07Q.", "persistent 7"),
    (b"(K\x01im\nC\n.", "m.C(1)"),
    (b"(cm\nC\no.", "new m.C()"),
    (b"cm\nC\n)}\x92K\x01a.", "new m.C()<kwargs {}><items 1>"),
    (b"cdill._dill\n_load_type\nVint\n\x85R.", "builtins.int"),
    // A call that is made for its effect, and one that sets the state.
    (b"cm\nC\n)Rq\0cm\nf\nh\0\x85R0.", "m.C()<effects m.f(@0)>"),
    (
        b"cm\nC\n)Rq\0cm\nf\nh\0K\x01\x86R0.",
        "m.C()<state 1><setter m.f>",
    ),
    // The second copy of an object in a cycle is no effect.
    (b"cm\nC\nq\0)Rq\x01h\0)R0h\x01\x86.", "(m.C(), @0)"),
];

fn failure(pickle: &[u8]) -> ErrorKind {
    let mut graph = Graph::default();
    let error = read(&mut graph, pickle).unwrap_err();
    assert_eq!(graph.len(), Graph::default().len());
    assert!(error.offset <= pickle.len());
    error.kind
}

fn sound_pickles() -> impl Iterator<Item = &'static [u8]> {
    STREAMS.into_iter().chain(RARE.iter().map(|row| row.0))
}

#[test]
fn every_protocol_gives_the_same_data() {
    let data = concat!(
        "{'constants': (None, true, false, ()), ",
        "'integers': [0, 255, 256, 65536, -1, 2147483648, -9223372036854775808, ",
        "big[0, 0, 0, 0, 0, 0, 0, 0, 1]], 'floats': [0.5, -1e300, inf], ",
        r"'text': ['', 'a\n\\b', 'é€😀', s'\xed\xa0\x80'], 'bytes': b'\x00\xff', ",
        "'tuples': [(1), (1, 2), (1, 2, 3), (1, 2, 3, 4, 5, 6, 7)], ",
        "'twice': [['shared'], @6], 'cycle': [@7], ",
        "'ordered': collections.OrderedDict()<entries 'a': 1>",
    );
    for (protocol, stream) in STREAMS.into_iter().enumerate() {
        let set = match protocol {
            0..=2 => "__builtin__.set([1])",
            3 => "builtins.set([1])",
            _ => "set{1}",
        };
        let object = match protocol {
            0 | 1 => "copy_reg._reconstructor(__main__.Point, __builtin__.object, None)",
            _ => "new __main__.Point()",
        };
        let expected = format!("{data}, 'set': {set}, 'object': {object}<state {{'x': 1}}>}}");
        assert_eq!(shown(stream), expected, "protocol {protocol}");
    }
}

#[test]
fn rare_instructions() {
    for (pickle, expected) in RARE {
        assert_eq!(shown(pickle), *expected);
    }
}

#[test]
fn what_follows_a_pickle_is_left() {
    let (_, used) = read(&mut Graph::default(), b"K\x01.\xffrest").unwrap();
    assert_eq!(used, 3);
}

#[test]
fn every_prefix_is_truncated_and_asks_for_no_more_than_there_is() {
    for pickle in sound_pickles() {
        for len in 0..pickle.len() {
            let Truncated { needed } = failure(&pickle[..len]) else {
                panic!("{} is not truncated", pickle[..len].escape_ascii());
            };
            assert!(len < needed && needed <= pickle.len());
        }
    }
}

#[test]
fn a_pickle_may_arrive_a_byte_at_a_time() {
    for pickle in sound_pickles() {
        let mut graph = Graph::default();
        let one_more = |bytes: &mut Vec<u8>, _| {
            bytes.push(pickle[bytes.len()]);
            true
        };
        let (root, used) = read_growing(&mut graph, &mut Vec::new(), one_more).unwrap();
        assert_eq!((show(&graph, root), used), (shown(pickle), pickle.len()));
    }
}

#[test]
fn a_pickle_that_stops_growing_is_truncated() {
    let mut graph = Graph::default();
    let error = read_growing(&mut graph, &mut b"]]X\x05\0\0\0a".to_vec(), |_, _| false);
    assert_eq!(error.unwrap_err().kind, Truncated { needed: 12 });
    assert_eq!(graph.len(), Graph::default().len());
}

#[test]
fn malformed_pickles_say_what_is_wrong() {
    let cases: &[(&[u8], &str)] = &[
        (b".", "the stack is empty"),
        (b"N(\x85.", "the stack is empty"),
        (b"(o.", "the stack is empty"),
        (b"Nt.", "a mark is missing"),
        (b"h\x00.", "a memo entry is missing"),
        (b"Npx\n.", "a memo key is not a number"),
        (b"}(Nu.", "a key has no value"),
        (b"NNa.", "items are added to a value that cannot hold them"),
        (b"]NNs.", "keys are set on a value that cannot hold them"),
        (
            b"cm\nC\n}b.",
            "state is set on a value that is not an object",
        ),
        (b"cm\nf\n]R.", "the arguments of a call are not a tuple"),
        (b"NN\x93.", "the name of a class is not a string"),
        (b"Ix\n.", "an integer is not a number"),
        (b"Fx\n.", "a float is not a number"),
        (b"\x8c\x01\xff.", "a string is not UTF-8"),
        (b"c\xff\nC\n.", "a line is not UTF-8"),
        (b"Sa\n.", "a string is not quoted"),
        (b"S'\\x4'\n.", "a string has a bad escape"),
        (b"V\\U00110000\n.", "a string has a bad escape"),
    ];
    for (pickle, cause) in cases {
        assert_eq!(
            failure(pickle),
            Malformed(cause),
            "{}",
            pickle.escape_ascii()
        );
    }
    assert_eq!(failure(b"\xff"), UnknownOpcode(0xff));
    for pickle in [&b"\x80\x06N."[..], b"\x82\x01.", b"\x97."] {
        assert!(matches!(failure(pickle), Unsupported(_)));
    }
}

#[test]
fn a_huge_length_allocates_nothing() {
    let needed = usize::MAX;
    assert_eq!(
        failure(&[&[0x8e], &[0xff; 8][..]].concat()),
        Truncated { needed }
    );
}

#[test]
fn long_numbers_and_names_are_refused() {
    for (start, len, end) in [("I", 4301, "\n."), ("cm\n", 1024, "\n.")] {
        let pickle = |len| format!("{start}{}{end}", "1".repeat(len));
        assert!(matches!(failure(pickle(len).as_bytes()), Limit(_)));
        assert!(read(&mut Graph::default(), pickle(len - 1).as_bytes()).is_ok());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_stream_is_refused_or_can_be_written_again(
        protocol in 0..STREAMS.len(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let (mut bytes, mut graph) = (STREAMS[protocol].to_vec(), Graph::default());
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        match read(&mut graph, &bytes) {
            Err(_) => prop_assert_eq!(graph.len(), Graph::default().len()),
            Ok((root, _)) => {
                prop_assert_eq!(check_limits(&graph, root), Ok(()));
                if let Ok(written) = write(&graph, root) {
                    prop_assert_eq!(read(&mut graph, &written).unwrap().1, written.len());
                }
            }
        }
    }
}
