//! AWS keys that the caller supplies, and that may change during a long run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use rustix::io::Errno;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_store::Result;

use crate::fault::{Cause, stop};

/// Whoever supplies temporary keys renews them many minutes before they expire.
const FRESH_FOR: Duration = Duration::from_secs(60);

pub struct Keys {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
}

/// It is called on the thread that starts a request, and never on one of the runtime's.
pub type AskForKeys = Box<dyn Fn() -> Result<Keys> + Send + Sync>;

pub struct RenewedKeys {
    ask: AskForKeys,
    latest: PerProcess<Option<(Instant, Arc<AwsCredential>)>>,
}

impl RenewedKeys {
    pub fn new(ask: AskForKeys) -> Self {
        Self {
            ask,
            latest: PerProcess::inheriting(),
        }
    }

    pub fn renew_if_due(&self) -> Result<()> {
        let asked = self.latest.lock().as_ref().map(|(asked, _)| *asked);
        if asked.is_none_or(|asked| asked.elapsed() > FRESH_FOR) {
            let Keys { id, secret, token } = (self.ask)()?;
            let credential = AwsCredential {
                key_id: id,
                secret_key: secret,
                token,
            };
            *self.latest.lock() = Some((Instant::now(), Arc::new(credential)));
        }
        Ok(())
    }
}

#[async_trait]
impl CredentialProvider for RenewedKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let latest = self.latest.lock().as_ref().map(|(_, keys)| keys.clone());
        latest.ok_or_else(|| stop(Cause::Lasting(Errno::ACCESS, "there are no keys".into())))
    }
}

impl std::fmt::Debug for RenewedKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RenewedKeys")
    }
}
