//! Runs a save under every fault and every power cut, and judges what the real readers then find.

use std::collections::HashMap;

use rustix::io::Errno;
use tensorkeep_formats::{Access, Error, ErrorKind, Result, Verify, bulk, open_location, run};
use tensorkeep_store::{Kind, Location};

use crate::disk::{Fault, FileSystem, Setup, SimulatedDisk};
use crate::saves::{TENSOR_SIZE, TENSORS};
use crate::tree::{Image, UNFINISHED};

const FAULTS: [Fault; 7] = [
    Fault::Once(Errno::NOSPC),
    Fault::Once(Errno::IO),
    Fault::Once(Errno::INTR),
    Fault::FromThenOn(Errno::IO),
    Fault::DoneButFailed,
    Fault::ShortWrite(1),
    Fault::ShortWrite(0),
];

/// The folder whose entries are judged as a Checkpointer's steps.
pub const RUN: &str = "run";

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Nothing,
    Version(u8),
    Damage(String),
}

pub struct Scenario<'a> {
    pub before: Image,
    /// It is given the disk's top folder.
    pub save: &'a dyn Fn(&Location) -> Result<()>,
    /// The checkpoints to open, and what they may hold together at any moment. The last of these is
    /// what they must hold once the save has returned.
    pub names: &'a [&'a str],
    pub allowed: &'a [&'a [Found]],
}

fn load(location: &Location) -> Result<Found> {
    let checkpoint = open_location(location, &Access::default())?;
    let rows = checkpoint.leaves().into_iter();
    let tensors = rows.map(|row| &checkpoint.contents.entries[row].tensor);
    let requests: Vec<_> = tensors.map(|tensor| (tensor, tensor.dtype())).collect();
    let buffers = bulk::load(&requests, Verify::Always)?;
    let bytes = Vec::from_iter(buffers.iter().flat_map(|b| b.as_slice().to_vec()));
    Ok(match bytes.first() {
        Some(&version) if bytes == [version; TENSORS * TENSOR_SIZE] => Found::Version(version),
        _ => Found::Damage("wrong values".into()),
    })
}

fn is_listed_as_step(step: &Location) -> bool {
    let entries = run::entries(&step.parent()).unwrap();
    let entry = entries.iter().find(|it| Some(&*it.name) == step.name());
    entry.is_some_and(|it| it.kind != Kind::Folder || run::may_be_step(step).unwrap())
}

fn says_nothing_is_saved(error: &Error) -> bool {
    let is_unfinished = matches!(error.kind(), ErrorKind::Conflict(_));
    error.is_not_found() || is_unfinished || error.to_string().ends_with("the folder is empty")
}

/// A step that is listed must load.
pub fn read(location: &Location) -> Found {
    let is_step = location.parent().name() == Some(RUN);
    if is_step && !is_listed_as_step(location) {
        return Found::Nothing;
    }
    load(location).unwrap_or_else(|error| {
        if !is_step && says_nothing_is_saved(&error) {
            Found::Nothing
        } else {
            Found::Damage(error.to_string())
        }
    })
}

pub struct Checker<'a> {
    scenario: &'a Scenario<'a>,
    known: HashMap<Image, Vec<Found>>,
}

type Verdict<T = ()> = std::result::Result<T, String>;

impl<'a> Checker<'a> {
    pub fn new(scenario: &'a Scenario<'a>) -> Self {
        let known = HashMap::new();
        Self { scenario, known }
    }

    fn judge(&mut self, images: impl IntoIterator<Item = Image>, allowed: &[&[Found]]) -> Verdict {
        for image in images {
            if !self.known.contains_key(&image) {
                let root = SimulatedDisk::new(&image, Setup::default()).root();
                let names = self.scenario.names.iter();
                let found = names.map(|name| read(&root.join(name))).collect();
                self.known.insert(image.clone(), found);
            }
            let found = &self.known[&image];
            if !allowed.contains(&&found[..]) {
                let paths = image.keys();
                return Err(format!("found {found:?}, not {allowed:?}, in {paths:?}"));
            }
        }
        Ok(())
    }

    /// One save, with a power cut at each of its calls and after its return. Gives its disk, and
    /// what is there after the next save.
    pub fn run(&mut self, setup: Setup) -> Verdict<(SimulatedDisk, Image)> {
        let Scenario { save, allowed, .. } = *self.scenario;
        let disk = SimulatedDisk::new(&self.scenario.before, setup);
        let (outcome, saved) = (save(&disk.root()), &allowed[allowed.len() - 1..]);
        let context = |why: String| format!("{setup:?}, after {:?}: {why}", disk.calls());
        if let (Err(error), None | Some((_, Fault::ShortWrite(1)))) = (&outcome, setup.fault) {
            return Err(context(format!("the save failed for no cause: {error}")));
        }
        self.judge(disk.after_earlier_power_cuts(), allowed)
            .map_err(context)?;
        let at_the_end = if outcome.is_ok() { saved } else { allowed };
        self.judge(disk.after_power_cut(), at_the_end)
            .map_err(context)?;

        // Nothing that a failure leaves behind may stand in the way of the next save.
        let sound = Setup {
            file_system: setup.file_system,
            keeps_power: true,
            ..Setup::default()
        };
        let retry = SimulatedDisk::new(&disk.image(), sound);
        save(&retry.root()).map_err(|error| context(format!("the next save failed: {error}")))?;
        self.judge(retry.after_power_cut(), saved)
            .map_err(context)?;
        Ok((disk, retry.image()))
    }

    /// Strikes each call in turn with each fault. The save after it must leave nothing over.
    pub fn assert_survives_everything(&mut self) {
        use FileSystem::{MountedBucket, Plain, UnnamedFiles};
        for file_system in [Plain, UnnamedFiles, MountedBucket] {
            let sound = Setup {
                file_system,
                ..Setup::default()
            };
            let (disk, _) = self.run(sound).unwrap();
            let tidy = disk.image();
            assert!(!format!("{:?}", tidy.keys()).contains(UNFINISHED));
            for (index, call) in disk.calls().into_iter().enumerate() {
                let applies =
                    |fault: &Fault| call == "write" || !matches!(fault, Fault::ShortWrite(_));
                for fault in FAULTS.into_iter().filter(applies) {
                    let fault = Some((index, fault));
                    let setup = Setup { fault, ..sound };
                    let (_, later) = self.run(setup).unwrap();
                    let paths = later.keys();
                    assert_eq!(later.len(), tidy.len(), "{setup:?} at {call}: {paths:?}");
                }
            }
        }
    }

    /// The checker must object when any one of the save's syncs is left out.
    pub fn assert_needs_every_sync(&mut self) {
        let syncs = self.run(Setup::default()).unwrap().0.syncs();
        assert!(syncs >= 2);
        for sync in 0..syncs {
            let setup = Setup {
                dropped_sync: Some(sync),
                ..Setup::default()
            };
            let names = self.scenario.names;
            assert!(self.run(setup).is_err(), "{names:?} can spare sync {sync}");
        }
    }
}
