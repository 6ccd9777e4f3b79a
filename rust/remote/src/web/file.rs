//! One file on a web server, behind however many redirects.
//!
//! `object_store` is given a client for this file alone, whose requests all go to the address that
//! the redirects led to. They are followed again when that address expires.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use http::header::{CONTENT_LENGTH, ETAG, LAST_MODIFIED, LOCATION};
use http::{HeaderMap, HeaderValue};
use object_store::client::{HttpError, HttpRequest, HttpResponse, HttpService};
use object_store::http::HttpBuilder;
use rustix::io::Errno;
use tensorkeep_buffer::fork::{OnceBox, PerProcess};
use tensorkeep_store::{Result, Span};
use url::Url;

use crate::client::{Client, Connect, Connected};
use crate::download;
use crate::fault::{Cause, Outcome, innermost};
use crate::transport::{Connector, Transport, failed};

type Reply = std::result::Result<HttpResponse, HttpError>;

const MAX_REDIRECTS: usize = 10;

/// Sees the headers of each reply that comes from the file's own origin. It may give the
/// address that this version of the file has for good.
pub type Observer = Arc<dyn Fn(&HeaderMap) -> Option<Url> + Send + Sync>;

#[derive(Clone)]
pub struct WebFile {
    url: Url,
    /// They may hold a token, so they go to the origin of `url` and to no other.
    headers: HeaderMap,
    transport: Transport,
    observer: Option<Observer>,
    permanent: Arc<OnceBox<Url>>,
    resolved: Arc<PerProcess<Option<Url>>>,
}

impl WebFile {
    pub fn new(url: Url, headers: &HeaderMap, transport: &Transport) -> Self {
        Self {
            url,
            headers: headers.clone(),
            transport: transport.clone(),
            observer: None,
            permanent: Arc::default(),
            resolved: Arc::default(),
        }
    }

    pub fn observed_by(self, observer: Observer) -> Self {
        let observer = Some(observer);
        Self { observer, ..self }
    }

    pub fn open(self, name: String) -> Result<Span> {
        download::open(&Client::new(self), "file".into(), name)
    }

    /// For a small reply that is made on demand, and so has no ranges.
    pub fn read_whole(self) -> Result<Vec<u8>> {
        let read = Client::new(self).run(|store| async move {
            let reply = store.get_opts(&"file".into(), Default::default()).await?;
            reply.into_stream().map_ok(Vec::from).try_concat().await
        })?;
        Ok(read?)
    }

    async fn follow(&self, mut url: Url, request: &HttpRequest) -> Reply {
        let refuse = |cause: &str| failed(Cause::Lasting(Errno::IO, cause.into()));
        for _ in 0..=MAX_REDIRECTS {
            let (mut request, is_own) = (request.clone(), url.origin() == self.url.origin());
            if is_own {
                request.headers_mut().extend(self.headers.clone());
            }
            let reply = self.transport.send(url.clone(), request).await?;
            let observer = self.observer.as_ref().filter(|_| is_own);
            if let Some(permanent) = observer.and_then(|observer| observer(reply.headers())) {
                _ = self.permanent.set(Box::new(permanent));
            }
            let location = reply.headers().get(LOCATION);
            let Some(location) = location.filter(|_| reply.status().is_redirection()) else {
                *self.resolved.lock() = reply.status().is_success().then_some(url);
                return Ok(reply);
            };
            let next = url.join(&String::from_utf8_lossy(location.as_bytes()));
            url = match next {
                Ok(next) if next.scheme() == "https" || next.scheme() == url.scheme() => next,
                _ => {
                    return Err(refuse(
                        "the server redirects to an address that is less secure",
                    ));
                }
            };
        }
        Err(refuse("the server redirects without end"))
    }
}

#[async_trait]
impl HttpService for WebFile {
    async fn call(&self, request: HttpRequest) -> Reply {
        let home = self.permanent.get().unwrap_or(&self.url);
        let resolved = self.resolved.lock().clone();
        if let Some(url) = resolved.filter(|url| *url != self.url && url != home) {
            let reply = self.follow(url, &request).await?;
            let has_expired = matches!(reply.status().as_u16(), 400 | 401 | 403 | 404 | 410);
            if !has_expired {
                return Ok(with_missing_headers(reply));
            }
        }
        let reply = self.follow(home.clone(), &request).await?;
        Ok(with_missing_headers(reply))
    }
}

/// `object_store` wants a length, and resumes only a reply that has a tag. Plain servers may give
/// neither. The file's date then stands for its version.
fn with_missing_headers(mut reply: HttpResponse) -> HttpResponse {
    let headers = reply.headers_mut();
    let date = headers.remove(LAST_MODIFIED);
    let tag = [
        &b"W/"[..],
        date.as_ref().map_or(&[][..], HeaderValue::as_bytes),
    ]
    .concat();
    if let Ok(tag) = HeaderValue::from_bytes(&tag) {
        headers.entry(ETAG).or_insert(tag);
    }
    headers.entry(CONTENT_LENGTH).or_insert(u64::MAX.into());
    reply
}

#[async_trait]
impl Connect for WebFile {
    async fn connect(&self, _region: Option<&str>) -> Outcome<Connected> {
        let store = HttpBuilder::new()
            .with_url("http://unused.invalid")
            .with_http_connector(Connector::new(self.clone()))
            .with_retry(self.transport.settings.retries())
            .build()
            .map_err(|error| Cause::Lasting(Errno::INVAL, innermost(&error)))?;
        Ok(Connected {
            store: Arc::new(store),
            is_unsigned: self.headers.is_empty() && self.url.query().is_none(),
        })
    }
}

/// It shows nothing, since an address can hold a signature.
impl std::fmt::Debug for WebFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("WebFile")
    }
}
