//! The HTTP clients of this process, each with its pool of connections.

use std::error::Error;

use reqwest::{Certificate, Client, NoProxy, Proxy, redirect};
use rustix::io::Errno;
use tensorkeep_buffer::fork::PerProcess;

use crate::fault::{Cause, innermost};
use crate::settings::Connection;

pub fn client_for(connection: &Connection) -> Result<Client, Cause> {
    static CLIENTS: PerProcess<Vec<(Connection, Client)>> = PerProcess::new();
    let mut clients = CLIENTS.lock();
    if let Some((_, client)) = clients.iter().find(|(known, _)| known == connection) {
        return Ok(client.clone());
    }
    // It fails only if it was installed before. `ring` lacks post-quantum key exchange, but the
    // transforms bring it along already.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    // A machine that has no certificates can still speak plain HTTP.
    let client = build(connection, !connection.disable_system_certificates)
        .or_else(|_| build(connection, false))
        .map_err(|error| {
            let cause = innermost(&*error);
            let cause = format!("the options for certificates or the proxy are unusable: {cause}");
            Cause::Lasting(Errno::INVAL, cause)
        })?;
    clients.push((connection.clone(), client.clone()));
    Ok(client)
}

fn build(connection: &Connection, trusts_system: bool) -> Result<Client, Box<dyn Error>> {
    let mut pem = Vec::new();
    if let Some(path) = &connection.ca_bundle {
        pem = std::fs::read(path).map_err(|error| format!("{path}: {error}"))?;
    }
    pem.push(b'\n');
    pem.extend(
        connection
            .proxy_ca_certificate
            .iter()
            .flat_map(|text| text.bytes()),
    );
    let certificates = Certificate::from_pem_bundle(&pem)?;
    let own_name = concat!("tensorkeep/", env!("CARGO_PKG_VERSION"));
    // HTTP/2 would put all ranges on one connection, and one connection is slow.
    let mut builder = Client::builder()
        .http1_only()
        .redirect(redirect::Policy::none())
        .user_agent(connection.user_agent.as_deref().unwrap_or(own_name))
        .tls_danger_accept_invalid_certs(connection.allow_invalid_certificates);
    builder = if trusts_system {
        builder.tls_certs_merge(certificates)
    } else {
        builder.tls_certs_only(certificates)
    };
    if let Some(timeout) = connection.connect_timeout {
        builder = builder.connect_timeout(timeout);
    }
    if let Some(url) = &connection.proxy_url {
        let excluded = connection.proxy_excludes.as_deref();
        builder = builder.proxy(Proxy::all(url)?.no_proxy(excluded.and_then(NoProxy::from_string)));
    }
    Ok(builder.build()?)
}
