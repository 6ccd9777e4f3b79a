#![no_main]

use tensorkeep_pickle::{Graph, check_limits, read, write};

// What is written must read back whole.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut graph = Graph::default();
    if let Ok((root, _)) = read(&mut graph, data)
        && check_limits(&graph, root).is_ok()
        && let Ok(written) = write(&graph, root)
    {
        let (_, used) = read(&mut Graph::default(), &written).unwrap();
        assert_eq!(used, written.len());
    }
});
