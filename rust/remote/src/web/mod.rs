//! Files on web servers, which can only be read.

mod file;
mod hub;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use rustix::io::Errno;
use tensorkeep_store::{
    Create, Error, Hold, Info, Kind, Lease, Listed, Location, Result, Span, Store, Upload, invalid,
};
use url::Url;

use self::file::WebFile;
pub use self::hub::{Hub, Repo};
use crate::bucket::segments;
use crate::settings::{Options, Settings};
use crate::transport::Transport;

/// What [`ReadOnly`] makes a store of.
trait Site: Send + Sync {
    fn describe(&self, path: &Path) -> String;
    fn list(&self, folder: &Path) -> Result<Vec<Listed>>;
    fn open(&self, path: &Path) -> Result<Span>;
}

struct ReadOnly<S>(S);

fn read_only() -> Error {
    Error::os(Errno::ROFS, "such a URL can only be read")
}

impl<S: Site> Store for ReadOnly<S> {
    fn describe(&self, path: &Path) -> String {
        self.0.describe(path)
    }

    fn list(&self, folder: &Path) -> Result<Vec<Listed>> {
        self.0.list(folder)
    }

    fn stat(&self, path: &Path) -> Result<Option<Info>> {
        match self.0.open(path) {
            Ok(file) => Ok(Some(Info {
                kind: Kind::File,
                size: file.size(),
                ..Info::of_prefix()
            })),
            Err(error) if error.is_not_found() || error.is_a_folder() => {
                Ok((!self.list(path)?.is_empty()).then(Info::of_prefix))
            }
            Err(error) => Err(error),
        }
    }

    fn open(&self, path: &Path, _: Hold) -> Result<Span> {
        self.0.open(path)
    }

    fn create(&self, _: &Path, _: &Create) -> Result<Box<dyn Upload>> {
        Err(read_only())
    }

    fn remove(&self, _: &Path) -> Result<()> {
        Err(read_only())
    }

    fn make_folder(&self, _: &Path) -> Result<bool> {
        Err(read_only())
    }

    fn claim(&self, _: &Location) -> Result<Box<dyn Lease>> {
        Err(read_only())
    }
}

/// A server, with what is sent to it.
struct Server {
    /// It has no user or password: those have become a header.
    url: Url,
    headers: HeaderMap,
    transport: Transport,
}

impl Server {
    fn new(url: &str, options: Options, mut headers: Options) -> Result<Self> {
        let mut url = Url::parse(url).map_err(|error| invalid!("the URL is malformed: {error}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid!("the address must start with http:// or https://"));
        }
        if !url.username().is_empty() || url.password().is_some() {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let pair = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
            headers.insert(0, ("authorization".into(), format!("Basic {pair}")));
            _ = (url.set_username(""), url.set_password(None));
        }
        url.set_fragment(None);
        let mut checked = HeaderMap::new();
        for (name, value) in headers {
            match (HeaderName::try_from(&name), HeaderValue::try_from(value)) {
                (Ok(name), Ok(value)) => checked.insert(name, value),
                _ => {
                    return Err(invalid!(
                        "the header {name:?} holds a character that it cannot have"
                    ));
                }
            };
        }
        Ok(Self {
            url,
            headers: checked,
            transport: Transport::new(Settings::from_all(options)?),
        })
    }

    fn file(&self, url: Url) -> WebFile {
        WebFile::new(url, &self.headers, &self.transport)
    }
}

/// `url` with more parts to its path, each of which means just what it says.
fn extended<'a>(mut url: Url, parts: impl IntoIterator<Item = &'a str>) -> Url {
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    url
}

/// The site of one `http://` or `https://` URL. Its query also goes with the files beside it.
pub struct Web {
    server: Server,
    /// What the URL's own path means. A signature covers its spelling, so that is kept for it.
    path: PathBuf,
}

impl Web {
    pub fn locate(url: &str, options: Options, headers: Options) -> Result<Location> {
        let server = Server::new(url, options, headers)?;
        let path = percent_decode_str(server.url.path()).decode_utf8_lossy();
        let path = PathBuf::from(path.trim_start_matches('/'));
        let site = Self {
            server,
            path: path.clone(),
        };
        Ok(Location::new(Arc::new(ReadOnly(site)), path))
    }

    fn url_of(&self, path: &Path) -> Result<Url> {
        let mut url = self.server.url.clone();
        if path != self.path {
            url.set_path("");
            url = extended(url, segments(path)?);
        }
        Ok(url)
    }
}

impl Site for Web {
    fn describe(&self, path: &Path) -> String {
        let mut url = (self.url_of(path)).unwrap_or_else(|_| self.server.url.clone());
        url.set_query(None);
        url.into()
    }

    /// HTTP has no listings, so a sharded set is opened by its index.
    fn list(&self, _: &Path) -> Result<Vec<Listed>> {
        Ok(Vec::new())
    }

    fn open(&self, path: &Path) -> Result<Span> {
        self.server
            .file(self.url_of(path)?)
            .open(self.describe(path))
    }
}
