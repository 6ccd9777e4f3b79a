//! The task that uploads a file's parts, and then joins them or aborts the upload.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use object_store::{MultipartUpload, PutMultipartOptions, PutPayload};
use tensorkeep_kernels::interrupt;
use tensorkeep_store::{Condition, Result};
use tokio::sync::{mpsc as channel, oneshot};
use tokio::task::JoinSet;

use super::commit::Target;
use crate::client::Session;
use crate::fault::traced;
use crate::runtime::{self, Local, POLL, lost_task};

/// The writer waits while the parts that are under way hold more than this.
const MAX_UNDER_WAY: usize = 80 << 20;
/// How long a failed or interrupted save waits for its abort, which then goes on unwatched.
const ABORT_WAIT: Duration = Duration::from_millis(400);

enum Command {
    Send(PutPayload),
    Commit(Condition),
}

enum Event {
    PartSent,
    Ended(Result<()>),
}

/// Dropping it aborts the upload, unless that is committed.
pub struct Multipart {
    commands: channel::UnboundedSender<Command>,
    events: Mutex<mpsc::Receiver<Event>>,
    under_way: Arc<AtomicUsize>,
    wanted: Option<oneshot::Sender<()>>,
}

struct Uploader {
    session: Arc<Session>,
    target: Target,
    commands: channel::UnboundedReceiver<Command>,
    events: mpsc::Sender<Event>,
    under_way: Arc<AtomicUsize>,
}

impl Multipart {
    pub fn begin(session: Arc<Session>, target: Target) -> Result<Self> {
        let ((commands, orders), (reports, events)) =
            (channel::unbounded_channel(), mpsc::channel());
        let ((wanted, unwanted), under_way) = (oneshot::channel(), Arc::<AtomicUsize>::default());
        let mut uploader = Uploader {
            session,
            target,
            commands: orders,
            events: reports,
            under_way: under_way.clone(),
        };
        runtime::detach(async move { uploader.run(unwanted).await })?;
        Ok(Self {
            commands,
            events: Mutex::new(events),
            under_way,
            wanted: Some(wanted),
        })
    }

    /// The upload's outcome, if it ends within `wait`. A part that is sent ends the wait too.
    fn outcome(&self, wait: Duration) -> Option<Result<()>> {
        let events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        match events.recv_timeout(wait) {
            Ok(Event::Ended(outcome)) => Some(outcome),
            Ok(Event::PartSent) | Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(lost_task())),
        }
    }
}

/// Returns once there is room for the next part.
pub fn send(multipart: &Local<Multipart>, part: PutPayload) -> Result<()> {
    let size = part.content_length();
    multipart.get()?.under_way.fetch_add(size, SeqCst);
    let has_ended = multipart.get()?.commands.send(Command::Send(part)).is_err();
    wait_while(multipart, |under_way| {
        has_ended || under_way > MAX_UNDER_WAY.max(size)
    })
}

/// Returns once every part has arrived.
pub fn drain(multipart: &Local<Multipart>) -> Result<()> {
    wait_while(multipart, |under_way| under_way > 0)
}

/// `must_wait` is given the bytes that are under way. The upload's end cuts the wait short.
fn wait_while(multipart: &Local<Multipart>, must_wait: impl Fn(usize) -> bool) -> Result<()> {
    while must_wait(multipart.get()?.under_way.load(SeqCst)) {
        if let Some(outcome) = multipart.get()?.outcome(POLL) {
            return outcome;
        }
        interrupt::check()?;
    }
    Ok(())
}

pub fn commit(multipart: &Local<Multipart>, only_if: &Condition) -> Result<()> {
    // If the upload has ended already, its outcome says why.
    _ = (multipart.get()?.commands).send(Command::Commit(only_if.clone()));
    wait_while(multipart, |_| true)
}

impl Drop for Multipart {
    fn drop(&mut self) {
        self.wanted = None;
        // The uploader hangs up when it has nothing left to do.
        let events = self.events.get_mut();
        let events = events.unwrap_or_else(PoisonError::into_inner);
        while events.recv_timeout(ABORT_WAIT).is_ok() {}
    }
}

impl Uploader {
    async fn run(&mut self, unwanted: oneshot::Receiver<()>) {
        let options = PutMultipartOptions {
            attributes: self.target.attributes(),
            ..PutMultipartOptions::default()
        };
        let (key, options) = (&self.target.key, &options);
        // Nothing stops this request: its reply holds the id that an abort needs.
        let begun = (self.session)
            .run(|store| async move { store.put_multipart_opts(key, options.clone()).await });
        let mut upload = match begun.await {
            Ok(upload) => upload,
            Err(fault) => return self.end(Err(fault.into())),
        };
        let outcome = tokio::select! {
            outcome = self.upload(&mut *upload) => outcome,
            _ = unwanted => Err(lost_task()),
        };
        let has_failed = outcome.is_err();
        self.end(outcome);
        if has_failed {
            _ = traced(upload.abort()).await;
        }
    }

    fn end(&mut self, outcome: Result<()>) {
        self.commands.close();
        _ = self.events.send(Event::Ended(outcome));
    }

    async fn upload(&mut self, upload: &mut dyn MultipartUpload) -> Result<()> {
        let (mut parts, mut commit) = (JoinSet::new(), None);
        let only_if = loop {
            if let Some(only_if) = commit.take_if(|_| parts.is_empty()) {
                break only_if;
            }
            tokio::select! {
                command = self.commands.recv(), if commit.is_none() => {
                    match command.ok_or_else(lost_task)? {
                        Command::Send(part) => {
                            let size = part.content_length();
                            let sending = traced(upload.put_part(part));
                            parts.spawn(async move { sending.await.map(|()| size) });
                        }
                        Command::Commit(only_if) => commit = Some(only_if),
                    }
                }
                Some(sent) = parts.join_next() => {
                    self.under_way.fetch_sub(sent.map_err(|_| lost_task())??, SeqCst);
                    _ = self.events.send(Event::PartSent);
                }
            }
        };
        // Joining parts takes no condition, so another writer can still come between these two.
        self.target.check(&self.session, &only_if).await?;
        let joined = traced(upload.complete()).await.map(drop);
        Ok(self.target.settle(&self.session, joined).await?)
    }
}
