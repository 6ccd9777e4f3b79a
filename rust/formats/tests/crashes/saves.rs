//! The saves under test. Every byte of every tensor of a saved state is its version.

use std::ops::Range;
use std::sync::Arc;

use tensorkeep_buffer::Arena;
use tensorkeep_formats::dcp::{self, Place, RankSave};
use tensorkeep_formats::output::{self, Draft, Piece};
use tensorkeep_formats::sharded::{self, Shard};
use tensorkeep_formats::table::{self, DraftOptions, FORMATS};
use tensorkeep_formats::tk::delta::{self, Base, DeltaOptions};
use tensorkeep_formats::{Access, Contents, Error, Layout, Progress, Result, Storage, Tensor, run};
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Id, Node};
use tensorkeep_store::Location;
use tensorkeep_transform::Pipeline;

pub const TENSORS: usize = 2;
pub const TENSOR_SIZE: usize = 300;

pub type Save = fn(&Location, u8) -> Result<()>;

fn tensor(version: u8) -> Result<Tensor> {
    let storage = Storage::Memory(vec![version; TENSOR_SIZE].into());
    let layout = Layout::row_major(vec![TENSOR_SIZE].into())?;
    Tensor::new(DType::UInt8, layout, storage)
}

fn state(version: u8, tensors: Range<usize>) -> Result<(Contents, Id)> {
    let (mut contents, mut entries) = (Contents::default(), Vec::new());
    for number in tensors {
        let name = contents.graph.add_str(&number.to_string());
        entries.push((name, contents.add(tensor(version)?)));
    }
    let root = contents.graph.add(Node::Dict(entries));
    Ok((contents, root))
}

/// Some of the tensors of a state, in the format that the target's name asks for.
fn draft(target: &Location, version: u8, tensors: Range<usize>) -> Result<Box<dyn Draft>> {
    let (contents, root) = state(version, tensors)?;
    let is_its_suffix = |suffix: &&str| target.name().unwrap().ends_with(suffix);
    let format = (FORMATS.iter()).find(|row| row.suffixes.iter().any(is_its_suffix));
    let options = DraftOptions {
        cast: None,
        pipeline: None,
    };
    table::draft(format.unwrap().name, contents, root, options)
}

pub fn file(target: &Location, version: u8) -> Result<()> {
    let draft = draft(target, version, 0..TENSORS)?;
    output::save(target, &*draft, true, &Progress::default())
}

pub fn set(target: &Location, version: u8) -> Result<()> {
    let drafts = (0..TENSORS).map(|number| draft(target, version, number..number + 1));
    let drafts = drafts.collect::<Result<Vec<_>>>()?;
    let shards = drafts.iter().enumerate().map(|(number, draft)| Shard {
        names: vec![number.to_string()],
        draft: &**draft,
    });
    let shards: Vec<_> = shards.collect();
    sharded::save(target, &shards, 0, true, &Progress::default())
}

/// A distributed checkpoint with one tensor in each of its files.
pub fn dcp(folder: &Location, version: u8) -> Result<()> {
    dcp_against(folder, version, None)
}

/// With the name of a folder beside it, each file is a delta.
fn dcp_against(folder: &Location, version: u8, base: Option<&str>) -> Result<()> {
    let (mut save, progress) = (RankSave::begin(folder, true)?, Progress::default());
    let mut places = Vec::new();
    for rank in 0..TENSORS {
        let values = Piece::tensor(tensor(version)?, DType::UInt8)?;
        if let Some(name) = base {
            let (chunks, base) = (
                vec![(rank.to_string(), vec![0], values)],
                open_base(folder, name)?,
            );
            let deltas = dcp::draft_deltas(chunks, no_transforms()?, base, format!("../{name}"))?;
            places.push(save.write_deltas(rank, &deltas, &progress)?);
        } else {
            let mut contents = Contents::default();
            let root = contents.add(dcp::row_major(values)?);
            let item = dcp::draft_item(contents, root, None)?;
            places.extend(save.write(rank, vec![item], None, &progress)?);
        }
    }
    let files = places.iter().map(|place| place.file.clone()).collect();
    save.commit(dcp_metadata(&places).as_bytes(), &files)
}

fn open_base(beside: &Location, name: &str) -> Result<Arc<Base>> {
    Base::open(&beside.parent().join(name), &Access::default()).map(Arc::new)
}

fn no_transforms() -> Result<Pipeline> {
    Access::default().registry.pipeline(&[])
}

/// As much of torch's `.metadata` as a reader needs, in pickle's protocol 0.
fn dcp_metadata(items: &[Place]) -> String {
    let object = |class: &str, state: String| {
        format!("ctorch.distributed.checkpoint.metadata\n{class}\n(tR({state}db")
    };
    let (origin, size) = ("(I0\nt", format!("(I{TENSOR_SIZE}\nt"));
    let chunk = format!("Voffsets\n{origin}Vsizes\n{size}");
    let chunk = object("ChunkStorageMetadata", chunk);
    let properties = object("TensorProperties", "Vdtype\nctorch\nuint8\n".into());
    let tensor = format!("Vproperties\n{properties}Vsize\n{size}Vchunks\n({chunk}l");
    let (mut tensors, mut places) = (String::new(), String::new());
    for (name, item) in items.iter().enumerate() {
        let (file, length) = (&item.file, item.length);
        tensors += &format!("V{name}\n");
        tensors += &object("TensorStorageMetadata", tensor.clone());
        places += &object("MetadataIndex", format!("Vfqn\nV{name}\nVoffset\n{origin}"));
        let mut place = format!("Vrelative_path\nV{file}\nVoffset\nI0\nVlength\nI{length}\n");
        if let [descriptor] = &item.transforms[..] {
            place += &format!("Vtransform_descriptors\n(V{descriptor}\nl");
        }
        places += &object("_StorageInfo", place);
    }
    let tables = format!("Vstate_dict_metadata\n({tensors}dVstorage_data\n({places}d");
    object("Metadata", tables) + "."
}

/// What a Checkpointer does to save a step, which is a file if its name has a suffix and otherwise
/// a folder. A failure to prune counts as a failure here.
pub fn step(target: &Location, version: u8, obsolete: &[&str]) -> Result<()> {
    step_against(target, version, None, obsolete)
}

/// With the name of a base, the step is a delta.
pub fn step_against(
    target: &Location,
    version: u8,
    base: Option<&str>,
    obsolete: &[&str],
) -> Result<()> {
    let lease = run::claim(&target.parent())?;
    run::sweep(&target.parent(), lease.weakness().is_none())?;
    let obsolete: Vec<_> = obsolete.iter().map(|&name| name.into()).collect();
    let leftovers: Vec<Error> = if target.path().extension().is_some() {
        let mut draft = match base {
            None => draft(target, version, 0..TENSORS)?,
            Some(name) => {
                let (contents, root) = state(version, 0..TENSORS)?;
                let options = DeltaOptions {
                    base: open_base(target, name)?,
                    base_name: name.into(),
                    origins: Default::default(),
                };
                Box::new(delta::draft(
                    contents,
                    root,
                    None,
                    no_transforms()?,
                    options,
                )?)
            }
        };
        output::snapshot(&mut *draft, &mut Arena::default())?;
        run::commit_file(target, &*draft, &obsolete, &Progress::default())?
    } else {
        let folder = run::begin_folder(target)?;
        dcp_against(&folder.location(), version, base)?;
        run::commit_folder(target, folder, &obsolete)?
    };
    leftovers.into_iter().next().map_or(Ok(()), Err)
}
