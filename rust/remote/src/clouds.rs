//! Makes the `object_store` client of each cloud.

use std::str::FromStr;
use std::sync::Arc;

use async_trait::async_trait;
use object_store::ObjectStore;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::azure::{MicrosoftAzure, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorage, GoogleCloudStorageBuilder};
use rustix::io::Errno;
use tensorkeep_store::{Result, invalid};
use url::Url;

use crate::client::{Connect, Connected};
use crate::credentials::{AskForKeys, RenewedKeys};
use crate::fault::{Cause, Outcome, innermost, traced};
use crate::settings::{Options, Settings, parse_flag, pass_over};
use crate::transport::{Connector, Transport};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

impl Cloud {
    pub fn scheme(self) -> &'static str {
        match self {
            Cloud::S3 => "s3",
            Cloud::Google => "gs",
            Cloud::Azure => "az",
        }
    }

    pub fn of_scheme(scheme: &str) -> Option<Self> {
        let mut all = [Cloud::S3, Cloud::Google, Cloud::Azure].into_iter();
        all.find(|cloud| cloud.scheme() == scheme)
    }
}

/// How a bucket is reached. No environment variable adds to it.
pub struct Access {
    pub options: Options,
    /// For S3, in place of keys among the options.
    pub keys: Option<AskForKeys>,
    /// No credentials were configured. The machine's own are used if it has any.
    pub may_be_anonymous: bool,
}

pub struct CloudConnector {
    builder: Builder,
    transport: Transport,
    keys: Option<Arc<RenewedKeys>>,
    may_be_anonymous: bool,
    is_unsigned: bool,
}

#[derive(Clone)]
enum Builder {
    S3(Box<AmazonS3Builder>),
    Google(Box<GoogleCloudStorageBuilder>),
    Azure(Box<MicrosoftAzureBuilder>),
}

enum Built {
    S3(AmazonS3),
    Google(GoogleCloudStorage),
    Azure(MicrosoftAzure),
}

fn configured<B, K: FromStr>(
    builder: B,
    options: &Options,
    with_config: impl Fn(B, K, &str) -> B,
) -> Result<Box<B>> {
    let set = |builder, (key, value): &(String, String)| match key.to_ascii_lowercase().parse() {
        Ok(known) => Ok(with_config(builder, known, value)),
        Err(_) => pass_over(key).map(|()| builder),
    };
    options.iter().try_fold(builder, set).map(Box::new)
}

/// `object_store` panics on an address or a header that it cannot spell.
fn check_option((key, value): &(String, String)) -> Result<()> {
    let name = key.to_ascii_lowercase();
    let is_address = name.contains("endpoint") && !name.contains("use_") || name.ends_with("_url");
    let is_web = |url: Url| matches!(url.scheme(), "http" | "https");
    if is_address && !(Url::parse(value).is_ok_and(is_web) && value.parse::<http::Uri>().is_ok()) {
        return Err(invalid!("{key} must be an http:// or https:// address"));
    }
    let is_in_header = ["key_id", "token", "region", "account_name"].map(|end| name.ends_with(end));
    if is_in_header.contains(&true) && !value.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid!(
            "{key} holds a space, a line break or another character that it cannot have"
        ));
    }
    Ok(())
}

impl CloudConnector {
    pub fn new(cloud: Cloud, bucket: &str, access: Access) -> Result<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._$:".contains(&byte);
        if !bucket.bytes().all(is_plain) || bucket.trim_matches('.').is_empty() {
            return Err(invalid!("{bucket:?} is not the name of a bucket"));
        }
        let (settings, mut options) = Settings::split_from(access.options)?;
        options.retain(|(_, value)| !value.is_empty());
        let keys = access.keys.map(|ask| Arc::new(RenewedKeys::new(ask)));
        let builder = match cloud {
            Cloud::S3 => {
                // Not every store that speaks S3 removes in bulk.
                let start = AmazonS3Builder::new().with_disable_bulk_delete(true);
                let mut s3 = *configured(start, &options, |b, key, v| b.with_config(key, v))?;
                if let Some(keys) = &keys {
                    s3 = s3.with_credentials(keys.clone());
                }
                Builder::S3(Box::new(s3.with_bucket_name(bucket)))
            }
            Cloud::Google => {
                let start = GoogleCloudStorageBuilder::new();
                let google = configured(start, &options, |b, key, v| b.with_config(key, v))?;
                Builder::Google(Box::new(google.with_bucket_name(bucket)))
            }
            Cloud::Azure => {
                let start = MicrosoftAzureBuilder::new();
                let azure = configured(start, &options, |b, key, v| b.with_config(key, v))?;
                Builder::Azure(Box::new(azure.with_container_name(bucket)))
            }
        };
        options.iter().try_for_each(check_option)?;
        let skips = |(key, _): &&(String, String)| key.to_lowercase().ends_with("skip_signature");
        let skip = options.iter().rfind(skips);
        let connector = Self {
            builder,
            transport: Transport::new(settings),
            keys,
            may_be_anonymous: access.may_be_anonymous,
            is_unsigned: skip.is_some_and(|(_, value)| parse_flag(value) == Some(true)),
        };
        match connector.build(&connector.transport, connector.is_unsigned, None) {
            Ok(_) => Ok(connector),
            Err(error) => Err(invalid!("{}", unusable(&error))),
        }
    }

    fn build(
        &self,
        transport: &Transport,
        is_unsigned: bool,
        region: Option<&str>,
    ) -> object_store::Result<Built> {
        macro_rules! build {
            ($builder:expr) => {
                $builder
                    .with_http_connector(Connector::new(transport.clone()))
                    .with_retry(transport.settings.retries())
                    .with_skip_signature(is_unsigned)
                    .build()?
            };
        }
        Ok(match (self.builder.clone(), region) {
            (Builder::S3(s3), Some(region)) => Built::S3(build!(s3.with_region(region))),
            (Builder::S3(s3), None) => Built::S3(build!(s3)),
            (Builder::Google(google), _) => Built::Google(build!(google)),
            (Builder::Azure(azure), _) => Built::Azure(build!(azure)),
        })
    }

    /// Asks the cloud's metadata address, which answers only on that cloud's own machines.
    async fn machine_has_credentials(&self) -> bool {
        let transport = Transport::new(self.transport.settings.brief());
        let ask = async {
            match self.build(&transport, false, None)? {
                Built::S3(s3) => s3.credentials().get_credential().await.map(drop),
                Built::Google(google) => google.credentials().get_credential().await.map(drop),
                Built::Azure(azure) => azure.credentials().get_credential().await.map(drop),
            }
        };
        traced(ask).await.is_ok()
    }
}

fn unusable(error: &object_store::Error) -> String {
    format!("the storage options are unusable: {}", innermost(error))
}

#[async_trait]
impl Connect for CloudConnector {
    fn prepare(&self) -> Result<()> {
        self.keys.iter().try_for_each(|keys| keys.renew_if_due())
    }

    async fn connect(&self, region: Option<&str>) -> Outcome<Connected> {
        let is_unsigned =
            self.is_unsigned || (self.may_be_anonymous && !self.machine_has_credentials().await);
        let built = self.build(&self.transport, is_unsigned, region);
        let store: Arc<dyn ObjectStore> =
            match built.map_err(|error| Cause::Lasting(Errno::INVAL, unusable(&error)))? {
                Built::S3(s3) => Arc::new(s3),
                Built::Google(google) => Arc::new(google),
                Built::Azure(azure) => Arc::new(azure),
            };
        Ok(Connected { store, is_unsigned })
    }
}
