use std::collections::HashMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::process::{Resource, getrlimit};

use super::{FileSource, Span};
use crate::error::corrupt;
use crate::{Error, ErrorKind, Result};

/// Opens the files that a checkpoint names, and none outside its folder.
pub struct Folder {
    path: PathBuf,
    opened: HashMap<String, Span>,
    most_held: usize,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        let most_held = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize / 4;
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        Self {
            path: path.into(),
            opened: HashMap::new(),
            most_held,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).is_file()
    }

    /// The names in the folder, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        let entries =
            std::fs::read_dir(&self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| Error::from(error).in_file(self.path.display()))?;
        let mut names: Vec<_> = entries
            .iter()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        Ok(names)
    }

    /// Symbolic links are followed: a Hugging Face cache is made of them.
    pub fn open(&mut self, name: &str) -> Result<Span> {
        if let Some(span) = self.opened.get(name) {
            return Ok(span.clone());
        }
        let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(name).components().all(inside) || name.contains('\0') {
            return Err(corrupt!(
                "the path {name:?} leads outside the checkpoint's folder"
            ));
        }
        let hold = self.opened.len() < self.most_held;
        let span =
            FileSource::open(&self.path.join(name), hold).map_err(|error| match error.kind() {
                ErrorKind::Io(cause) if is_absence(cause) => {
                    corrupt!("the checkpoint is incomplete: its file {name:?} is missing")
                }
                _ => error,
            })?;
        self.opened.insert(name.into(), span.clone());
        Ok(span)
    }
}

fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory | InvalidFilename)
}
