//! Recording rejected deliveries.

use super::source_loader::load_current_source;
use crate::{
    model::{Duration, Error, Rate, text},
    services::{Services, clock},
    store::rejections::{self, Rejection},
};

/// Each recorded rejection costs an fsync, and an unauthenticated sender can cause one.
const REJECTION_RATE_LIMIT: Rate = Rate { count: 20, period: Duration::from_seconds(10) };
const MAX_CAUSE_LENGTH: usize = 500;

/// Stores `error` for `flowtrig source show`. It does nothing if the source is unknown or has exceeded
/// [`REJECTION_RATE_LIMIT`].
pub(crate) async fn record_rejection(services: &Services, source_name: &str, error: &Error) {
    let Ok(entry) = load_current_source(services, source_name) else { return };
    let now = clock::now();
    let rejection_count =
        services.source_cache.increment_rejection_count(&entry.source.name, now, REJECTION_RATE_LIMIT.period);
    if rejection_count > REJECTION_RATE_LIMIT.count {
        return;
    }

    let rejection = Rejection {
        source: entry.source.name.clone(),
        rejected_at: now,
        kind: error.kind,
        cause: text::truncate_text(&error.to_string(), MAX_CAUSE_LENGTH).into(),
    };
    if let Err(write_error) = services.write(move |tx| rejections::insert(tx.db, &rejection)).await {
        tracing::warn!("could not record a rejected delivery: {write_error}");
    }
}
