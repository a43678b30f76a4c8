//! Limits on in-flight deliveries. Each source has its own limit, so that one busy source cannot starve the others.

use crate::model::{Error, Name, Result};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};

/// A delivery queues behind earlier ones at the writer, so these limits also bound its latency.
const PER_SOURCE_LIMIT: InFlightUsage = InFlightUsage { delivery_count: 256, byte_count: 32 << 20 };
const GLOBAL_LIMIT: InFlightUsage = InFlightUsage { delivery_count: 1024, byte_count: 64 << 20 };
/// The first bytes of each body are not counted, so that large bodies cannot cause small ones to be rejected.
pub const UNMETERED_BODY_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
struct InFlightUsage {
    /// The deliveries that have been read and are not yet stored.
    delivery_count: usize,
    byte_count: usize,
}

impl InFlightUsage {
    fn add_usage(self, other: Self) -> Self {
        Self {
            delivery_count: self.delivery_count + other.delivery_count,
            byte_count: self.byte_count + other.byte_count,
        }
    }

    fn subtract_usage(self, other: Self) -> Self {
        Self {
            delivery_count: self.delivery_count - other.delivery_count,
            byte_count: self.byte_count - other.byte_count,
        }
    }

    fn is_within(self, limit: Self) -> bool {
        self.delivery_count <= limit.delivery_count && self.byte_count <= limit.byte_count
    }
}

#[derive(Default)]
pub struct InFlightLimiter(Mutex<LimiterState>);

#[derive(Default)]
struct LimiterState {
    total_usage: InFlightUsage,
    usage_by_source: HashMap<Name, InFlightUsage>,
}

/// The usage of one request. Dropping the permit releases it.
pub struct Permit {
    limiter: Arc<InFlightLimiter>,
    source: Name,
    reserved: Mutex<InFlightUsage>,
}

impl Permit {
    pub fn new(limiter: &Arc<InFlightLimiter>, source: &Name) -> Self {
        Self { limiter: limiter.clone(), source: source.clone(), reserved: Mutex::default() }
    }

    /// Counts a delivery that has been read.
    pub fn reserve_delivery(&self) -> Result<()> {
        self.reserve(InFlightUsage { delivery_count: 1, byte_count: 0 })
    }

    /// Extends the reservation to a body of `size` bytes, after a read or decompression.
    pub fn reserve_bytes(&self, size: usize) -> Result<()> {
        let additional_bytes = size.saturating_sub(UNMETERED_BODY_BYTES + self.reserved.lock().byte_count);
        if additional_bytes == 0 {
            Ok(())
        } else {
            self.reserve(InFlightUsage { delivery_count: 0, byte_count: additional_bytes })
        }
    }

    fn reserve(&self, additional: InFlightUsage) -> Result<()> {
        let LimiterState { total_usage, usage_by_source } = &mut *self.limiter.0.lock();
        let source_usage = usage_by_source.get(&self.source).copied().unwrap_or_default().add_usage(additional);
        if !source_usage.is_within(PER_SOURCE_LIMIT) || !total_usage.add_usage(additional).is_within(GLOBAL_LIMIT) {
            return Err(Error::unavailable(format!(
                "too many deliveries are in flight to accept another for source {}",
                self.source
            ))
            .with_hint("retry after 1s"));
        }
        usage_by_source.insert(self.source.clone(), source_usage);
        let mut reserved = self.reserved.lock();
        *total_usage = total_usage.add_usage(additional);
        *reserved = reserved.add_usage(additional);
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let reserved = *self.reserved.get_mut();
        let LimiterState { total_usage, usage_by_source } = &mut *self.limiter.0.lock();
        *total_usage = total_usage.subtract_usage(reserved);
        match usage_by_source.get_mut(&self.source) {
            Some(source_usage) if *source_usage != reserved => *source_usage = source_usage.subtract_usage(reserved),
            _ => drop(usage_by_source.remove(&self.source)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn source_at_its_limit_does_not_block_another() {
        let limiter = Arc::new(InFlightLimiter::default());
        let create_permit = |source: &str| Permit::new(&limiter, &source.parse().unwrap());
        let full_permit = create_permit("busy");
        full_permit.reserve(PER_SOURCE_LIMIT).unwrap();
        assert!(create_permit("busy").reserve_delivery().is_err());
        assert!(create_permit("idle").reserve_delivery().is_ok());
        drop(full_permit);
        assert!(create_permit("busy").reserve_delivery().is_ok());
        assert!(limiter.0.lock().usage_by_source.is_empty());
    }

    #[test]
    fn body_bytes_are_counted_once_above_the_unmetered_size() {
        let limiter = Arc::new(InFlightLimiter::default());
        let [large_permit, other] = [(); 2].map(|()| Permit::new(&limiter, &"in".parse().unwrap()));
        let max_body_size = PER_SOURCE_LIMIT.byte_count + UNMETERED_BODY_BYTES;
        assert_eq!(
            [max_body_size / 2, max_body_size, max_body_size, max_body_size + 1]
                .map(|size| large_permit.reserve_bytes(size).is_ok()),
            [true, true, true, false]
        );
        assert_eq!(
            [UNMETERED_BODY_BYTES, UNMETERED_BODY_BYTES + 1].map(|size| other.reserve_bytes(size).is_ok()),
            [true, false]
        );
    }
}
