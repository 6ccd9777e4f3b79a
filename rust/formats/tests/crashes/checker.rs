//! Runs a save under every fault and every power cut, and judges what the real readers then find.

use std::collections::HashMap;
use std::path::Path;

use rustix::io::Errno;
use tensorkeep_formats::{Result, Verify, bulk, open_path};

use crate::disk::{Fault, Image, Setup, SimulatedDisk};

const FAULTS: [Fault; 7] = [
    Fault::Once(Errno::NOSPC),
    Fault::Once(Errno::IO),
    Fault::Once(Errno::INTR),
    Fault::FromThenOn(Errno::IO),
    Fault::DoneButFailed,
    Fault::ShortWrite(1),
    Fault::ShortWrite(0),
];

/// Every byte of every tensor of a saved state is its version.
pub const TENSORS: usize = 4;
pub const TENSOR_SIZE: usize = 150;

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    Nothing,
    Version(u8),
    Damage(String),
}

pub struct Scenario<'a> {
    pub before: Image,
    pub save: &'a dyn Fn(&SimulatedDisk) -> Result<()>,
    /// The checkpoints to open, and what they may hold together at any moment. The last of these is
    /// what they must hold once the save has returned.
    pub names: &'a [&'a str],
    pub allowed: &'a [&'a [Found]],
}

fn read(path: &Path) -> Found {
    if !path.exists() && !tensorkeep_formats::sharded::index_path(path).exists() {
        return Found::Nothing;
    }
    let loaded = open_path(path).and_then(|checkpoint| {
        let rows = checkpoint.leaves().into_iter();
        let tensors = rows.map(|row| &checkpoint.contents.entries[row].tensor);
        let requests: Vec<_> = tensors.map(|tensor| (tensor, tensor.dtype())).collect();
        let buffers = bulk::load(&requests, Verify::Always)?;
        Ok(Vec::from_iter(
            buffers.iter().flat_map(|b| b.as_slice().to_vec()),
        ))
    });
    match loaded {
        Ok(bytes) if !bytes.is_empty() && bytes == [bytes[0]; TENSORS * TENSOR_SIZE] => {
            Found::Version(bytes[0])
        }
        Ok(_) => Found::Damage("wrong values".into()),
        Err(error) => Found::Damage(error.to_string()),
    }
}

pub struct Checker<'a> {
    scenario: &'a Scenario<'a>,
    known: HashMap<Image, Vec<Found>>,
}

type Verdict = std::result::Result<(), String>;

impl<'a> Checker<'a> {
    pub fn new(scenario: &'a Scenario<'a>) -> Self {
        let known = HashMap::new();
        Self { scenario, known }
    }

    fn judge(&mut self, images: impl IntoIterator<Item = Image>, allowed: &[&[Found]]) -> Verdict {
        for image in images {
            let found = self.known.entry(image).or_insert_with_key(|image| {
                let folder = tempfile::tempdir().unwrap();
                for (name, bytes) in image {
                    std::fs::write(folder.path().join(name), bytes).unwrap();
                }
                let names = self.scenario.names.iter();
                names.map(|name| read(&folder.path().join(name))).collect()
            });
            if !allowed.contains(&&found[..]) {
                return Err(format!("found {found:?}, expected one of {allowed:?}"));
            }
        }
        Ok(())
    }

    /// One save, with a power cut before each of its calls and after its return.
    pub fn run(&mut self, setup: Setup) -> std::result::Result<SimulatedDisk, String> {
        let Scenario { save, allowed, .. } = *self.scenario;
        let disk = SimulatedDisk::new(&self.scenario.before, setup);
        let (outcome, saved) = (save(&disk), &allowed[allowed.len() - 1..]);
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
        let retry = SimulatedDisk::new(&disk.image(), Setup::default());
        save(&retry).map_err(|error| context(format!("the next save failed: {error}")))?;
        self.judge(retry.after_power_cut(), saved)
            .map_err(context)?;
        Ok(disk)
    }

    /// Strikes each call in turn with each fault.
    pub fn assert_survives_everything(&mut self) {
        for unnamed_files in [false, true] {
            let sound = Setup {
                unnamed_files,
                ..Setup::default()
            };
            let disk = self.run(sound).unwrap();
            assert!(disk.image().keys().all(|name| !name.starts_with('.')));
            for (index, call) in disk.calls().into_iter().enumerate() {
                let applies =
                    |fault: &Fault| call == "write" || !matches!(fault, Fault::ShortWrite(_));
                for fault in FAULTS.into_iter().filter(applies) {
                    let fault = Some((index, fault));
                    self.run(Setup { fault, ..sound }).unwrap();
                }
            }
        }
    }

    /// The checker must object when any one of the save's syncs is left out.
    pub fn assert_needs_every_sync(&mut self) {
        let syncs = self.run(Setup::default()).unwrap().syncs();
        assert!(syncs >= 2);
        for sync in 0..syncs {
            let setup = Setup {
                dropped_sync: Some(sync),
                ..Setup::default()
            };
            assert!(self.run(setup).is_err(), "sync {sync} was not missed");
        }
    }
}
