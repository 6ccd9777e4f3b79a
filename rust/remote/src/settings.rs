//! The options that concern connections and retries, whatever the store.

use std::time::Duration;

use object_store::{BackoffConfig, RetryConfig};
use tensorkeep_store::{Result, invalid};

/// Keys and values, of which a later one wins. A key in upper case is an environment variable's
/// name, and is no error if it means nothing here.
pub type Options = Vec<(String, String)>;

/// The longest that any of the times may be, which keeps deadlines from overflowing.
const MAX_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub retry_timeout: Duration,
    max_retries: usize,
    stall_timeout: Duration,
    pub allow_http: bool,
    pub connection: Connection,
}

/// Stores for which this is equal share their connections.
#[derive(Clone, Default, PartialEq)]
pub struct Connection {
    pub connect_timeout: Option<Duration>,
    pub allow_invalid_certificates: bool,
    pub disable_system_certificates: bool,
    pub ca_bundle: Option<String>,
    pub proxy_url: Option<String>,
    pub proxy_ca_certificate: Option<String>,
    pub proxy_excludes: Option<String>,
    pub user_agent: Option<String>,
    /// The variables that the HTTP client reads when it is made.
    environment: Vec<Option<std::ffi::OsString>>,
}

const CLIENT_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

impl Settings {
    /// Also gives the options that are not its own.
    pub fn split_from(options: Options) -> Result<(Self, Options)> {
        let in_both_cases = |name: &str| [name.into(), name.to_lowercase()].map(std::env::var_os);
        let mut settings = Self {
            retry_timeout: Duration::from_secs(180),
            max_retries: usize::MAX,
            stall_timeout: Duration::from_secs(30),
            allow_http: true,
            connection: Connection {
                environment: CLIENT_VARIABLES
                    .into_iter()
                    .flat_map(in_both_cases)
                    .collect(),
                ..Connection::default()
            },
        };
        let mut others = Options::new();
        for (key, value) in options {
            if !settings.set(&key, &value)? {
                others.push((key, value));
            }
        }
        Ok((settings, others))
    }

    /// For a store that has no options but these.
    pub fn from_all(options: Options) -> Result<Self> {
        let (settings, others) = Self::split_from(options)?;
        others.iter().try_for_each(|(key, _)| pass_over(key))?;
        Ok(settings)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        let name = key.to_ascii_lowercase();
        let mut prefixes = ["aws_", "google_", "azure_"].into_iter();
        let name = (prefixes.find_map(|prefix| name.strip_prefix(prefix))).unwrap_or(&name);
        let must_be = |what| invalid!("the storage option {key} must be {what}, not {value:?}");
        let time = || parse_time(value).ok_or_else(|| must_be("a number of seconds"));
        let flag = || parse_flag(value).ok_or_else(|| must_be("true or false"));
        let (connection, text) = (&mut self.connection, Some(value.to_owned()));
        match name {
            "retry_timeout" => self.retry_timeout = time()?,
            "max_retries" => self.max_retries = value.parse().map_err(|_| must_be("a count"))?,
            "timeout" | "read_timeout" => self.stall_timeout = time()?,
            "allow_http" => self.allow_http = flag()?,
            "connect_timeout" => connection.connect_timeout = Some(time()?),
            "allow_invalid_certificates" => connection.allow_invalid_certificates = flag()?,
            "disable_system_certificates" => connection.disable_system_certificates = flag()?,
            "ca_bundle" => connection.ca_bundle = text,
            "proxy_url" => connection.proxy_url = text,
            "proxy_ca_certificate" => connection.proxy_ca_certificate = text,
            "proxy_excludes" => connection.proxy_excludes = text,
            "user_agent" => connection.user_agent = text,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// How long a request may go without a byte moving.
    pub fn stall_timeout(&self) -> Duration {
        let within_retries = self.retry_timeout.max(Duration::from_secs(1));
        self.stall_timeout.min(within_retries)
    }

    pub fn retries(&self) -> RetryConfig {
        RetryConfig {
            backoff: BackoffConfig {
                init_backoff: Duration::from_millis(25),
                max_backoff: (self.retry_timeout / 20).max(Duration::from_millis(50)),
                base: 2.,
            },
            max_retries: self.max_retries,
            retry_timeout: self.retry_timeout,
        }
    }

    /// For a look at an address where there may well be nobody.
    pub fn brief(&self) -> Self {
        Self {
            retry_timeout: Duration::from_secs(1),
            max_retries: 1,
            ..self.clone()
        }
    }
}

/// For a key that the store does not know.
pub fn pass_over(key: &str) -> Result<()> {
    if key.bytes().any(|byte| byte.is_ascii_lowercase()) {
        return Err(invalid!("{key:?} is not a storage option of this store"));
    }
    Ok(())
}

fn parse_time(text: &str) -> Option<Duration> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.map(|time| time.min(MAX_TIME))
}

/// The spellings that `object_store` takes.
pub fn parse_flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" | "y" => Some(true),
        "0" | "false" | "off" | "no" | "n" => Some(false),
        _ => None,
    }
}
