//! Whatever fails and whenever the power goes, a save leaves the old or the new state whole, and
//! one that returned leaves the new.

mod checker;
mod disk;

use std::ops::Range;
use std::path::{Path, PathBuf};

use checker::Found::{Nothing, Version};
use checker::{Checker, Found, Scenario, TENSOR_SIZE, TENSORS};
use disk::{Image, Setup, SimulatedDisk};
use tensorkeep_buffer::Arena;
use tensorkeep_formats::output::{self, Draft};
use tensorkeep_formats::sharded::{self, Shard};
use tensorkeep_formats::{
    Contents, Layout, Metadata, Progress, Result, Storage, Tensor, safetensors, tk, torch,
};
use tensorkeep_kernels::DType;
use tensorkeep_pickle::Node;
use tensorkeep_transform::Pipeline;

/// An old step and a new one, on the way from the first to the second.
static PRUNING: [&[Found]; 3] = [
    &[Version(1), Nothing],
    &[Version(1), Version(2)],
    &[Nothing, Version(2)],
];

/// Some of the tensors of a state, in the format that `name` asks for.
fn draft(name: &str, version: u8, tensors: Range<usize>) -> Result<Box<dyn Draft>> {
    let mut entries = Vec::new();
    for number in tensors {
        let storage = Storage::Memory(vec![version; TENSOR_SIZE].into());
        let tensor = Tensor::new(
            DType::UInt8,
            Layout::row_major(vec![TENSOR_SIZE].into())?,
            storage,
        )?;
        entries.push((number.to_string(), tensor.into()));
    }
    if name.ends_with(".safetensors") {
        return Ok(Box::new(safetensors::draft(
            &entries,
            &Metadata::new(),
            None,
        )?));
    }
    let mut contents = Contents::default();
    let add = |(name, entry): (String, _)| (contents.graph.add_str(&name), contents.add(entry));
    let dict = Node::Dict(entries.into_iter().map(add).collect());
    let root = contents.graph.add(dict);
    Ok(if name.ends_with(".tk") {
        Box::new(tk::draft(contents, root, None, Pipeline::new(vec![])?)?)
    } else {
        Box::new(torch::draft(contents, root, None)?)
    })
}

fn path(name: &str) -> PathBuf {
    Path::new("/run").join(name)
}

fn save_file(disk: &SimulatedDisk, name: &str, version: u8) -> Result<()> {
    let draft = draft(name, version, 0..TENSORS)?;
    output::save(disk, &path(name), &*draft, true, &Progress::default())
}

fn save_set(disk: &SimulatedDisk, name: &str, version: u8) -> Result<()> {
    let halves = [0..TENSORS / 2, TENSORS / 2..TENSORS];
    let drafts = halves
        .clone()
        .map(|half| draft(name, version, half).unwrap());
    let shards = [0, 1].map(|half| Shard {
        names: halves[half].clone().map(|n| n.to_string()).collect(),
        draft: &*drafts[half],
    });
    sharded::save(disk, &path(name), &shards, 0, true, &Progress::default())
}

/// What a Checkpointer does to save a step. A failure to prune counts as a failure here.
fn commit(disk: &SimulatedDisk, name: &str, version: u8, obsolete: &[&str]) -> Result<()> {
    let mut draft = draft(name, version, 0..TENSORS)?;
    output::snapshot(&mut *draft, &mut Arena::default())?;
    output::sweep(disk, &path(""))?;
    let obsolete: Vec<_> = obsolete.iter().copied().map(path).collect();
    let leftovers = output::commit(disk, &path(name), &*draft, &obsolete, &Progress::default())?;
    leftovers.into_iter().next().map_or(Ok(()), Err)
}

fn image(prepare: impl FnOnce(&SimulatedDisk) -> Result<()>) -> Image {
    let disk = SimulatedDisk::new(&Image::new(), Setup::default());
    prepare(&disk).unwrap();
    disk.image()
}

fn check(scenario: Scenario) {
    Checker::new(&scenario).assert_survives_everything();
}

#[test]
fn a_first_file() {
    check(Scenario {
        before: Image::new(),
        save: &|disk| save_file(disk, "a.pt", 1),
        names: &["a.pt"],
        allowed: &[&[Nothing], &[Version(1)]],
    });
}

#[test]
fn a_file_replaces_a_file() {
    for name in ["a.pt", "a.safetensors", "a.tk"] {
        check(Scenario {
            before: image(|disk| save_file(disk, name, 1)),
            save: &|disk| save_file(disk, name, 2),
            names: &[name],
            allowed: &[&[Version(1)], &[Version(2)]],
        });
    }
}

#[test]
fn a_first_set() {
    check(Scenario {
        before: Image::new(),
        save: &|disk| save_set(disk, "a.safetensors", 1),
        names: &["a.safetensors"],
        allowed: &[&[Nothing], &[Version(1)]],
    });
}

#[test]
fn sets_and_files_replace_one_another() {
    type Save = fn(&SimulatedDisk, &str, u8) -> Result<()>;
    let pairs: [(Save, Save); 3] = [
        (save_set, save_set),
        (save_file, save_set),
        (save_set, save_file),
    ];
    for (old, new) in pairs {
        check(Scenario {
            before: image(|disk| old(disk, "a.safetensors", 1)),
            save: &|disk| new(disk, "a.safetensors", 2),
            names: &["a.safetensors"],
            allowed: &[&[Version(1)], &[Version(2)]],
        });
    }
}

#[test]
fn shards_that_another_index_lists_stay() {
    let mut before = image(|disk| save_set(disk, "a.safetensors", 1));
    let index = before["a.safetensors.index.json"].clone();
    before.insert("b.safetensors.index.json".into(), index);
    check(Scenario {
        before,
        save: &|disk| save_set(disk, "a.safetensors", 2),
        names: &["a.safetensors", "b.safetensors"],
        allowed: &[&[Version(1), Version(1)], &[Version(2), Version(1)]],
    });
}

#[test]
fn a_step_is_durable_before_the_last_is_pruned() {
    for name in ["2.pt", "2.tk"] {
        check(Scenario {
            before: image(|disk| save_file(disk, "1.pt", 1)),
            save: &|disk| commit(disk, name, 2, &["1.pt"]),
            names: &["1.pt", name],
            allowed: &PRUNING,
        });
    }
}

#[test]
fn a_step_saved_again_does_not_prune_itself() {
    check(Scenario {
        before: image(|disk| save_file(disk, "1.pt", 1)),
        save: &|disk| commit(disk, "1.pt", 2, &["1.pt"]),
        names: &["1.pt"],
        allowed: &[&[Version(1)], &[Version(2)]],
    });
}

#[test]
fn the_checker_notices_any_sync_that_is_dropped() {
    let replacement = [&[Version(1)][..], &[Version(2)]];
    let scenarios = [
        Scenario {
            before: image(|disk| save_file(disk, "a.pt", 1)),
            save: &|disk| save_file(disk, "a.pt", 2),
            names: &["a.pt"],
            allowed: &replacement,
        },
        Scenario {
            before: image(|disk| save_set(disk, "a.safetensors", 1)),
            save: &|disk| save_set(disk, "a.safetensors", 2),
            names: &["a.safetensors"],
            allowed: &replacement,
        },
        Scenario {
            before: image(|disk| save_file(disk, "1.pt", 1)),
            save: &|disk| commit(disk, "2.pt", 2, &["1.pt"]),
            names: &["1.pt", "2.pt"],
            allowed: &PRUNING,
        },
    ];
    for scenario in &scenarios {
        Checker::new(scenario).assert_needs_every_sync();
    }
}
