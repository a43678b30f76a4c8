//! Tests `TemporalClient` against a local fake of Temporal 1.31 that requires mutual TLS and an API key.

use super::*;
use crate::model::ErrorKind;
use axum::{
    Json, Router,
    extract::{Path, Request, State},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use base64::prelude::BASE64_STANDARD;
use http::{StatusCode, header::AUTHORIZATION};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};
use std::{collections::HashMap, sync::Arc};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{RootCertStore, ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer, server::WebPkiClientVerifier},
};

struct FakeWorkflow {
    start_request: Value,
    close_event: Option<Value>,
}

type FakeWorkflowStore = Arc<Mutex<HashMap<String, FakeWorkflow>>>;

struct FakeTemporal {
    def: TemporalDef,
    secrets: HashMap<&'static str, String>,
    workflows: FakeWorkflowStore,
}

fn build_error_response(status: StatusCode, detail_type: &str) -> Response {
    let detail = json!({ "@type": format!("type.googleapis.com/temporal.api.errordetails.v1.{detail_type}") });
    (status, Json(json!({ "message": "request failed", "details": [detail] }))).into_response()
}

async fn handle_start(
    State(store): State<FakeWorkflowStore>,
    Path(id): Path<String>,
    Json(body): Json<Value>,
) -> Response {
    if id == "rate-limited" {
        return build_error_response(StatusCode::TOO_MANY_REQUESTS, "ResourceExhaustedFailure");
    }
    let mut workflows = store.lock();
    let workflow = workflows.entry(id).or_insert(FakeWorkflow { start_request: body.clone(), close_event: None });
    if workflow.start_request["requestId"] != body["requestId"] {
        return build_error_response(StatusCode::CONFLICT, "WorkflowExecutionAlreadyStartedFailure");
    }
    Json(json!({ "started": true })).into_response()
}

async fn handle_history(State(store): State<FakeWorkflowStore>, Path(id): Path<String>) -> Response {
    match store.lock().get(&id) {
        Some(workflow) => Json(json!({ "history": { "events": workflow.close_event.as_slice() } })).into_response(),
        None => build_error_response(StatusCode::NOT_FOUND, "NotFoundFailure"),
    }
}

async fn handle_cancel(State(store): State<FakeWorkflowStore>, Path(id): Path<String>) -> Response {
    let mut workflows = store.lock();
    let Some(workflow) = workflows.get_mut(&id) else {
        return build_error_response(StatusCode::NOT_FOUND, "NotFoundFailure");
    };
    workflow.close_event.get_or_insert(json!({ "workflowExecutionCanceledEventAttributes": {} }));
    Json(json!({})).into_response()
}

async fn require_api_key(request: Request, next: Next) -> Response {
    match request.headers().get(AUTHORIZATION) {
        Some(key) if key == "Bearer test-api-key" => next.run(request).await,
        _ => build_error_response(StatusCode::FORBIDDEN, "PermissionDeniedFailure"),
    }
}

impl FakeTemporal {
    async fn start() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let [(server_cert, server_key), (client_cert, client_key)] = ["127.0.0.1", "client"].map(|name| {
            let key = KeyPair::generate().unwrap();
            (CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &authority).unwrap(), key)
        });
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone()).unwrap();
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![server_cert.der().clone()], PrivateKeyDer::Pkcs8(server_key.serialize_der().into()));
        let tls_acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

        let workflows = FakeWorkflowStore::default();
        let routes = Router::new().route("/{id}", post(handle_start)).route("/{id}/history", get(handle_history));
        let routes = routes.route("/{id}/cancel", post(handle_cancel)).with_state(workflows.clone());
        let router = Router::new().nest("/api/v1/namespaces/default/workflows", routes).layer(from_fn(require_api_key));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(socket) = tls_acceptor.accept(socket).await else { continue };
                let service = TowerToHyperService::new(router.clone());
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        let def = json!({ "url": url, "workflow": "Build", "api_key": "KEY", "client_cert": "CERT", "ca_cert": "CA" });
        let secrets = [
            ("KEY", "test-api-key".into()),
            ("CERT", client_cert.pem() + &client_key.serialize_pem()),
            ("CA", authority.pem()),
        ];
        Self { def: serde_json::from_value(def).unwrap(), secrets: secrets.into(), workflows }
    }

    fn build_client(&self, edit_definition: impl FnOnce(&mut TemporalDef)) -> Result<TemporalClient> {
        let mut def = self.def.clone();
        edit_definition(&mut def);
        TemporalClient::new(&def, &|name| Ok(self.secrets[&**name].clone()))
    }

    fn close_workflow(&self, id: &str, event_type: &str, attributes: Value) {
        let event = json!({ "eventId": "5", format!("workflowExecution{event_type}EventAttributes"): attributes });
        self.workflows.lock().get_mut(id).unwrap().close_event = Some(event);
    }
}

#[tokio::test]
async fn start_is_idempotent_and_preserves_large_integers() {
    const INPUT: &str = r#"{"n":123456789012345678901234567890}"#;
    let server = FakeTemporal::start().await;
    let client = server.build_client(|_| ()).unwrap();
    for _ in 0..2 {
        client.start_workflow("one", INPUT).await.unwrap();
    }
    assert_eq!(client.poll_workflow_result("one").await, Ok(None));
    let request = server.workflows.lock()["one"].start_request.clone();
    assert_eq!(request["workflowIdReusePolicy"], "WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE");
    server.close_workflow("one", "Completed", json!({ "result": request["input"] }));
    let Ok(Some(TemporalWorkflowResult::Completed(result))) = client.poll_workflow_result("one").await else {
        panic!("the workflow has not completed")
    };
    assert_eq!(result.to_string(), INPUT);

    let existing_workflow = FakeWorkflow { start_request: json!({ "requestId": "another" }), close_event: None };
    server.workflows.lock().insert("existing".into(), existing_workflow);
    assert_eq!(client.start_workflow("existing", INPUT).await, Ok(()));
}

#[tokio::test]
async fn close_events_map_to_workflow_results() {
    let server = FakeTemporal::start().await;
    let client = server.build_client(|_| ()).unwrap();
    client.start_workflow("one", "{}").await.unwrap();
    let build_failure =
        |outcome: &str| Some(TemporalWorkflowResult::Failed(format!("the Temporal workflow {outcome}")));
    let encrypted_payload =
        json!({ "metadata": { "encoding": BASE64_STANDARD.encode("binary/encrypted") }, "data": "AAEC" });
    let encrypted_result = json!({ "encoding": "binary/encrypted", "base64": "AAEC" });
    for (event_type, attributes, expected) in [
        ("Completed", json!({}), Some(TemporalWorkflowResult::Completed(Value::Null))),
        (
            "Completed",
            json!({ "result": { "payloads": [encrypted_payload] } }),
            Some(TemporalWorkflowResult::Completed(encrypted_result)),
        ),
        (
            "Failed",
            json!({ "failure": { "message": "a", "cause": { "message": "b" } } }),
            build_failure("failed: a: b"),
        ),
        ("Failed", json!({ "failure": { "message": "a" }, "newExecutionRunId": "retry" }), None),
        ("ContinuedAsNew", json!({ "newExecutionRunId": "next" }), None),
        ("TimedOut", json!({}), build_failure("timed out")),
        ("Terminated", json!({ "reason": "stuck" }), build_failure("was terminated: stuck")),
    ] {
        server.close_workflow("one", event_type, attributes);
        assert_eq!(client.poll_workflow_result("one").await, Ok(expected), "{event_type}");
    }
    client.start_workflow("two", "{}").await.unwrap();
    for id in ["two", "two", "unknown"] {
        assert_eq!(client.cancel_workflow(id).await, Ok(()));
    }
    assert_eq!(client.poll_workflow_result("two").await, Ok(build_failure("was cancelled")));
}

#[tokio::test]
async fn only_transient_errors_have_kind_unavailable() {
    let server = FakeTemporal::start().await;
    type EditDefinitionFn = fn(&mut TemporalDef);
    let cases: [(EditDefinitionFn, _, _, _); 8] = [
        (|_| (), "rate-limited", ErrorKind::Unavailable, "429"),
        (|_| (), "a/b", ErrorKind::Invalid, "slash"),
        (|def| def.api_key = None, "one", ErrorKind::Forbidden, "api_key"),
        (|def| def.client_cert = None, "one", ErrorKind::Unavailable, "no response"),
        (|def| def.ca_cert = None, "one", ErrorKind::Unavailable, "certificate"),
        (
            |def| def.ca_cert = def.api_key.clone(),
            "one",
            ErrorKind::Invalid,
            "ca_cert: the secret contains no certificate",
        ),
        (|def| def.url += "ui", "one", ErrorKind::NotFound, "HTTP port"),
        (|def| def.url = "localhost:7233".into(), "one", ErrorKind::Invalid, "not an HTTP URL"),
    ];
    for (edit_definition, id, expected_kind, expected_message) in cases {
        let error = async { server.build_client(edit_definition)?.start_workflow(id, "{}").await }.await.unwrap_err();
        assert!(error.kind == expected_kind && error.to_string().contains(expected_message), "{error:?}");
    }
    assert!(server.workflows.lock().is_empty());
}
