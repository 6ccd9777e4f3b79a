//! The last request of an upload, with its condition.

use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetOptions, GetResult, PutMode, PutOptions, PutPayload, UpdateVersion,
};
use tensorkeep_store::{Condition, ErrorKind, Result};

use crate::bucket::info_of;
use crate::client::Session;
use crate::fault::{Fault, Outcome};

/// Azure allows no punctuation in such a name.
const WRITER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("tensorkeepwriter"));

#[derive(Clone)]
pub struct Target {
    pub key: Path,
    /// It is stored with the object, to tell whether a request that lost its reply took effect.
    pub writer: String,
}

impl Target {
    pub fn attributes(&self) -> Attributes {
        Attributes::from_iter([(WRITER, self.writer.clone())])
    }

    async fn look(&self, session: &Session) -> Outcome<Option<GetResult>> {
        let options = || GetOptions::new().with_head(true);
        let found = session.run(|store| async move { store.get_opts(&self.key, options()).await });
        match found.await {
            Err(fault) if fault.status() == Some(404) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Holds the condition against what is there now, and gives the mode that makes it binding.
    pub async fn check(&self, session: &Session, only_if: &Condition) -> Result<PutMode> {
        if *only_if == Condition::Anything {
            return Ok(PutMode::Overwrite);
        }
        let found = self.look(session).await?.map(|found| found.meta);
        only_if.check(found.as_ref().map(info_of).as_ref())?;
        Ok(found.map_or(PutMode::Create, |meta| {
            let (e_tag, version) = (meta.e_tag, meta.version);
            PutMode::Update(UpdateVersion { e_tag, version })
        }))
    }

    /// Turns a failure into a success if the object is ours after all.
    pub async fn settle(&self, session: &Session, outcome: Outcome<()>) -> Outcome<()> {
        let is_ours =
            |found: GetResult| found.attributes.get(&WRITER) == self.attributes().get(&WRITER);
        match &outcome {
            Err(fault) if fault.was_retried() && matches!(fault.status(), Some(300..500)) => {
                let found = self.look(session).await?;
                if found.is_some_and(is_ours) {
                    Ok(())
                } else {
                    outcome
                }
            }
            _ => outcome,
        }
    }

    pub async fn put(&self, session: &Session, body: PutPayload, only_if: Condition) -> Result<()> {
        let mode = match only_if {
            Condition::Nothing => PutMode::Create,
            _ => self.check(session, &only_if).await?,
        };
        let is_conditional = mode != PutMode::Overwrite;
        let outcome = match self.put_as(session, &body, &mode).await {
            // A store that refuses conditions is treated as one that ignores them.
            Err(fault) if is_conditional && fault.status() == Some(501) => {
                self.put_as(session, &body, &PutMode::Overwrite).await
            }
            outcome => outcome,
        };
        match self.settle(session, outcome).await {
            Err(fault) if is_conditional && has_lost_race(&fault, &mode) => {
                Err(ErrorKind::Conflict("another writer has changed it".into()).into())
            }
            outcome => Ok(outcome?),
        }
    }

    async fn put_as(&self, session: &Session, body: &PutPayload, mode: &PutMode) -> Outcome<()> {
        let put = session.run(|store| async move {
            let options = |mode| PutOptions {
                mode,
                attributes: self.attributes(),
                ..PutOptions::default()
            };
            match store
                .put_opts(&self.key, body.clone(), options(mode.clone()))
                .await
            {
                // The options have turned conditions off.
                Err(object_store::Error::NotImplemented { .. }) => {
                    store
                        .put_opts(&self.key, body.clone(), options(PutMode::Overwrite))
                        .await
                }
                outcome => outcome,
            }
        });
        put.await.map(drop)
    }
}

fn has_lost_race(fault: &Fault, mode: &PutMode) -> bool {
    match fault.status() {
        Some(304 | 409 | 412) => true,
        Some(404) => *mode != PutMode::Create,
        _ => false,
    }
}
