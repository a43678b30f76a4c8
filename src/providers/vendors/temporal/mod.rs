//! Starts, polls and cancels workflows on a Temporal cluster, through its HTTP API.
//!
//! An error of kind `Unavailable` is retryable. Any other error is permanent.

mod connection;
mod response;
#[cfg(test)]
mod tests;

use crate::model::{Error, ErrorContext, Name, Result, TemporalDef};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Method, header::AUTHORIZATION};
use response::TemporalResponse;
pub use response::TemporalWorkflowResult;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

/// A client for one workflow type on one cluster.
#[derive(Clone)]
pub struct TemporalClient {
    client: reqwest::Client,
    headers: HeaderMap,
    /// The URL of the workflow collection in the namespace.
    workflows_url: Url,
    workflow_type: String,
    task_queue: String,
}

impl TemporalClient {
    pub fn new(def: &TemporalDef, get_secret: &dyn Fn(&Name) -> Result<String>) -> Result<Self> {
        let namespace = def.namespace.as_deref().unwrap_or("default");
        let url =
            Url::parse(&def.url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
                Error::invalid(format!("{:?} is not an HTTP URL", def.url))
                    .with_hint("use the frontend's HTTP port, as in http://127.0.0.1:7243")
                    .with_path_prefix("url")
            })?;
        if url.scheme() == "http" && (def.client_cert.is_some() || def.ca_cert.is_some()) {
            return Err(Error::invalid("`client_cert` and `ca_cert` require TLS")
                .with_hint("start the URL with https://")
                .with_path_prefix("url"));
        }

        let mut headers = HeaderMap::new();
        if let Some(name) = &def.api_key {
            let build_header_error =
                |_| Error::invalid("the value contains a character that is invalid in an HTTP header");
            let authorization = HeaderValue::try_from(format!("Bearer {}", get_secret(name)?));
            let mut authorization = authorization.map_err(build_header_error).with_path_prefix("api_key")?;
            authorization.set_sensitive(true);
            headers.insert(AUTHORIZATION, authorization);
            headers.insert(
                "temporal-namespace",
                namespace.parse().map_err(build_header_error).with_path_prefix("namespace")?,
            );
        }

        let identity_pem = def.client_cert.as_ref().map(get_secret).transpose()?;
        let ca_pem = def.ca_cert.as_ref().map(get_secret).transpose()?;
        Ok(Self {
            client: connection::get_or_build_client(identity_pem, ca_pem)?,
            headers,
            workflows_url: append_path_segments(url, &["api", "v1", "namespaces", namespace, "workflows"])
                .with_path_prefix("namespace")?,
            workflow_type: def.workflow.clone(),
            task_queue: def.task_queue.clone(),
        })
    }

    /// Starts the workflow `workflow_id`. Idempotent within the namespace's retention period.
    pub async fn start_workflow(&self, workflow_id: &str, input_json: &str) -> Result<()> {
        let mut digest = [0; 16];
        digest.copy_from_slice(&Sha256::digest(workflow_id)[..16]);
        let encoding = BASE64_STANDARD.encode("json/plain");
        let data = BASE64_STANDARD.encode(input_json);
        let body = json!({
            "workflowType": { "name": self.workflow_type },
            "taskQueue": { "name": self.task_queue },
            "input": { "payloads": [{ "metadata": { "encoding": encoding }, "data": data }] },
            "identity": "flowtrig",
            "requestId": uuid::Builder::from_random_bytes(digest).into_uuid(),
            // The default policy would start a new run if the workflow with this id has closed.
            "workflowIdReusePolicy": "WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE",
        });
        let response =
            TemporalResponse::send_request(self.build_request(Method::POST, &[workflow_id])?.json(&body)).await?;
        response.check_status_ignoring("WorkflowExecutionAlreadyStartedFailure")
    }

    /// Waits up to about 20 s for the workflow to close. Returns `None` if it is still running.
    ///
    /// The request has no run id, so each call polls the latest run, also after a retry or a continue-as-new.
    pub async fn poll_workflow_result(&self, workflow_id: &str) -> Result<Option<TemporalWorkflowResult>> {
        let query = [("historyEventFilterType", "HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT"), ("waitNewEvent", "true")];
        TemporalResponse::send_request(self.build_request(Method::GET, &[workflow_id, "history"])?.query(&query))
            .await?
            .parse_workflow_result()
    }

    /// Requests cancellation of the workflow. Also succeeds if the workflow has closed or does not exist.
    pub async fn cancel_workflow(&self, workflow_id: &str) -> Result<()> {
        let body = json!({ "identity": "flowtrig", "reason": "its flowtrig step was cancelled" });
        TemporalResponse::send_request(self.build_request(Method::POST, &[workflow_id, "cancel"])?.json(&body))
            .await?
            .check_status_ignoring("NotFoundFailure")
    }

    fn build_request(&self, method: Method, path: &[&str]) -> Result<reqwest::RequestBuilder> {
        let mut url = append_path_segments(self.workflows_url.clone(), path)?;
        // Request base64 payloads. In the JSON shorthand, integers above 2^53 would be rounded.
        url.set_query(Some("noPayloadShorthand"));
        Ok(self.client.request(method, url).headers(self.headers.clone()))
    }
}

fn append_path_segments(mut url: Url, segments: &[&str]) -> Result<Url> {
    if let Some(invalid_segment) = segments.iter().find(|segment| segment.contains('/')) {
        return Err(Error::invalid(format!(
            "{invalid_segment:?} contains a slash, which Temporal's HTTP API does not support"
        )));
    }
    url.path_segments_mut().map_err(|()| Error::invalid("the URL has no path"))?.pop_if_empty().extend(segments);
    Ok(url)
}
