//! The HTTP API.

pub mod conventions;
mod openapi;
pub mod routes;
