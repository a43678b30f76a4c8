//! A cache of HTTP clients for Temporal. Steps that use the same certificates share a client.

use crate::model::{Error, ErrorContext, Result, text::list_error_causes};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, redirect};
use std::{collections::BTreeMap, time::Duration};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a long poll, which Temporal keeps open for 20 s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);
/// Limits the cache, which would otherwise grow with each certificate rotation.
const MAX_CLIENT_COUNT: usize = 64;

type OptionalPem = Option<String>;

static CLIENT_CACHE: Mutex<BTreeMap<(OptionalPem, OptionalPem), Client>> = Mutex::new(BTreeMap::new());

pub(super) fn get_or_build_client(identity_pem: OptionalPem, ca_pem: OptionalPem) -> Result<Client> {
    let key = (identity_pem, ca_pem);
    let mut clients = CLIENT_CACHE.lock();
    if let Some(client) = clients.get(&key) {
        return Ok(client.clone());
    }
    let client = build_client(key.0.as_deref(), key.1.as_deref())?;
    if clients.len() >= MAX_CLIENT_COUNT {
        clients.clear();
    }
    clients.insert(key, client.clone());
    Ok(client)
}

fn build_client(identity_pem: Option<&str>, ca_pem: Option<&str>) -> Result<Client> {
    let mut builder =
        Client::builder().redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
    if let Some(pem) = identity_pem {
        let build_pem_error = |_| {
            Error::invalid("the secret is not a certificate and its private key")
                .with_hint("store both in the secret, in PEM format")
        };
        builder = builder
            .identity(Identity::from_pem(pem.as_bytes()).map_err(build_pem_error).with_path_prefix("client_cert")?);
    }
    if let Some(pem) = ca_pem {
        let certificates =
            Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|certificates| !certificates.is_empty());
        let build_pem_error = || {
            Error::invalid("the secret contains no certificate")
                .with_hint("store the CA certificate in the secret, in PEM format")
        };
        builder = builder.tls_certs_only(certificates.ok_or_else(build_pem_error).with_path_prefix("ca_cert")?);
    }
    builder
        .build()
        .map_err(|error| Error::invalid(list_error_causes(&error).join(": ")).with_context("cannot initialize TLS"))
}
