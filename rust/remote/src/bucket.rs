//! A bucket of S3, Google Cloud Storage or Azure.

use std::path::{Component, Path};

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStoreExt};
use rustix::io::Errno;
use tensorkeep_store::{
    Create, Error, Hold, Info, Kind, Lease, Listed, Location, Result, Span, Store, Upload, invalid,
    take_over,
};

use crate::client::Client;
use crate::clouds::{Access, Cloud, CloudConnector};
use crate::download::{self, Pinned, bare};
use crate::upload::BucketUpload;

const MAX_KEY_LEN: usize = 1024;

pub struct Bucket {
    url: String,
    client: Client,
}

pub(crate) fn info_of(meta: &ObjectMeta) -> Info {
    Info {
        kind: Kind::File,
        size: meta.size,
        modified: meta.last_modified.into(),
        version: meta.e_tag.as_deref().map(bare).unwrap_or_default().into(),
    }
}

/// The parts of a path, which mean just what they say.
pub(crate) fn segments(path: &Path) -> Result<Vec<&str>> {
    let mut segments = Vec::new();
    for part in path.components() {
        match part {
            Component::CurDir | Component::RootDir => {}
            Component::Normal(name) if name.to_str().is_some() => segments.extend(name.to_str()),
            _ => {
                return Err(invalid!(
                    "a key must be Unicode text, and cannot hold \"..\""
                ));
            }
        }
    }
    Ok(segments)
}

fn key_of(path: &Path) -> Result<Key> {
    let key = segments(path)?.join("/");
    if key.len() > MAX_KEY_LEN {
        return Err(Error::os(
            Errno::NAMETOOLONG,
            "a key has at most 1024 bytes",
        ));
    }
    Key::parse(&key).map_err(|_| invalid!("the key {key:?} holds a control character"))
}

/// The key of a file. The bucket's root is none.
fn file_key_of(path: &Path) -> Result<Key> {
    let key = Some(key_of(path)?).filter(|key| !key.as_ref().is_empty());
    key.ok_or_else(is_a_folder)
}

fn is_a_folder() -> Error {
    std::io::Error::from(Errno::ISDIR).into()
}

impl Bucket {
    /// Sends no request yet.
    pub fn new(cloud: Cloud, name: &str, access: Access) -> Result<Self> {
        Ok(Self {
            url: format!("{}://{name}", cloud.scheme()),
            client: Client::new(CloudConnector::new(cloud, name, access)?),
        })
    }

    fn has_keys_under(&self, path: &Path) -> Result<bool> {
        let prefix = key_of(path)?;
        let first = self.client.run(move |store| {
            let mut keys = store.list(Some(&prefix));
            async move { keys.try_next().await }
        })?;
        Ok(first?.is_some())
    }
}

impl Store for Bucket {
    fn describe(&self, path: &Path) -> String {
        format!("{}/{}", self.url, path.display())
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        let folder = key_of(folder)?;
        let prefix = folder.clone();
        let listing = self.client.run(move |store| {
            let prefix = prefix.clone();
            async move { store.list_with_delimiter(Some(&prefix)).await }
        })??;
        let files = (listing.objects.iter()).map(|meta| (&meta.location, info_of(meta)));
        let folders = (listing.common_prefixes.iter()).map(|prefix| (prefix, Info::of_prefix()));
        // Consoles mark a folder with an empty object of its own name.
        let inside = files.chain(folders).filter(|(key, _)| **key != folder);
        let listed = |(key, info): (&Key, Info)| Listed {
            name: key.filename().unwrap_or_default().into(),
            kind: info.kind,
            info: Some(info),
        };
        Ok(inside.map(listed).collect())
    }

    fn stat(&self, path: &Path) -> Result<Option<Info>> {
        let key = key_of(path)?;
        if key.as_ref().is_empty() {
            return Ok(Some(Info::of_prefix()));
        }
        let found = self.client.run(move |store| {
            let key = key.clone();
            async move { store.head(&key).await }
        })?;
        let file = match found {
            Err(fault) if fault.status() == Some(404) => None,
            found => Some(info_of(&found?)),
        };
        // Some stores answer for a folder as for an empty file.
        if file.as_ref().is_none_or(|file| file.size == 0) && self.has_keys_under(path)? {
            return Ok(Some(Info::of_prefix()));
        }
        Ok(file)
    }

    fn open(&self, path: &Path, _: Hold) -> Result<Span> {
        let file = download::open(&self.client, file_key_of(path)?, self.describe(path))?;
        if file.size() == 0 && self.has_keys_under(path)? {
            return Err(is_a_folder());
        }
        Ok(file)
    }

    fn open_listed(&self, path: &Path, info: &Info, hold: Hold) -> Result<Span> {
        if info.kind != Kind::File || info.version.is_empty() {
            return self.open(path, hold);
        }
        let object = Pinned {
            key: file_key_of(path)?,
            size: info.size,
            tag: Some(info.version.clone()),
        };
        Ok(object.into_span(&self.client, Vec::new(), self.describe(path)))
    }

    fn create(&self, path: &Path, _: &Create) -> Result<Box<dyn Upload>> {
        Ok(Box::new(BucketUpload::new(
            &self.client,
            file_key_of(path)?,
        )?))
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let key = file_key_of(path)?;
        let removed = self.client.run(move |store| {
            let key = key.clone();
            async move { store.delete(&key).await }
        })?;
        match removed {
            Err(fault) if fault.status() == Some(404) => Ok(()),
            removed => Ok(removed?),
        }
    }

    fn claim(&self, lock: &Location) -> Result<Box<dyn Lease>> {
        take_over(lock)
    }
}
