//! A repository on the Hugging Face Hub, at one commit.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use http::HeaderMap;
use rustix::io::Errno;
use serde::Deserialize;
use tensorkeep_buffer::fork::OnceBox;
use tensorkeep_store::{Error, Kind, Listed, Location, Result, Span};

use super::{ReadOnly, Server, Site, extended};
use crate::bucket::segments;
use crate::settings::Options;

pub struct Repo {
    /// "models", "datasets" or "spaces".
    pub kind: String,
    pub name: String,
    pub revision: String,
}

pub struct Hub {
    server: Server,
    repo: Repo,
    /// The commit that the first reply named. Later requests ask for it, since a branch may move.
    commit: Arc<OnceBox<String>>,
    files: OnceBox<Vec<String>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: Option<String>,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn pin(commit: &OnceBox<String>, named: Option<&str>) {
    let is_hash = |text: &&str| text.len() >= 40 && text.bytes().all(|b| b.is_ascii_hexdigit());
    if let Some(hash) = named.filter(is_hash) {
        _ = commit.set(Box::new(hash.into()));
    }
}

impl Hub {
    /// The repository's root. Sends no request yet.
    pub fn locate(
        endpoint: &str,
        repo: Repo,
        options: Options,
        headers: Options,
    ) -> Result<Location> {
        let site = Self {
            server: Server::new(endpoint, options, headers)?,
            repo,
            commit: Arc::default(),
            files: OnceBox::new(),
        };
        Ok(Location::new(Arc::new(ReadOnly(site)), ""))
    }

    fn revision(&self) -> &str {
        self.commit.get().unwrap_or(&self.repo.revision)
    }

    /// The parts that name the repository in a URL. Those of models have no prefix.
    fn repo_path(&self) -> impl Iterator<Item = &str> {
        let kind = Some(self.repo.kind.as_str()).filter(|kind| *kind != "models");
        kind.into_iter().chain(self.repo.name.split('/'))
    }

    fn fetch_files(&self) -> Result<Vec<String>> {
        let parts = ["api", &self.repo.kind].into_iter();
        let parts = (parts.chain(self.repo.name.split('/'))).chain(["revision", self.revision()]);
        let url = extended(self.server.url.clone(), parts);
        let json = self.server.file(url).read_whole()?;
        let revision: Revision = serde_json::from_slice(&json)
            .map_err(|_| Error::os(Errno::IO, "the Hub's list of files is malformed"))?;
        pin(&self.commit, revision.sha.as_deref());
        let files = revision.siblings.into_iter().map(|file| file.rfilename);
        Ok(files.collect())
    }
}

impl Site for Hub {
    fn describe(&self, path: &Path) -> String {
        let repo = self.repo_path().collect::<Vec<_>>().join("/");
        let url = match self.repo.revision.as_str() {
            "main" => format!("hf://{repo}/{}", path.display()),
            revision => format!(
                "hf://{repo}@{}/{}",
                revision.replace('/', "%2F"),
                path.display()
            ),
        };
        url.trim_end_matches('/').into()
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        let prefix: String = (segments(folder)?.iter())
            .flat_map(|part| [part, "/"])
            .collect();
        let files = self
            .files
            .get_or_try_init(|| self.fetch_files().map(Box::new))?;
        let inside = files.iter().filter_map(|file| file.strip_prefix(&prefix));
        let kinds: BTreeMap<_, _> = inside
            .map(|rest| match rest.split_once('/') {
                Some((name, _)) => (name, Kind::Folder),
                None => (rest, Kind::File),
            })
            .collect();
        let listed = |(name, kind): (&str, Kind)| Listed {
            name: name.into(),
            kind,
            info: None,
        };
        Ok(kinds.into_iter().map(listed).collect())
    }

    fn open(&self, path: &Path) -> Result<Span> {
        let file = segments(path)?;
        if file.is_empty() {
            return Err(std::io::Error::from(Errno::ISDIR).into());
        }
        let repo = extended(self.server.url.clone(), self.repo_path());
        let file: Vec<String> = file.into_iter().map(Into::into).collect();
        let url_at = move |revision: &str| {
            let parts = ["resolve", revision].into_iter();
            extended(repo.clone(), parts.chain(file.iter().map(String::as_str)))
        };
        let (url, commit) = (url_at(self.revision()), self.commit.clone());
        let observe = move |headers: &HeaderMap| {
            let named = headers.get("x-repo-commit");
            pin(&commit, named.and_then(|value| value.to_str().ok()));
            commit.get().map(|commit| url_at(commit))
        };
        let file = self.server.file(url).observed_by(Arc::new(observe));
        file.open(self.describe(path))
    }
}
