//! Parses Temporal's responses: errors, and the event that closes a workflow.

use crate::model::{Error, ErrorKind, Result, text};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};

/// Temporal limits messages to 4 MiB, and base64 encoding adds a third.
const MAX_RESPONSE_BYTES: usize = 8 << 20;
const MAX_MESSAGE_LENGTH: usize = 1000;
const WRONG_URL_HINT: &str = "`url` must be the frontend's HTTP port (often 7243), not its gRPC port or the web UI";

#[derive(Clone, Debug, PartialEq)]
pub enum TemporalWorkflowResult {
    /// Holds the workflow's result. A non-JSON result, such as an encrypted one, becomes `{encoding, base64}`.
    Completed(Value),
    /// The workflow failed, timed out, was cancelled or was terminated. Holds the error message.
    Failed(String),
}

pub(super) struct TemporalResponse {
    status: StatusCode,
    /// `Value::Null` if the body is not JSON, such as the error page of a proxy.
    body: Value,
}

impl TemporalResponse {
    pub async fn send_request(request: reqwest::RequestBuilder) -> Result<Self> {
        let build_transport_error = |error: &(dyn std::error::Error + 'static)| {
            Error::unavailable(format!("no response from Temporal: {}", text::list_error_causes(error).join(": ")))
        };
        let response = request.send().await.map_err(|error| build_transport_error(&error.without_url()))?;
        let status = response.status();
        let body =
            Limited::new(reqwest::Body::from(response), MAX_RESPONSE_BYTES).collect().await.map_err(|error| {
                if error.is::<LengthLimitError>() {
                    Error::too_large("Temporal's response is larger than 8 MiB")
                } else {
                    build_transport_error(&*error)
                }
            })?;
        Ok(Self { status, body: serde_json::from_slice(&body.to_bytes()).unwrap_or_default() })
    }

    /// Like `check_status`, but also succeeds if the response has an error detail of type `ignored_type`.
    pub fn check_status_ignoring(&self, ignored_type: &str) -> Result<()> {
        for detail in self.body["details"].as_array().into_iter().flatten() {
            let type_url = detail["@type"].as_str().unwrap_or_default();
            if type_url.rsplit('.').next() == Some(ignored_type) {
                return Ok(());
            }
        }
        self.check_status()
    }

    fn check_status(&self) -> Result<()> {
        let kind = match self.status.as_u16() {
            200 if self.body.is_object() => return Ok(()),
            401 => ErrorKind::Unauthorized,
            403 => ErrorKind::Forbidden,
            404 => ErrorKind::NotFound,
            413 => ErrorKind::TooLarge,
            // The HTTP API maps the gRPC codes Aborted to 409 and Cancelled to 499.
            408 | 409 | 429 | 499 | 500 | 502.. => ErrorKind::Unavailable,
            _ => ErrorKind::Invalid,
        };
        let message = self.body["message"].as_str();
        let message_suffix =
            message.map_or_default(|message| format!(": {}", text::truncate_text(message, MAX_MESSAGE_LENGTH)));
        let error = Error::new(kind, format!("Temporal returned {}{message_suffix}", self.status));
        Err(match kind {
            ErrorKind::Unauthorized | ErrorKind::Forbidden => error.with_hint("check `api_key` or `client_cert`"),
            ErrorKind::Invalid | ErrorKind::NotFound if message.is_none() => error.with_hint(WRONG_URL_HINT),
            _ => error,
        })
    }

    /// Returns `None` if the workflow is still running, either in this run or in a successor run.
    pub fn parse_workflow_result(&self) -> Result<Option<TemporalWorkflowResult>> {
        self.check_status()?;
        let mut event_fields = self.body["history"]["events"][0].as_object().into_iter().flatten();
        let close_event = event_fields.find_map(|(key, attributes)| {
            Some((key.strip_circumfix("workflowExecution", "EventAttributes")?, attributes))
        });
        let Some((event_type, attributes)) = close_event else { return Ok(None) };
        let has_successor_run = attributes["newExecutionRunId"].as_str().is_some_and(|run_id| !run_id.is_empty());
        if has_successor_run {
            return Ok(None);
        }

        let outcome = match event_type {
            "Completed" => {
                let result = decode_payload(&attributes["result"]["payloads"][0])?;
                return Ok(Some(TemporalWorkflowResult::Completed(result)));
            }
            "Failed" => "failed",
            "TimedOut" => "timed out",
            "Canceled" => "was cancelled",
            "Terminated" => "was terminated",
            _ => return Ok(None),
        };

        let failures = std::iter::successors(attributes.get("failure"), |failure| failure.get("cause"));
        let reasons = failures.map(|failure| &failure["message"]).chain([&attributes["reason"]]);
        let mut message = format!("the Temporal workflow {outcome}");
        for reason in reasons.filter_map(Value::as_str) {
            message.push_str(": ");
            message.push_str(reason);
        }
        Ok(Some(TemporalWorkflowResult::Failed(text::truncate_text(&message, MAX_MESSAGE_LENGTH).into())))
    }
}

fn decode_payload(payload: &Value) -> Result<Value> {
    let decode_base64 = |text: &Value| {
        let decoded = BASE64_STANDARD.decode(text.as_str().unwrap_or_default());
        decoded.map_err(|error| Error::invalid(format!("Temporal's result is not base64: {error}")))
    };
    Ok(match &*String::from_utf8_lossy(&decode_base64(&payload["metadata"]["encoding"])?) {
        "" | "binary/null" => Value::Null,
        "json/plain" | "json/protobuf" => serde_json::from_slice(&decode_base64(&payload["data"])?)
            .map_err(|error| Error::invalid(format!("Temporal's result is not JSON: {error}")))?,
        encoding => json!({ "encoding": encoding, "base64": payload["data"] }),
    })
}
