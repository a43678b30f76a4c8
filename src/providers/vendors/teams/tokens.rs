//! Verifies Bot Framework JWTs, and caches Microsoft's public signing keys.

use super::{events::get_tenant_id, get_app_id};
use crate::{
    model::{Duration, Error, MAX_TREE_WEIGHT, Payload, PayloadFormat, Result, SourceDef, Timestamp},
    providers::{
        HttpClient, WebhookRequest,
        http::{ApiClient, ApiError},
        json::JsonValueExt,
        verification::strip_prefix_ignore_case,
        webhook::get_header_text,
    },
};
use jsonwebtoken::{Algorithm, DecodingKey, Validation, errors::ErrorKind};
use serde_json::Value;
use std::collections::HashMap;
use tokio::sync::Mutex;

const DEFAULT_LOGIN_URL: &str = "https://login.botframework.com";
const TOKEN_ISSUER: &str = "https://api.botframework.com";
const MAX_CLOCK_SKEW: Duration = Duration::from_minutes(5);
const KEY_SET_TTL: Duration = Duration::from_days(1);
/// Rate-limits the fetches that an unknown key id causes, because an unauthenticated client can send any key id.
const MIN_REFETCH_INTERVAL: Duration = Duration::from_minutes(1);
/// The delay after a failed fetch, if the requested key is not cached.
const FETCH_RETRY_DELAY: Duration = Duration::from_seconds(2);

/// The key set of each login URL. The mutex is held during a fetch, so concurrent requests cause a single fetch.
#[derive(Default)]
pub struct KeySetCache(Mutex<HashMap<String, KeySet>>);

#[derive(Default)]
struct KeySet {
    /// The JSON Web Key Set. Null until the first successful fetch.
    jwks: Value,
    fetched_at: Timestamp,
    next_fetch_at: Timestamp,
}

impl KeySet {
    fn get_key(&self, key_id: &str) -> Option<&Value> {
        self.jwks["keys"].as_slice_or_empty().iter().find(|key| key["kid"] == key_id)
    }
}

pub async fn verify_token(http: &HttpClient, request: &WebhookRequest<'_>) -> Result<()> {
    let authorization = get_header_text(request.headers, "authorization");
    let Some(token) = authorization.and_then(|value| strip_prefix_ignore_case("Bearer ", value)) else {
        return Err(build_token_error("is missing"));
    };
    let token_header = jsonwebtoken::decode_header(token).map_err(|_| build_token_error("is not a signed JWT"))?;
    if token_header.alg != Algorithm::RS256 {
        return Err(build_token_error("is not signed with RS256"));
    }

    let key_id = token_header.kid.as_deref().unwrap_or_default();
    let Some(key) = find_key(http, request.source, key_id, request.now).await? else {
        return Err(build_token_error("has a key id that Microsoft does not publish"));
    };
    let claims = decode_claims(token, &key, request)?;
    verify_activity(request, &claims, &key)
}

fn build_token_error(reason: &str) -> Error {
    Error::unauthorized(format!("the Bot Framework token {reason}"))
}

/// Verifies the signature, issuer, audience and validity period of `token`, and returns its claims.
fn decode_claims(token: &str, key: &Value, request: &WebhookRequest<'_>) -> Result<Value> {
    let mut validation = Validation::new(Algorithm::RS256);
    validation.set_issuer(&[TOKEN_ISSUER]);
    validation.set_audience(&[get_app_id(request.source)]);
    validation.set_required_spec_claims(&["iss", "aud", "exp"]);
    // `jsonwebtoken` would compare `exp` with the system clock. The check below uses `request.now` instead.
    validation.validate_exp = false;

    let decoded_token = DecodingKey::from_rsa_components(key["n"].as_str_or_empty(), key["e"].as_str_or_empty())
        .and_then(|decoding_key| jsonwebtoken::decode::<Value>(token, &decoding_key, &validation))
        .map_err(|error| match error.kind() {
            ErrorKind::InvalidIssuer => build_token_error("has the wrong issuer"),
            ErrorKind::InvalidAudience => {
                build_token_error("is for another bot").with_hint("check that `me` is the bot's app id")
            }
            ErrorKind::MissingRequiredClaim(claim) => build_token_error(&format!("has no `{claim}` claim")),
            _ => build_token_error("has a wrong signature"),
        })?;

    let claims = decoded_token.claims;
    let get_timestamp = |claim: &str| Timestamp::from_seconds(claims[claim].as_i64().unwrap_or_default());
    if request.now > get_timestamp("exp") + MAX_CLOCK_SKEW || request.now < get_timestamp("nbf") - MAX_CLOCK_SKEW {
        return Err(build_token_error("has expired, or is not valid yet"));
    }
    Ok(claims)
}

/// Checks the activity's service URL, channel and tenant against `claims`, the signing `key` and the source.
fn verify_activity(request: &WebhookRequest<'_>, claims: &Value, key: &Value) -> Result<()> {
    let payload = Payload::from_stored(request.raw_body.clone(), PayloadFormat::Json, "utf-8");
    let activity = payload.to_truncated_value(MAX_TREE_WEIGHT);
    let claimed_service_url = claims["serviceurl"].or_if_null(&claims["serviceUrl"]);
    if !claimed_service_url.is_string() || *claimed_service_url != activity["serviceUrl"] {
        return Err(build_token_error("is for another serviceUrl"));
    }

    // On the bot's other channels, such as Web Chat, the sender can set any tenant id and user id.
    if activity["channelId"] != "msteams" {
        return Err(Error::unauthorized("the activity does not come from Teams"));
    }
    let endorsed_channels = key["endorsements"].as_slice_or_empty();
    if !endorsed_channels.is_empty() && !endorsed_channels.contains(&activity["channelId"]) {
        return Err(build_token_error("is signed by a key that is not for this channel"));
    }
    if let Some(expected_tenant_id) = &request.source.tenant
        && !expected_tenant_id.eq_ignore_ascii_case(get_tenant_id(&activity))
    {
        return Err(Error::unauthorized("the activity comes from another tenant"));
    }
    Ok(())
}

/// Returns the key with `key_id`. Fetches the key set first if it has expired or does not contain that key.
async fn find_key(http: &HttpClient, source: &SourceDef, key_id: &str, now: Timestamp) -> Result<Option<Value>> {
    let login_url = source.api_url.as_deref().unwrap_or(DEFAULT_LOGIN_URL);
    let mut key_sets = http.key_sets.0.lock().await;
    let key_set = key_sets.entry(login_url.into()).or_default();

    let is_key_cached = key_set.get_key(key_id).is_some();
    let is_expired = now >= key_set.fetched_at + KEY_SET_TTL;
    if now >= key_set.next_fetch_at && (is_expired || !is_key_cached) {
        match fetch_jwks(http, login_url, now).await {
            Ok(jwks) => {
                let is_refetch_for_unknown_key = !is_key_cached && !key_set.jwks.is_null();
                let next_fetch_at = if is_refetch_for_unknown_key { now + MIN_REFETCH_INTERVAL } else { now };
                *key_set = KeySet { jwks, fetched_at: now, next_fetch_at };
            }
            // The cached keys remain in use, even if expired, while the login service is unavailable.
            Err(error) => {
                tracing::warn!("could not fetch the Bot Framework's keys: {error}");
                key_set.next_fetch_at = now + if is_key_cached { MIN_REFETCH_INTERVAL } else { FETCH_RETRY_DELAY };
            }
        }
    }

    if key_set.jwks.is_null() {
        return Err(Error::unavailable("the Bot Framework's keys could not be fetched"));
    }
    Ok(key_set.get_key(key_id).cloned())
}

async fn fetch_jwks(http: &HttpClient, login_url: &str, now: Timestamp) -> Result<Value, ApiError> {
    let metadata =
        ApiClient::new(http, login_url, now)?.get_json(&["v1", ".well-known", "openidconfiguration"], &[]).await?;
    ApiClient::new(http, metadata["jwks_uri"].as_str_or_empty(), now)?.get_json(&[], &[]).await
}
