//! Error responses, and the HTTP status of each error kind.

use crate::model::{Error, ErrorKind};
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{
    HeaderValue, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE},
};
use serde_json::json;

/// Never returns 500 or 410, because some senders disable a webhook that responds with them.
pub fn get_status_code(error: &Error) -> StatusCode {
    match error.kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorKind::Forbidden => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Refused => StatusCode::CONFLICT,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::Unavailable | ErrorKind::Internal => StatusCode::SERVICE_UNAVAILABLE,
    }
}

pub fn build_error_response(error: &Error) -> Response {
    build_error_response_with_status(get_status_code(error), error)
}

/// An API error, as RFC 9457 problem details.
#[derive(Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Problem")]
pub struct ProblemDetails {
    pub title: String,
    pub status: u16,
    /// The cause.
    pub detail: String,
    pub kind: ErrorKind,
    /// The next step.
    pub hint: Option<String>,
    /// The keys that lead to the invalid value, outermost first.
    pub path: Vec<String>,
}

pub fn build_problem_response(error: Error) -> Response {
    build_problem_response_with_status(get_status_code(&error), error)
}

pub fn build_problem_response_with_status(status: StatusCode, Error { kind, message, hint, path }: Error) -> Response {
    let title = status.canonical_reason().unwrap_or_default().into();
    let body = Json(ProblemDetails { title, status: status.as_u16(), detail: message, kind, hint, path });
    add_status_headers((status, [(CONTENT_TYPE, "application/problem+json")], body).into_response())
}

fn add_status_headers(mut response: Response) -> Response {
    let header = match response.status() {
        StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        _ => None,
    };
    response.headers_mut().extend(header);
    response
}

pub fn build_error_response_with_status(status: StatusCode, error: &Error) -> Response {
    let body = json!({ "error": { "kind": error.kind, "message": error.format_cause(), "hint": error.hint } });
    add_status_headers((status, Json(body)).into_response())
}
