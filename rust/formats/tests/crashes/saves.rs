//! The saves under test. Every byte of every tensor of a saved state is its version.

use std::ops::Range;
use std::sync::Arc;

use tensorkeep_buffer::Arena;
use tensorkeep_formats::dcp::DcpFiles;
use tensorkeep_formats::output::{self, Draft};
use tensorkeep_formats::sharded::{self, Shard};
use tensorkeep_formats::table::{self, DraftOptions, FORMATS};
use tensorkeep_formats::{Contents, Error, Layout, Progress, Result, Storage, Tensor, run, torch};
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Id, Node};
use tensorkeep_store::Location;
use tensorkeep_store::publish::Publication;

pub const TENSORS: usize = 2;
pub const TENSOR_SIZE: usize = 300;

pub type Save = fn(&Location, u8) -> Result<()>;

fn add_tensor(contents: &mut Contents, version: u8) -> Result<Id> {
    let storage = Storage::Memory(vec![version; TENSOR_SIZE].into());
    let layout = Layout::row_major(vec![TENSOR_SIZE].into())?;
    Ok(contents.add(Tensor::new(DType::UInt8, layout, storage)?))
}

/// Some of the tensors of a state, in the format that the target's name asks for.
fn draft(target: &Location, version: u8, tensors: Range<usize>) -> Result<Box<dyn Draft>> {
    let (mut contents, mut entries) = (Contents::default(), Vec::new());
    for number in tensors {
        let name = contents.graph.add_str(&number.to_string());
        entries.push((name, add_tensor(&mut contents, version)?));
    }
    let root = contents.graph.add(Node::Dict(entries));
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
    let mut publication = Publication::begin(folder, Arc::new(DcpFiles), true)?;
    let mut items = Vec::new();
    for rank in 0..TENSORS {
        let mut contents = Contents::default();
        let tensor = add_tensor(&mut contents, version)?;
        let item = torch::draft(contents, tensor, None)?;
        let name = format!("__{rank}_{}.distcp", publication.tag());
        publication.write(&name, None, |sink| item.write(sink, &Progress::default()))?;
        let size = folder.join(&name).stat()?.unwrap().size;
        items.push((name, size));
    }
    let parts = items.iter().map(|(name, _)| name.clone()).collect();
    publication.commit(dcp_metadata(&items).as_bytes(), &parts)
}

/// As much of torch's `.metadata` as a reader needs, in pickle's protocol 0.
fn dcp_metadata(items: &[(String, u64)]) -> String {
    let object = |class: &str, state: String| {
        format!("ctorch.distributed.checkpoint.metadata\n{class}\n(tR({state}db")
    };
    let (origin, size) = ("(I0\nt", format!("(I{TENSOR_SIZE}\nt"));
    let chunk = format!("Voffsets\n{origin}Vsizes\n{size}");
    let chunk = object("ChunkStorageMetadata", chunk);
    let properties = object("TensorProperties", "Vdtype\nctorch\nuint8\n".into());
    let tensor = format!("Vproperties\n{properties}Vsize\n{size}Vchunks\n({chunk}l");
    let (mut tensors, mut places) = (String::new(), String::new());
    for (name, (file, length)) in items.iter().enumerate() {
        tensors += &format!("V{name}\n");
        tensors += &object("TensorStorageMetadata", tensor.clone());
        places += &object("MetadataIndex", format!("Vfqn\nV{name}\nVoffset\n{origin}"));
        let place = format!("Vrelative_path\nV{file}\nVoffset\nI0\nVlength\nI{length}\n");
        places += &object("_StorageInfo", place);
    }
    let tables = format!("Vstate_dict_metadata\n({tensors}dVstorage_data\n({places}d");
    object("Metadata", tables) + "."
}

/// What a Checkpointer does to save a step, which is a file if its name has a suffix and otherwise
/// a folder. A failure to prune counts as a failure here.
pub fn step(target: &Location, version: u8, obsolete: &[&str]) -> Result<()> {
    let lease = run::claim(&target.parent())?;
    run::sweep(&target.parent(), lease.weakness().is_none())?;
    let obsolete: Vec<_> = obsolete.iter().map(|&name| name.into()).collect();
    let leftovers: Vec<Error> = if target.path().extension().is_some() {
        let mut draft = draft(target, version, 0..TENSORS)?;
        output::snapshot(&mut *draft, &mut Arena::default())?;
        run::commit_file(target, &*draft, &obsolete, &Progress::default())?
    } else {
        let folder = run::begin_folder(target)?;
        dcp(&folder.location(), version)?;
        run::commit_folder(target, folder, &obsolete)?
    };
    leftovers.into_iter().next().map_or(Ok(()), Err)
}
