//! An `object_store` client that is made anew in each process, and finds its bucket's region.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::ObjectStore;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_store::Result;
use tokio::sync::{Mutex, Semaphore};

use crate::fault::{Cause, Fault, Outcome, traced};
use crate::runtime::{self, Local};

/// The ranges that are downloaded ahead share these. Each takes as many as [`turns_for`] says.
const TURNS: usize = 80;

/// Twenty long ranges fill a link. Short ones mostly wait for their replies, so more may run.
pub fn turns_for(length: u64) -> u32 {
    if length <= 64 << 10 { 1 } else { 4 }
}

#[async_trait]
pub trait Connect: Send + Sync {
    /// Runs on the caller's thread before each operation.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, region: Option<&str>) -> Outcome<Connected>;
}

#[derive(Clone)]
pub struct Connected {
    pub store: Arc<dyn ObjectStore>,
    pub is_unsigned: bool,
}

#[derive(Clone)]
pub struct Client {
    connector: Arc<dyn Connect>,
    session: Arc<PerProcess<Option<Local<Arc<Session>>>>>,
}

/// A client in one process.
pub struct Session {
    connector: Arc<dyn Connect>,
    connected: Mutex<Option<Connected>>,
    pub downloads: Semaphore,
}

impl Client {
    pub fn new(connector: impl Connect + 'static) -> Self {
        Self {
            connector: Arc::new(connector),
            session: Arc::new(PerProcess::new()),
        }
    }

    /// Call it on the thread that starts an operation, once for each.
    pub fn session(&self) -> Result<Arc<Session>> {
        self.connector.prepare()?;
        let new_session = || Session {
            connector: self.connector.clone(),
            connected: Mutex::default(),
            downloads: Semaphore::new(TURNS),
        };
        let mut slot = self.session.lock();
        let session = slot.get_or_insert_with(|| Local::new(Arc::new(new_session())));
        session.get().cloned()
    }

    /// Waits for an operation. The outer error is an interrupt, or a failure to start.
    pub fn run<T, F>(
        &self,
        operation: impl Fn(Arc<dyn ObjectStore>) -> F + Send + Sync + 'static,
    ) -> Result<Outcome<T>>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send,
    {
        let session = self.session()?;
        runtime::wait_for(async move { session.run(operation).await })
    }
}

impl Session {
    async fn connected(&self) -> Outcome<Connected> {
        let mut slot = self.connected.lock().await;
        match &*slot {
            Some(connected) => Ok(connected.clone()),
            None => Ok(slot.insert(self.connector.connect(None).await?).clone()),
        }
    }

    pub async fn run<T, F>(&self, operation: impl Fn(Arc<dyn ObjectStore>) -> F) -> Outcome<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let attempt = |Connected { store, is_unsigned }| {
            let work = traced(operation(store));
            async move {
                work.await.map_err(|mut fault| {
                    fault.lacks_credentials = is_unsigned;
                    fault
                })
            }
        };
        let outcome = attempt(self.connected().await?).await;
        let Some(region) = outcome.as_ref().err().and_then(other_region) else {
            return outcome;
        };
        let moved = self.connector.connect(Some(region)).await?;
        *self.connected.lock().await = Some(moved.clone());
        attempt(moved).await
    }
}

/// The bucket's region, if S3 refused a request because it was meant for another.
fn other_region(fault: &Fault) -> Option<&str> {
    match &fault.cause {
        Cause::Status { status, region, .. } if matches!(status.as_u16(), 301 | 307 | 400) => {
            region.as_deref()
        }
        _ => None,
    }
}
