//! The simulated disk's files and folders, and all that a power cut could leave of them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;
use tensorkeep_kernels::crc32;
use tensorkeep_store::publish::TAG_LEN;

/// Each file's contents by its path, and `None` for each folder.
pub type Image = BTreeMap<PathBuf, Option<Vec<u8>>>;

pub type Id = usize;
const ROOT: Id = 0;

/// How the names of unfinished work start. The machine, process, start time and tag follow.
pub const UNFINISHED: &str = ".tensorkeep-";

pub enum Node {
    File(File),
    Folder(Folder),
}

#[derive(Default)]
pub struct File {
    pub bytes: Vec<u8>,
    pub is_dirty: bool,
    /// Linux marks pages clean when it fails to write them, so a second sync proves nothing.
    pub sync_failed: bool,
}

#[derive(Default)]
pub struct Folder {
    synced: BTreeMap<String, Id>,
    unsynced: Vec<Change>,
}

/// Names that are given or removed, all at once or not at all.
type Change = Vec<(String, Option<Id>)>;

/// What a power cut makes of bytes that were not synced: it keeps, loses, cuts or garbles them.
type Fate = fn(&[u8]) -> Vec<u8>;
const FATES: [Fate; 4] = [
    |bytes| bytes.to_vec(),
    |_| Vec::new(),
    |bytes| bytes[..bytes.len() / 2].to_vec(),
    |bytes| {
        let (head, tail) = bytes.split_at(bytes.len() * 3 / 4);
        let garbled = tail.iter().map(|byte| !byte);
        head.iter().copied().chain(garbled).collect()
    },
];

/// No reader looks at what is staged.
fn is_staged(name: &str) -> bool {
    name.starts_with(UNFINISHED) && name.ends_with(".tmp")
}

impl Folder {
    fn names_with<'a>(&self, changes: impl Iterator<Item = &'a Change>) -> BTreeMap<String, Id> {
        let mut names = self.synced.clone();
        for (name, node) in changes.flatten() {
            match node {
                Some(node) => names.insert(name.clone(), *node),
                None => names.remove(name),
            };
        }
        names
    }

    fn names(&self) -> BTreeMap<String, Id> {
        self.names_with(self.unsynced.iter())
    }

    /// The unsynced changes may last in any combination.
    fn names_after_power_cut(&self) -> BTreeSet<BTreeMap<String, Id>> {
        let matters = |change: &&Change| !change.iter().all(|(name, _)| is_staged(name));
        let changes: Vec<_> = self.unsynced.iter().filter(matters).collect();
        let combination = |mask: usize| {
            let kept = (0..changes.len()).filter(|bit| mask >> bit & 1 == 1);
            let mut names = self.names_with(kept.map(|bit| changes[bit]));
            names.retain(|name, _| !is_staged(name));
            names
        };
        (0..1 << changes.len()).map(combination).collect()
    }
}

pub struct Tree {
    nodes: Vec<Node>,
    /// The random tags that names have been given, in order.
    tags: Vec<String>,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

/// The same path without `..`, which is right where there are no links.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    plain
}

/// The name as a process that has ended would have written it.
fn of_a_dead_process(name: &str) -> String {
    if !name.starts_with(UNFINISHED) {
        return name.into();
    }
    let mut fields: Vec<_> = name.split('-').collect();
    fields[2] = "2147483647";
    fields.join("-")
}

impl Tree {
    pub fn of(image: &Image) -> Self {
        let mut tree = Self {
            nodes: vec![Node::Folder(Folder::default())],
            tags: Vec::new(),
        };
        for (path, contents) in image {
            let node = tree.add(match contents.clone() {
                None => Node::Folder(Folder::default()),
                Some(bytes) => Node::File(File {
                    bytes,
                    ..File::default()
                }),
            });
            let parent = tree.folder(path.parent().unwrap()).unwrap();
            parent.synced.insert(name_of(path), node);
        }
        tree
    }

    pub fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn names_in(&self, folder: Id) -> io::Result<BTreeMap<String, Id>> {
        match &self.nodes[folder] {
            Node::Folder(folder) => Ok(folder.names()),
            Node::File(_) => Err(Errno::NOTDIR.into()),
        }
    }

    pub fn find(&self, path: &Path) -> io::Result<Id> {
        let Some(parent) = path.parent() else {
            return Ok(ROOT);
        };
        if path.ends_with("..") {
            return self
                .find(parent)
                .and_then(|_| self.find(&without_dots(path)));
        }
        let found = self.names_in(self.find(parent)?)?.remove(&name_of(path));
        found.ok_or(Errno::NOENT.into())
    }

    pub fn at(&self, path: &Path) -> io::Result<&Node> {
        Ok(&self.nodes[self.find(path)?])
    }

    pub fn list(&self, folder: &Path) -> io::Result<Vec<(String, &Node)>> {
        let names = self.names_in(self.find(folder)?)?.into_iter();
        Ok(names.map(|(name, id)| (name, &self.nodes[id])).collect())
    }

    pub fn file(&mut self, id: Id) -> &mut File {
        match &mut self.nodes[id] {
            Node::File(file) => file,
            Node::Folder(_) => unreachable!("only files are opened for writing"),
        }
    }

    fn folder(&mut self, path: &Path) -> io::Result<&mut Folder> {
        let id = self.find(path)?;
        match &mut self.nodes[id] {
            Node::Folder(folder) => Ok(folder),
            Node::File(_) => Err(Errno::NOTDIR.into()),
        }
    }

    fn change_beside(&mut self, path: &Path, change: Change) -> io::Result<()> {
        self.folder(path.parent().unwrap())?.unsynced.push(change);
        Ok(())
    }

    pub fn name(&mut self, path: &Path, node: Id) -> io::Result<()> {
        if self.find(path).is_ok() {
            return Err(Errno::EXIST.into());
        }
        let name = name_of(path);
        if name.starts_with(UNFINISHED) && !is_staged(&name) {
            self.tags.extend(name.split('-').nth(4).map(String::from));
        }
        self.change_beside(path, vec![(name, Some(node))])
    }

    pub fn unname(&mut self, path: &Path) -> io::Result<()> {
        self.change_beside(path, vec![(name_of(path), None)])
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(from.parent(), to.parent());
        if self.list(to).is_ok_and(|inside| !inside.is_empty()) {
            return Err(Errno::NOTEMPTY.into());
        }
        let moved = Some(self.find(from)?);
        self.change_beside(from, vec![(name_of(from), None), (name_of(to), moved)])
    }

    pub fn sync_folder(&mut self, path: &Path) -> io::Result<()> {
        let folder = self.folder(path)?;
        folder.synced = folder.names();
        folder.unsynced.clear();
        Ok(())
    }

    pub fn image(&self) -> Image {
        let (mut image, mut pending) = (Image::new(), vec![(PathBuf::from("/"), ROOT)]);
        while let Some((folder, id)) = pending.pop() {
            for (name, id) in self.names_in(id).unwrap() {
                let path = folder.join(of_a_dead_process(&name));
                if let Node::File(file) = &self.nodes[id] {
                    image.insert(path, Some(file.bytes.clone()));
                } else {
                    image.insert(path.clone(), None);
                    pending.push((path, id));
                }
            }
        }
        image
    }

    pub fn after_power_cut(&self) -> BTreeSet<Image> {
        let root = Path::new("/");
        let images = FATES
            .iter()
            .flat_map(|&fate| self.remains(root, ROOT, fate));
        let without_root = |mut image: Image| {
            image.remove(root);
            image
        };
        images.map(without_root).collect()
    }

    /// All that could be left of one file or folder.
    fn remains(&self, path: &Path, id: Id, fate: Fate) -> Vec<Image> {
        let folder = match &self.nodes[id] {
            Node::Folder(folder) => folder,
            Node::File(file) => {
                let mut bytes = self.with_numbered_tags(&file.bytes);
                if file.is_dirty || file.sync_failed {
                    bytes = fate(&bytes);
                }
                return vec![Image::from([(path.into(), Some(bytes))])];
            }
        };
        let with_contents = |names: BTreeMap<String, Id>| {
            let mut images = vec![Image::from([(path.into(), None)])];
            for (name, id) in names {
                let name = self.with_numbered_tags(of_a_dead_process(&name).as_bytes());
                let options = self.remains(&path.join(String::from_utf8(name).unwrap()), id, fate);
                let extend = |image: Image| {
                    let joined = move |more: &Image| image.clone().into_iter().chain(more.clone());
                    options.iter().map(joined).map(Image::from_iter)
                };
                images = images.into_iter().flat_map(extend).collect();
            }
            images
        };
        let listings = folder.names_after_power_cut().into_iter();
        listings.flat_map(with_contents).collect()
    }

    /// Puts a count in place of each random tag, so that equal runs give equal images.
    fn with_numbered_tags(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for (number, tag) in self.tags.iter().enumerate() {
            while let Some(at) = bytes.windows(TAG_LEN).position(|it| it == tag.as_bytes()) {
                bytes[at..at + TAG_LEN].copy_from_slice(format!("{number:0TAG_LEN$}").as_bytes());
            }
        }
        // A distributed checkpoint's metadata has tags in it, and ends with its own checksum.
        if let Some((rest, crc)) = bytes.split_last_chunk_mut()
            && let Some(pickle) = rest.strip_suffix(b"TKCRC1")
        {
            *crc = crc32(pickle).to_le_bytes();
        }
        bytes
    }
}
