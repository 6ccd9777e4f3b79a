use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tensorkeep_buffer::Buffer;
use tensorkeep_transport::{Inbox, Mirror, Outbox, Permutation, Received, SHARED_FROM, Twister};

fn connect() -> (Outbox, Inbox) {
    let (worker, parent) = UnixStream::pair().unwrap();
    (
        Outbox::new(worker.into()).unwrap(),
        Inbox::new(parent.into()),
    )
}

fn receive_shared(inbox: &mut Inbox) -> Buffer {
    match inbox.receive().unwrap().unwrap().pop() {
        Some(Received::Shared(buffer)) => buffer,
        _ => panic!("the part is not in shared memory"),
    }
}

fn round_trip(outbox: &Outbox, inbox: &mut Inbox, byte: u8) -> Buffer {
    inbox.send(b"task").unwrap();
    assert_eq!(outbox.receive().unwrap(), b"task");
    outbox
        .send(vec![outbox.stage(&vec![byte; SHARED_FROM]).unwrap()])
        .unwrap();
    receive_shared(inbox)
}

#[test]
fn a_slot_is_reused_only_after_its_last_view() {
    let (outbox, mut inbox) = connect();
    let first = round_trip(&outbox, &mut inbox, 1);
    let (address, slice) = (first.as_ptr(), first.slice(5..9).unwrap());
    drop(first);
    let kept: Vec<_> = (2..100)
        .map(|byte| round_trip(&outbox, &mut inbox, byte))
        .collect();
    assert_eq!(slice.as_slice(), [1; 4]);
    assert!(
        kept.iter()
            .zip(2..)
            .all(|(buffer, byte)| buffer.as_slice() == [byte; SHARED_FROM])
    );
    drop(slice);
    assert_eq!(round_trip(&outbox, &mut inbox, 0).as_ptr(), address);
}

#[test]
fn allocated_memory_is_copied_only_if_the_worker_keeps_it() {
    for keep in [false, true] {
        let (outbox, mut inbox) = connect();
        let memory = outbox.allocate(SHARED_FROM).unwrap();
        let (address, part) = (
            memory.as_ptr().cast_mut(),
            outbox.stage(memory.as_slice()).unwrap(),
        );
        let _kept = keep.then_some(memory);
        outbox.send(vec![part]).unwrap();
        let received = receive_shared(&mut inbox);
        // SAFETY: the arena still maps the slot, and no slice of it is in use.
        unsafe { address.write(7) };
        assert_eq!(received.as_slice()[0], if keep { 0 } else { 7 });
    }
}

#[test]
fn many_small_parts_do_not_fill_the_socket() {
    let (outbox, mut inbox) = connect();
    let parts = (0..=255).map(|byte| outbox.stage(&[byte; 8000]).unwrap());
    outbox.send(parts.collect()).unwrap();
    let parts = inbox.receive().unwrap().unwrap();
    assert_eq!(parts.len(), 256);
    for (part, byte) in parts.iter().zip(0..=255) {
        assert!(matches!(part, Received::Copied(bytes) if bytes == &[byte; 8000]));
    }
}

#[test]
fn the_twister_gives_the_standard_ten_thousandth_value() {
    let mut twister = Twister::from_seed(5489);
    twister.discard(9000);
    let mut twister = Twister::from_state(&twister.state()).unwrap();
    assert_eq!(
        (0..1000).map(|_| twister.next_u32()).last(),
        Some(4_123_659_995)
    );
}

#[test]
fn a_shift_and_a_change_make_a_small_delta() {
    let mut twister = Twister::from_seed(1);
    let mut bytes: Vec<u8> = (0..1 << 20).map(|_| twister.next_u32() as u8).collect();
    let mut mirror = Mirror::default();
    mirror.update(&[Some(&bytes)]).unwrap();
    bytes.insert(100, 1);
    bytes[500_000] ^= 1;
    assert!(mirror.update(&[Some(&bytes)]).unwrap().len() < 400);
    assert_eq!(mirror.pieces(), [bytes]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn mirrors_stay_equal(
        mut bytes in prop::collection::vec(0u8..3, 0..3000),
        edits in prop::collection::vec((0usize..3000, 0usize..200, prop::collection::vec(any::<u8>(), 0..100)), 1..8),
    ) {
        let (mut sender, mut receiver) = (Mirror::default(), Mirror::default());
        for (at, removed, inserted) in edits {
            let at = at.min(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), inserted);
            let pieces: Vec<_> = bytes.chunks(1100).map(Some).collect();
            receiver.apply(&sender.update(&pieces).unwrap()).unwrap();
            prop_assert_eq!(&receiver.pieces().concat(), &bytes);
        }
    }

    #[test]
    fn a_permutation_read_in_parts_is_the_plain_shuffle(len in 0usize..2000, part in 1usize..700, seed: u64) {
        let (mut ours, mut plain) = (Twister::from_seed(seed), Twister::from_seed(seed));
        let mut permutation = Permutation::new(len, &mut ours).unwrap();
        let mut expected: Vec<_> = (0..len).collect();
        for at in 0..len.saturating_sub(1) {
            expected.swap(at, at + plain.next_u32() as usize % (len - at));
        }
        let parts = (0..len).step_by(part).flat_map(|at| permutation.entries(at, at + part, 1).unwrap());
        prop_assert_eq!(parts.collect::<Vec<_>>(), expected);
        prop_assert_eq!(ours.state(), plain.state());
    }
}
