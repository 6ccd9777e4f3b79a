//! Sends the requests of `object_store`, and sees to the faults that it would not retry.
//!
//! Every request of ours is safe to send twice, so every fault of the network is reported as one
//! that may be retried. A reply that is not a file's content is read whole, so that one that is cut
//! short is retried too. No redirect is followed here.

mod connections;
mod listing;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use http::header::RANGE;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use rustix::io::Errno;
use tokio::sync::Notify;
use tokio::time::timeout;
use url::Url;

use crate::fault::{Cause, innermost, may_pass, with_trace};
use crate::settings::Settings;
use crate::traffic;

/// How long a server that has never answered is tried. Its address is most likely mistyped.
const FIRST_CONTACT: Duration = Duration::from_secs(3);
/// The most of a listing or another reply that is read whole.
const MAX_REPLY: usize = 64 << 20;

/// Marks a request for a file's content, whose reply is passed on as it arrives.
#[derive(Clone, Copy)]
pub struct ForContent;

#[derive(Clone)]
pub struct Transport {
    pub settings: Arc<Settings>,
    has_had_reply: Arc<AtomicBool>,
}

impl Transport {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            has_had_reply: Arc::default(),
        }
    }

    /// Sends the request to `url`, whatever its own is.
    pub async fn send(&self, url: Url, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_retry = with_trace(|trace| {
            let is_retry = match trace.last.take() {
                Some(Cause::Status { status, .. }) => !status.is_redirection(),
                last => last.is_some(),
            };
            trace.retries += u64::from(is_retry);
            is_retry
        });
        traffic::count(|traffic| {
            traffic.requests += 1;
            traffic.retries += u64::from(is_retry == Some(true));
        });
        let is_content = request.extensions().get::<ForContent>().is_some();
        let is_ranged = request.headers().contains_key(RANGE);
        let is_listing = url.query_pairs().any(|(name, _)| name == "list-type");
        let mut reply = self.exchange(url, request).await.map_err(failed)?;
        self.has_had_reply.store(true, Relaxed);
        let (status, headers) = (reply.status(), std::mem::take(reply.headers_mut()));
        let content = self.content_of(reply);
        let (body, shown) = if is_content && status.is_success() {
            if is_ranged && status != StatusCode::PARTIAL_CONTENT {
                return Err(failed(Cause::IgnoredRange));
            }
            let frames = StreamBody::new(content.map_ok(http_body::Frame::data));
            (HttpResponseBody::new(frames), status)
        } else {
            let mut body = whole(content).await?;
            if is_listing {
                body = listing::without_odd_keys(body);
            }
            let shown = note_answer(status, &headers, &body);
            (body.into(), shown)
        };
        let mut response = HttpResponse::new(body);
        (*response.status_mut(), *response.headers_mut()) = (shown, headers);
        Ok(response)
    }

    /// Waits for the reply's head, for as long as the request's body keeps moving.
    async fn exchange(&self, url: Url, request: HttpRequest) -> Result<reqwest::Response, Cause> {
        if url.scheme() == "http" && !self.settings.allow_http {
            let cause = "the address is plain HTTP, and allow_http is false";
            return Err(Cause::Lasting(Errno::ACCESS, cause.into()));
        }
        let client = connections::client_for(&self.settings.connection)?;
        let ((head, body), moved) = (request.into_parts(), Arc::new(Notify::new()));
        let has_body = body.content_length() > 0 || head.method == Method::POST;
        let mut request = reqwest::Request::new(head.method, url);
        *request.headers_mut() = head.headers;
        if has_body {
            let moved = moved.clone();
            *request.body_mut() = Some(match body.as_bytes() {
                Some(bytes) => bytes.clone().into(),
                None => {
                    reqwest::Body::wrap_stream(body.into_data_stream().inspect_ok(move |sent| {
                        traffic::count(|traffic| traffic.bytes_sent += sent.len() as u64);
                        moved.notify_one();
                    }))
                }
            });
        }
        let (mut reply, limit) = (
            Box::pin(client.execute(request)),
            self.settings.stall_timeout(),
        );
        loop {
            tokio::select! {
                reply = &mut reply => return reply.map_err(|error| self.cause_of(error)),
                moved = timeout(limit, moved.notified()) => moved.map_err(|_| stalled(limit))?,
            }
        }
    }

    fn content_of(
        &self,
        reply: reqwest::Response,
    ) -> impl Stream<Item = Result<Bytes, HttpError>> + use<> {
        let limit = self.settings.stall_timeout();
        stream::try_unfold(reply, move |mut reply| async move {
            let chunk = match timeout(limit, reply.chunk()).await {
                Ok(chunk) => chunk.map_err(|error| Cause::Broken(innermost(&error.without_url()))),
                Err(_) => Err(stalled(limit)),
            };
            Ok(chunk.map_err(failed)?.map(|chunk| {
                traffic::count(|traffic| traffic.bytes_received += chunk.len() as u64);
                (chunk, reply)
            }))
        })
    }

    fn cause_of(&self, error: reqwest::Error) -> Cause {
        let error = error.without_url();
        let (text, waited) = (innermost(&error), with_trace(|trace| trace.began.elapsed()));
        let is_absent = error.is_connect() && !self.has_had_reply.load(Relaxed);
        if is_of_tls(&error) && error.is_connect() {
            Cause::Lasting(Errno::PROTO, format!("no secure connection: {text}"))
        } else if error.is_builder() {
            Cause::Lasting(Errno::INVAL, text)
        } else if is_absent && waited.is_some_and(|waited| waited > FIRST_CONTACT) {
            Cause::Lasting(Errno::CONNREFUSED, format!("no connection: {text}"))
        } else {
            Cause::Broken(text)
        }
    }
}

fn is_of_tls(error: &(dyn Error + 'static)) -> bool {
    // An `io::Error` hides what it wraps from `source`.
    let wrapped = error.downcast_ref::<std::io::Error>();
    let inner = match wrapped.and_then(std::io::Error::get_ref) {
        Some(inner) => Some(inner as &(dyn Error + 'static)),
        None => error.source(),
    };
    error.is::<rustls::Error>() || inner.is_some_and(is_of_tls)
}

fn stalled(limit: Duration) -> Cause {
    Cause::Broken(format!("nothing moved for {} s", limit.as_secs_f32()))
}

/// Notes the cause, and tells `object_store` whether to try again.
pub fn failed(cause: Cause) -> HttpError {
    let kind = match cause {
        Cause::Broken(_) => HttpErrorKind::Request,
        _ => HttpErrorKind::Unknown,
    };
    with_trace(|trace| trace.last = Some(cause));
    HttpError::new(kind, std::io::Error::other("the request failed"))
}

async fn whole(
    content: impl Stream<Item = Result<Bytes, HttpError>>,
) -> Result<Vec<u8>, HttpError> {
    let append = |mut body: Vec<u8>, chunk: Bytes| async move {
        if body.len() + chunk.len() > MAX_REPLY {
            let cause = format!("the server's reply is past the limit of {MAX_REPLY} bytes");
            return Err(failed(Cause::Lasting(Errno::IO, cause)));
        }
        body.extend_from_slice(&chunk);
        Ok(body)
    };
    content.try_fold(Vec::new(), append).await
}

/// Notes an answer that is no success. Returns the status that makes `object_store` act rightly.
fn note_answer(status: StatusCode, headers: &http::HeaderMap, body: &[u8]) -> StatusCode {
    let header = |name| name_in(headers.get(name)?.to_str().ok()?);
    let text = String::from_utf8_lossy(&body[..body.len().min(4096)]);
    // S3 can report that joining an upload's parts failed after it has answered 200.
    let status = match status {
        StatusCode::OK if text.contains("<Error><Code>") => StatusCode::INTERNAL_SERVER_ERROR,
        status if status.is_success() => return status,
        status => status,
    };
    let in_body = || name_in(text.split_once("<Code>")?.1.split_once("</Code>")?.0);
    let code = in_body().or_else(|| header("x-error-code"));
    let is_passing = matches!(
        code.as_deref(),
        Some("RequestTimeout" | "ConditionalRequestConflict")
    );
    let region = header("x-amz-bucket-region");
    let status = if is_passing {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        status
    };
    let cause = Cause::Status {
        status,
        code,
        region,
    };
    with_trace(|trace| trace.last = Some(cause));
    if status.is_server_error() && !may_pass(status) {
        StatusCode::BAD_REQUEST
    } else {
        status
    }
}

/// The text, if it is a short name that is safe to show and to put into an address.
fn name_in(text: &str) -> Option<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    ((1..=64).contains(&text.len()) && text.bytes().all(is_plain)).then(|| text.into())
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let url = Url::parse(&request.uri().to_string()).map_err(|error| {
            let cause = format!("the endpoint is not a URL: {error}");
            failed(Cause::Lasting(Errno::INVAL, cause))
        })?;
        self.send(url, request).await
    }
}

/// Hands `object_store` a service of ours.
#[derive(Debug)]
pub struct Connector(HttpClient);

impl Connector {
    pub fn new(service: impl HttpService) -> Self {
        Self(HttpClient::new(service))
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

/// It shows nothing, since a proxy's address can hold a password.
impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Transport")
    }
}
