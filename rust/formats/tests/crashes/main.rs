//! Whatever fails and whenever the power goes, a save leaves the old or the new state whole, and
//! one that returned leaves the new.

mod checker;
mod disk;
mod saves;
mod tree;

use std::path::Path;

use checker::Found::{Nothing, Version};
use checker::{Checker, Found, Scenario, read};
use disk::{FileSystem, Setup, SimulatedDisk};
use saves::Save;
use tensorkeep_formats::{ErrorKind, Result};
use tensorkeep_store::Location;
use tree::Image;

static FIRST: [&[Found]; 2] = [&[Nothing], &[Version(1)]];
static REPLACEMENT: [&[Found]; 2] = [&[Version(1)], &[Version(2)]];
/// An old step and a new one, on the way from the first to the second.
static PRUNING: [&[Found]; 3] = [
    &[Version(1), Nothing],
    &[Version(1), Version(2)],
    &[Nothing, Version(2)],
];

fn image(prepare: impl FnOnce(&Location) -> Result<()>) -> Image {
    let disk = SimulatedDisk::new(&Image::new(), Setup::default());
    prepare(&disk.root()).unwrap();
    disk.image()
}

fn check(scenario: Scenario) {
    Checker::new(&scenario).assert_survives_everything();
}

fn check_replacement(name: &str, old: Save, new: Save) {
    check(Scenario {
        before: image(|root| old(&root.join(name), 1)),
        save: &|root| new(&root.join(name), 2),
        names: &[name],
        allowed: &REPLACEMENT,
    });
}

fn check_first(name: &str, save: Save) {
    check(Scenario {
        before: Image::new(),
        save: &|root| save(&root.join(name), 1),
        names: &[name],
        allowed: &FIRST,
    });
}

fn set_in(folder: &Location, version: u8) -> Result<()> {
    saves::set(&folder.join("model.safetensors"), version)
}

fn lone_step(target: &Location, version: u8) -> Result<()> {
    saves::step(target, version, &[target.name().unwrap()])
}

#[test]
fn a_first_file() {
    check_first("a.pt", saves::file);
}

#[test]
fn a_file_replaces_a_file() {
    for name in ["a.pt", "a.safetensors", "a.tk"] {
        check_replacement(name, saves::file, saves::file);
    }
}

#[test]
fn a_first_set() {
    check_first("a.safetensors", saves::set);
    check_first("new", set_in);
}

#[test]
fn sets_and_files_replace_one_another() {
    check_replacement("a.safetensors", saves::set, saves::set);
    check_replacement("a.safetensors", saves::file, saves::set);
    check_replacement("a.safetensors", saves::set, saves::file);
}

#[test]
fn shards_that_another_index_lists_stay() {
    let mut before = image(|root| saves::set(&root.join("a.safetensors"), 1));
    let index = before[Path::new("/a.safetensors.index.json")].clone();
    before.insert("/b.safetensors.index.json".into(), index);
    check(Scenario {
        before,
        save: &|root| saves::set(&root.join("a.safetensors"), 2),
        names: &["a.safetensors", "b.safetensors"],
        allowed: &[&[Version(1), Version(1)], &[Version(2), Version(1)]],
    });
}

#[test]
fn a_first_distributed_checkpoint() {
    check_first("a", saves::dcp);
}

#[test]
fn a_distributed_checkpoint_replaces_another_or_a_set() {
    check_replacement("a", saves::dcp, saves::dcp);
    check_replacement("a", set_in, saves::dcp);
}

#[test]
fn a_first_step() {
    check_first("run/1.pt", lone_step);
    check_first("run/1", lone_step);
}

fn check_pruning(before: Image, old: &str, new: &str) {
    check(Scenario {
        before,
        save: &|root| saves::step(&root.join("run").join(new), 2, &[old]),
        names: &[&format!("run/{old}"), &format!("run/{new}")],
        allowed: &PRUNING,
    });
}

fn run_with(step: &str) -> Image {
    image(|root| lone_step(&root.join("run").join(step), 1))
}

#[test]
fn a_step_file_is_durable_before_the_last_is_pruned() {
    for (old, new) in [("1.pt", "2.pt"), ("1.pt", "2.tk"), ("1", "2.pt")] {
        check_pruning(run_with(old), old, new);
    }
}

#[test]
fn a_step_folder_is_durable_before_the_last_is_pruned() {
    check_pruning(run_with("1"), "1", "2");
}

#[test]
fn step_folders_come_and_go_among_other_files() {
    let mut before = run_with("1");
    before.insert("/run/2".into(), None);
    for sample in ["/run/1/sample.png", "/run/2/sample.png"] {
        before.insert(sample.into(), Some(vec![7]));
    }
    check_pruning(before, "1", "2");
}

#[test]
fn a_step_saved_again_does_not_prune_itself() {
    check_replacement("run/1.pt", lone_step, lone_step);
    check_replacement("run/1", lone_step, lone_step);
}

/// A whole step, and then each as a delta of the one before. All hold the same values, so that no
/// delta can be read without its base.
fn run_with_chain(steps: &[&str]) -> Image {
    image(|root| {
        let bases = [None].into_iter().chain(steps.iter().copied().map(Some));
        let mut pairs = steps.iter().zip(bases);
        pairs.try_for_each(|(step, base)| {
            saves::step_against(&root.join("run").join(step), 1, base, &[])
        })
    })
}

#[test]
fn a_delta_step_is_whole_or_absent() {
    for (base, new) in [("1.pt", "2.tk"), ("1", "2")] {
        check(Scenario {
            before: run_with(base),
            save: &|root| saves::step_against(&root.join("run").join(new), 2, Some(base), &[]),
            names: &[&format!("run/{base}"), &format!("run/{new}")],
            allowed: &PRUNING[..2],
        });
    }
}

#[test]
fn a_delta_is_gone_before_its_base() {
    for [base, delta, new] in [["1.pt", "2.tk", "3.pt"], ["1", "2", "3"]] {
        let names = [base, delta, new].map(|step| format!("run/{step}"));
        check(Scenario {
            before: run_with_chain(&[base, delta]),
            save: &|root| saves::step(&root.join("run").join(new), 2, &[delta, base]),
            names: &names.each_ref().map(String::as_str),
            allowed: &[
                &[Version(1), Version(1), Nothing],
                &[Version(1), Version(1), Version(2)],
                &[Version(1), Nothing, Version(2)],
                &[Nothing, Nothing, Version(2)],
            ],
        });
    }
}

#[test]
fn a_delta_is_whole_before_its_base_is_saved_again() {
    let names = ["run/1.pt", "run/2.tk", "run/3.tk"];
    check(Scenario {
        before: run_with_chain(&["1.pt", "2.tk", "3.tk"]),
        save: &|root| {
            lone_step(&root.join(names[1]), 1)?;
            lone_step(&root.join(names[0]), 2)
        },
        names: &names,
        allowed: &[
            &[Version(1), Version(1), Version(1)],
            &[Version(2), Version(1), Version(1)],
        ],
    });
}

#[test]
fn a_folder_stays_a_sound_base_while_it_is_made_whole() {
    check(Scenario {
        before: run_with_chain(&["1", "2", "3"]),
        save: &|root| saves::dcp(&root.join("run/2"), 1),
        names: &["run/2", "run/3"],
        allowed: &[&[Version(1), Version(1)]],
    });
}

#[test]
fn without_renames_a_new_name_is_saved_and_an_old_one_is_kept() {
    let setup = Setup {
        file_system: FileSystem::WithoutRename,
        ..Setup::default()
    };
    let targets: [(&str, Save); 5] = [
        ("a.pt", saves::file),
        ("a", set_in),
        ("a", saves::dcp),
        ("run/1.pt", lone_step),
        ("run/1", lone_step),
    ];
    for (name, save) in targets {
        let disk = SimulatedDisk::new(&Image::new(), setup);
        save(&disk.root().join(name), 1).unwrap();
        let before = disk.image();
        let error = save(&disk.root().join(name), 2).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::NoSafeSave(advice) if advice.contains("s3://")));
        assert_eq!(read(&disk.root().join(name)), Version(1));
        assert!(disk.image() == before, "{:?}", disk.image().keys());
    }
}

#[test]
fn the_checker_notices_any_sync_that_is_dropped() {
    let targets: [(&str, Save); 3] = [("a.pt", saves::file), ("a", set_in), ("a", saves::dcp)];
    for (name, save) in targets {
        let first = Scenario {
            before: Image::new(),
            save: &|root| save(&root.join(name), 1),
            names: &[name],
            allowed: &FIRST,
        };
        let second = Scenario {
            before: image(first.save),
            save: &|root| save(&root.join(name), 2),
            allowed: &REPLACEMENT,
            ..first
        };
        Checker::new(&first).assert_needs_every_sync();
        Checker::new(&second).assert_needs_every_sync();
    }
    let pruning = Scenario {
        before: run_with("1.pt"),
        save: &|root| saves::step(&root.join("run/2.pt"), 2, &["1.pt"]),
        names: &["run/1.pt", "run/2.pt"],
        allowed: &PRUNING,
    };
    Checker::new(&pruning).assert_needs_every_sync();
}
