//! Reading and writing definitions as TOML, flags and form fields.

pub mod document;
pub mod keys;
