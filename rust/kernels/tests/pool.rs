//! The contract of the pool, and the environment variables.

use std::cell::Cell;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Condvar, Mutex};
use std::{env, panic, thread};

use tensorkeep_kernels::{Interrupted, Kernels, check_environment, interrupt, pool};

const THREADS: usize = 4;

#[derive(Debug, PartialEq)]
enum Error {
    Item(usize),
    Interrupted,
}

impl From<Interrupted> for Error {
    fn from(_: Interrupted) -> Self {
        Self::Interrupted
    }
}

fn run(count: usize, work: impl Fn(usize) -> Result<(), Error> + Sync) -> Result<(), Error> {
    pool::set_num_threads(THREADS);
    pool::try_for_each(0..count, work)
}

fn sum_below(count: usize) -> usize {
    let sum = AtomicUsize::new(0);
    let outcome = run(count, |item| {
        sum.fetch_add(item, SeqCst);
        Ok(())
    });
    assert_eq!(outcome, Ok(()));
    sum.into_inner()
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::yield_now();
    }
}

/// Runs one of the ignored tests in a process of its own, and returns what it printed.
fn in_own_process(test: &str, variables: &[(&str, &str)]) -> String {
    let output = Command::new(env::current_exe().unwrap())
        .args([
            "--ignored",
            "--exact",
            "--nocapture",
            &format!("own_process::{test}"),
        ])
        .env_remove("TENSORKEEP_SIMD")
        .env_remove("TENSORKEEP_NUM_THREADS")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{output:?}"
    );
    printed
}

#[test]
fn an_item_may_wait_for_earlier_ones() {
    let (turn, advanced) = (Mutex::new(0), Condvar::new());
    let outcome = run(2000, |item| {
        *advanced
            .wait_while(turn.lock().unwrap(), |turn| *turn != item)
            .unwrap() += 1;
        advanced.notify_all();
        Ok(())
    });
    assert_eq!((outcome, turn.into_inner().unwrap()), (Ok(()), 2000));
}

#[test]
fn a_single_item_runs_on_the_caller() {
    let caller = thread::current().id();
    let outcome = run(1, |item| {
        if thread::current().id() == caller {
            Ok(())
        } else {
            Err(Error::Item(item))
        }
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn an_error_stops_an_endless_job() {
    let outcome = run(usize::MAX, |item| {
        if item == 100 {
            Err(Error::Item(item))
        } else {
            Ok(())
        }
    });
    assert_eq!(outcome, Err(Error::Item(100)));
}

#[test]
fn nested_jobs_from_many_threads_finish() {
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let outcome = run(50, |item| {
                    if sum_below(100) == 4950 {
                        Ok(())
                    } else {
                        Err(Error::Item(item))
                    }
                });
                assert_eq!(outcome, Ok(()));
            });
        }
    });
}

#[test]
fn an_interrupt_reaches_a_helper_while_the_caller_waits() {
    let (started, asked) = (AtomicBool::new(false), Cell::new(0));
    let outcome = interrupt::with_check(
        || asked.replace(asked.get() + 1) > 0,
        || {
            run(2, |item| {
                if item == 0 {
                    wait_until(|| started.load(SeqCst));
                    return Ok(());
                }
                started.store(true, SeqCst);
                run(usize::MAX, |_| Ok(()))
            })
        },
    );
    assert_eq!(outcome, Err(Error::Interrupted));
}

#[test]
fn only_the_innermost_check_is_asked() {
    interrupt::with_check(
        || true,
        || {
            assert_eq!(interrupt::with_check(|| false, interrupt::check), Ok(()));
            assert_eq!(interrupt::check(), Err(Interrupted));
        },
    );
    assert_eq!(interrupt::check(), Ok(()));
}

#[test]
fn a_panic_on_either_side_reaches_the_caller() {
    for culprit in [0, 1] {
        let both = Barrier::new(2);
        let outcome = panic::catch_unwind(|| {
            run(2, |item| {
                both.wait();
                if item == culprit {
                    panic::panic_any(item)
                } else {
                    Ok(())
                }
            })
        });
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&culprit));
        assert_eq!(sum_below(100), 4950);
    }
}

#[test]
fn a_job_does_not_wait_for_busy_helpers() {
    in_own_process("busy_helpers", &[]);
}

#[test]
fn a_job_runs_when_no_thread_can_start() {
    in_own_process(
        "without_threads",
        &[("RUST_MIN_STACK", "1000000000000000000")],
    );
}

#[test]
fn a_child_forked_during_a_job_gets_its_own_threads() {
    in_own_process("fork", &[]);
}

#[test]
fn the_environment_is_followed_or_reported() {
    let report = |variable, value| in_own_process("environment", &[(variable, value)]);
    assert!(report("TENSORKEEP_NUM_THREADS", "7").contains("7 threads"));
    assert!(
        report("TENSORKEEP_NUM_THREADS", "0").contains(r#"is "0", but must be a whole number"#)
    );
    assert!(report("TENSORKEEP_SIMD", "mmx").contains("this CPU supports: scalar"));
    for kernels in Kernels::available() {
        assert!(
            report("TENSORKEEP_SIMD", kernels.name())
                .contains(&format!("{} kernels", kernels.name()))
        );
    }
}

mod own_process {
    use super::*;

    /// Runs `body` on the caller while every helper is stuck in the same job.
    fn while_helpers_are_held(body: impl Fn() + Sync) -> Result<(), Error> {
        let (held, released) = (AtomicUsize::new(0), AtomicBool::new(false));
        run(THREADS, |item| {
            held.fetch_add(1, SeqCst);
            if item == 0 {
                wait_until(|| held.load(SeqCst) == THREADS);
                body();
                released.store(true, SeqCst);
            }
            wait_until(|| released.load(SeqCst));
            Ok(())
        })
    }

    #[test]
    #[ignore = "run by another test"]
    fn busy_helpers() {
        assert_eq!(
            while_helpers_are_held(|| assert_eq!(sum_below(100), 4950)),
            Ok(())
        );
    }

    #[test]
    #[ignore = "run by another test"]
    fn without_threads() {
        assert_eq!(sum_below(100), 4950);
    }

    #[test]
    #[ignore = "run by another test"]
    fn fork() {
        let child = Mutex::new(-1);
        // SAFETY: the child uses only the pool and the allocator, which both survive a fork.
        let outcome = while_helpers_are_held(|| *child.lock().unwrap() = unsafe { libc::fork() });
        let child = child.into_inner().unwrap();
        if child == 0 {
            let works =
                outcome == Err(Error::Interrupted) && while_helpers_are_held(|| ()) == Ok(());
            // SAFETY: this only ends the process.
            unsafe { libc::_exit(i32::from(!works)) };
        }
        let mut status = -1;
        // SAFETY: `status` is valid for the write.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!((outcome, status), (Ok(()), 0));
    }

    #[test]
    #[ignore = "run by another test"]
    fn environment() {
        match check_environment() {
            Ok(()) => println!(
                "{} threads, {} kernels",
                pool::num_threads(),
                Kernels::best().name()
            ),
            Err(error) => println!("{error}"),
        }
        assert_eq!(sum_below(100), 4950);
    }
}
