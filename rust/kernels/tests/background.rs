//! Background jobs keep to their share of the threads until someone waits for them.

use std::collections::HashSet;
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use tensorkeep_kernels::{Interrupted, pool};

const THREADS: usize = 8;

/// Ends only if all the threads work on it at once.
fn job_for_every_thread(on_start: impl Fn() + Sync) {
    let all = Barrier::new(THREADS);
    let work = |index| {
        if index == 0 {
            on_start();
        }
        all.wait();
        Ok::<_, Interrupted>(())
    };
    pool::try_for_each(0..THREADS, work).unwrap();
}

#[test]
fn background_jobs_keep_to_a_quarter_until_they_are_hurried() {
    pool::set_num_threads(THREADS);
    pool::set_background(true);
    let (working, most) = (Mutex::new(HashSet::new()), Mutex::new(0));
    let inner = |_| {
        let mut threads = working.lock().unwrap();
        threads.insert(thread::current().id());
        let mut most = most.lock().unwrap();
        *most = threads.len().max(*most);
        drop((threads, most));
        thread::sleep(Duration::from_millis(1));
        working.lock().unwrap().remove(&thread::current().id());
        Ok::<_, Interrupted>(())
    };
    pool::try_for_each(0..16, |_| pool::try_for_each(0..4, inner)).unwrap();
    assert!(*most.lock().unwrap() <= THREADS / 4);

    let started = Barrier::new(2);
    thread::scope(|scope| {
        let job = scope.spawn(|| {
            pool::set_background(true);
            job_for_every_thread(|| _ = started.wait());
        });
        started.wait();
        pool::hurrying(|| job.join()).unwrap();
    });

    pool::set_background(false);
    job_for_every_thread(|| {});
}
