//! Opens an object, and downloads ranges of the version that was opened.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, GetResult, ObjectMeta, ObjectStore};
use rustix::io::Errno;
use tensorkeep_store::distant::{DistantFile, Download, Fetch, Filling};
use tensorkeep_store::local::FileSource;
use tensorkeep_store::{Result, Span};

use crate::client::{Client, turns_for};
use crate::fault::{Cause, Fault, stop, with_trace};
use crate::runtime;
use crate::transport::ForContent;

const MAX_COPIES: usize = 10;

/// One version of an object.
#[derive(Clone)]
pub struct Pinned {
    pub key: Path,
    pub size: u64,
    pub tag: Option<String>,
}

/// An entity tag as it is compared. Listings and replies do not agree on its quotes.
pub fn bare(tag: &str) -> &str {
    tag.trim_matches('"')
}

fn content(range: Option<Range<u64>>) -> GetOptions {
    let mut options = GetOptions::new().with_range(range);
    options.extensions.insert(ForContent);
    options
}

/// One request gives the object's size, its version and its first bytes.
pub fn open(client: &Client, key: Path, name: String) -> Result<Span> {
    let opened = client.run({
        let key = key.clone();
        move |store| head_of(store, key.clone())
    })?;
    match opened {
        Ok((meta, head)) => {
            let (size, tag) = (meta.size, meta.e_tag);
            Ok(Pinned { key, size, tag }.into_span(client, head, name))
        }
        // An empty object has no first byte to give.
        Err(fault) if matches!(fault.cause, Cause::IgnoredRange) || fault.status() == Some(416) => {
            let copy = client.run(move |store| copy_of(store, key.clone()))??;
            Ok(Span::new(FileSource::new(copy)?, name))
        }
        Err(fault) => Err(fault.into()),
    }
}

async fn head_of(
    store: Arc<dyn ObjectStore>,
    key: Path,
) -> object_store::Result<(ObjectMeta, Vec<u8>)> {
    let reply = store.get_opts(&key, content(Some(0..DistantFile::HEAD_SIZE)));
    let reply = reply.await?;
    let (meta, len) = (reply.meta.clone(), reply.range.end as usize);
    let (mut head, mut chunks) = (Vec::with_capacity(len), reply.into_stream());
    while let Some(chunk) = chunks.try_next().await? {
        head.extend_from_slice(&chunk);
        if head.len() > len {
            return Err(stop(Cause::IgnoredRange));
        }
    }
    Ok((meta, head))
}

/// For a server that ignores ranges, where each read would otherwise download the file again.
async fn copy_of(store: Arc<dyn ObjectStore>, key: Path) -> object_store::Result<std::fs::File> {
    let unwritable = |error: std::io::Error| {
        let cause = format!("the server ignores ranges, and a temporary copy failed: {error}");
        stop(Cause::Lasting(
            Errno::from_io_error(&error).unwrap_or(Errno::IO),
            cause,
        ))
    };
    let mut tries = 0;
    loop {
        let mut file = tempfile::tempfile().map_err(unwritable)?;
        let mut chunks = store.get_opts(&key, content(None)).await?.into_stream();
        let copied = async {
            while let Some(chunk) = chunks.try_next().await? {
                file.write_all(&chunk).map_err(unwritable)?;
            }
            Ok(())
        };
        tries += 1;
        // A broken download cannot be resumed from such a server, so it starts again.
        match copied.await {
            Err(_) if could_not_resume() && tries < MAX_COPIES => {}
            outcome => return outcome.map(|()| file),
        }
    }
}

fn could_not_resume() -> bool {
    with_trace(|trace| matches!(trace.last, Some(Cause::IgnoredRange))) == Some(true)
}

impl Pinned {
    pub fn into_span(self, client: &Client, head: Vec<u8>, name: String) -> Span {
        let size = self.size;
        let ranges = Ranges {
            client: client.clone(),
            object: Arc::new(self),
        };
        Span::new(DistantFile::new(size, head, ranges), name)
    }

    /// The condition spares a download. The comparison covers servers that ignore the condition.
    async fn get(
        &self,
        store: &dyn ObjectStore,
        range: Option<Range<u64>>,
    ) -> object_store::Result<GetResult> {
        let strong = self.tag.as_deref().filter(|tag| !tag.starts_with("W/"));
        let options = content(range).with_if_match(strong.map(|tag| format!("\"{}\"", bare(tag))));
        let reply = store.get_opts(&self.key, options).await?;
        let tags = [&self.tag, &reply.meta.e_tag].map(|tag| tag.as_deref().map(bare));
        if reply.meta.size != self.size || tags[0] != tags[1] {
            return Err(stop(Cause::Replaced));
        }
        Ok(reply)
    }

    /// Passes on the bytes from `next` to `end`, and keeps `next` up to date.
    async fn pour(
        &self,
        store: Arc<dyn ObjectStore>,
        (next, end): (&AtomicU64, u64),
        is_ranged: bool,
        filling: &Filling,
    ) -> object_store::Result<()> {
        let range = is_ranged.then(|| next.load(Relaxed)..end);
        let reply = self.get(&*store, range).await?;
        let (mut at, mut chunks) = (reply.range.start, reply.into_stream());
        while let Some(chunk) = chunks.try_next().await? {
            let (from, to) = (next.load(Relaxed), end.min(at + chunk.len() as u64));
            if from < to {
                let wanted = (from - at) as usize..(to - at) as usize;
                filling.push(Box::new(chunk.slice(wanted)));
                next.store(to, Relaxed);
            }
            at += chunk.len() as u64;
            // A ranged reply is read to its end, which frees its connection for the next.
            if at > end || (at == end && !is_ranged) {
                break;
            }
        }
        Ok(())
    }
}

struct Ranges {
    client: Client,
    object: Arc<Pinned>,
}

impl Fetch for Ranges {
    fn start(&self, range: Range<u64>, is_awaited: bool, filling: Filling) -> Result<Download> {
        let (session, object) = (self.client.session()?, self.object.clone());
        let download = async move {
            let turns = turns_for(range.end - range.start);
            let _turn = match is_awaited {
                true => None,
                false => session.downloads.acquire_many(turns).await.ok(),
            };
            let next = AtomicU64::new(range.start);
            let (object, rest, into) = (&object, (&next, range.end), &filling);
            let pour = |ranged| session.run(move |store| object.pour(store, rest, ranged, into));
            let outcome = match pour(true).await {
                Err(fault) if matches!(fault.cause, Cause::IgnoredRange) => pour(false).await,
                outcome => outcome,
            };
            if let Err(fault) = outcome.map_err(as_replacement) {
                filling.fail(move || fault.clone().into());
            }
        };
        Ok(Box::new(runtime::spawn(download)?))
    }
}

/// These answers mean that the object that was opened is no longer there.
fn as_replacement(fault: Fault) -> Fault {
    match fault.status() {
        Some(404 | 412 | 416) => Cause::Replaced.into(),
        _ => fault,
    }
}
