//! Converts panics into errors.

use crate::model::{Error, Result};
use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Converts `payload`, the value that `catch_unwind` returned, into an internal error that names `component`.
pub fn convert_panic(component: &str, payload: &(dyn Any + Send)) -> Error {
    let formatted_message = payload.downcast_ref::<String>().map(String::as_str);
    let message = formatted_message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::internal(format!("{component} panicked: {message}"))
}

/// Calls `function`, and returns its panic as an internal error that names `component`.
pub fn catch_panic<T>(component: &str, function: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|payload| Err(convert_panic(component, &*payload)))
}
