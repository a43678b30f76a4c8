//! The only module that reads the wall clock.

use crate::model::Timestamp;

#[allow(clippy::disallowed_methods)]
pub fn now() -> Timestamp {
    jiff::Timestamp::now().into()
}
