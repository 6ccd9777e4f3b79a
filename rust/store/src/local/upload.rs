//! Replaces a file whole or not at all: write beside it, link, sync, close, rename, sync the folder.

use std::io;
use std::path::PathBuf;

use rustix::io::Errno;
use tensorkeep_buffer::fork;
use tensorkeep_kernels::interrupt;

use super::{DiskFile, Habits, LocalStore, NewFile, folder_of};
use crate::unfinished::{Purpose, Unfinished};
use crate::{Condition, Create, Error, ErrorKind, Naming, Order, Result, Sink, Store, Upload};

pub struct LocalUpload {
    store: LocalStore,
    file: Option<Box<dyn DiskFile>>,
    /// The file's name while it is written. It is removed unless the file is committed.
    staged: Option<PathBuf>,
    target: PathBuf,
    naming: Naming,
    durable: bool,
    generation: u64,
}

impl LocalUpload {
    pub fn start(store: &LocalStore, target: PathBuf, options: &Create) -> Result<Self> {
        let habits = store.habits(folder_of(&target), |habits| *habits);
        let path = match options.naming {
            Naming::Fresh => target.clone(),
            _ if habits.lacks_rename && store.stat(&target)?.is_none() => target.clone(),
            _ => folder_of(&target).join(Unfinished::new(Purpose::Staging, "")?.to_string()),
        };
        let new_file = NewFile {
            like: options.like.unwrap_or(&target),
            durable: options.durable,
            in_order: habits.needs_order,
        };
        Ok(Self {
            file: Some(store.disk.create(&path, new_file)?),
            store: store.clone(),
            staged: Some(path),
            target,
            naming: options.naming,
            durable: options.durable,
            generation: fork::generation(),
        })
    }

    fn file(&self) -> &dyn DiskFile {
        self.file.as_deref().expect("only a commit takes the file")
    }

    /// Notes how the folder must be written, and asks for another attempt.
    fn learn(&self, lesson: impl FnOnce(&mut Habits)) -> Error {
        self.store.habits(folder_of(&self.target), lesson);
        ErrorKind::WriteAgain.into()
    }

    fn rename(&self, staged: &std::path::Path) -> Result<()> {
        match self.store.disk.rename(staged, &self.target) {
            Err(error) if is_one_of(&error, &[Errno::NOSYS, Errno::NOTSUP]) => {
                if self.store.stat(&self.target)?.is_none() {
                    return Err(self.learn(|habits| habits.lacks_rename = true));
                }
                let advice = "this file system cannot rename, so a file on it cannot be replaced \
                    safely; save under a new name, or to the bucket's own URL, such as s3://...";
                Err(ErrorKind::NoSafeSave(advice.into()).into())
            }
            outcome => Ok(outcome?),
        }
    }
}

fn is_one_of(error: &io::Error, numbers: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|number| numbers.contains(&number))
}

impl Sink for LocalUpload {
    fn reserve(&self, size: u64) -> Result<()> {
        Ok(self.file().reserve(size)?)
    }

    fn block_size(&self) -> usize {
        self.file().block_size()
    }

    fn order(&self) -> Order {
        if self.file().needs_order() {
            Order::Sequential
        } else {
            Order::Any
        }
    }

    fn write_at(&self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        const OUT_OF_ORDER: [Errno; 3] = [Errno::SPIPE, Errno::INVAL, Errno::NOTSUP];
        while !bytes.is_empty() {
            match self.file().write_at(offset, bytes) {
                Ok(0) => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
                Ok(written) => (offset, bytes) = (offset + written as u64, &bytes[written..]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if is_one_of(&error, &OUT_OF_ORDER) && !self.file().needs_order() => {
                    return Err(self.learn(|habits| habits.needs_order = true));
                }
                // Some mounts finish a file when a child process closes its copy of the descriptor.
                Err(error) if is_one_of(&error, &[Errno::BADF]) => {
                    return Err(ErrorKind::WriteAgain.into());
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Upload for LocalUpload {
    /// A file system checks no condition and renames in one step, so another writer may come between.
    fn commit(mut self: Box<Self>, only_if: Condition) -> Result<()> {
        if let Some(file) = self.file.take() {
            // Without a journal, only a sync after the link records that the file has a name.
            let linked = file.link().map_err(Error::from);
            // A file that already has the name is another writer's, and must stay.
            self.staged
                .take_if(|_| linked.as_ref().is_err_and(Error::is_name_taken));
            linked?;
            if self.durable {
                file.sync()?;
            }
            file.close()?;
        }
        interrupt::check()?;
        if let Some(staged) = self
            .staged
            .as_ref()
            .filter(|staged| **staged != self.target)
        {
            if only_if != Condition::Anything {
                only_if.check(self.store.stat(&self.target)?.as_ref())?;
            }
            self.rename(staged)?;
        }
        self.staged = None;
        if self.durable && self.naming != Naming::Fresh {
            self.store.disk.sync_folder(folder_of(&self.target))?;
        }
        Ok(())
    }
}

impl Drop for LocalUpload {
    fn drop(&mut self) {
        // Some mounts cannot remove a file that is open, and others create it as it is closed.
        self.file = None;
        if let Some(path) = self
            .staged
            .as_ref()
            .filter(|_| self.generation == fork::generation())
        {
            _ = self.store.disk.remove(path);
        }
    }
}
