//! A source definition together with the HTTP client and the token for calls to its vendor's API.

use super::http::{ApiClient, ApiError, ApiErrorKind, HttpClient};
use crate::model::{SourceDef, Timestamp};

#[derive(Clone, Copy)]
pub struct Account<'a> {
    pub http: &'a HttpClient,
    pub source: &'a SourceDef,
    /// The value of the source's `token`.
    pub token: Option<&'a str>,
    pub now: Timestamp,
}

impl<'a> Account<'a> {
    /// Returns an unauthenticated client for the source's `api_url`, or for `default_url` if the source has none.
    ///
    /// `api_path` is the path of the API on the server. `api_url` may include or omit it.
    pub(super) fn open_api(&self, default_url: Option<&str>, api_path: &str) -> Result<ApiClient<'a>, ApiError> {
        let Some(api_url) = self.source.api_url.as_deref().or(default_url) else {
            return Err(ApiErrorKind::InvalidRequest.with_message("the source has no `api_url`"));
        };
        let server_url = api_url.trim_end_matches('/').trim_suffix(api_path);
        ApiClient::new(self.http, &format!("{server_url}{api_path}"), self.now)
    }

    pub(super) fn require_token(&self) -> Result<&'a str, ApiError> {
        self.token.ok_or_else(|| ApiErrorKind::Unauthorized.with_message("the source has no `token`"))
    }
}
