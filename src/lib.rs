//! flowtrig decides when a team's workflows start. `docs/architecture.md` describes the design.
//!
//! The modules are layers: each imports only from those listed before it. The blank lines keep rustfmt from
//! sorting them.

pub mod model;

pub mod compile;

pub mod store;

pub mod engine;

pub mod providers;

pub mod services;

pub mod runner;

pub mod outbound;

pub mod ingest;

pub mod operations;

pub mod simulator;

pub mod workers;

pub mod daemon;

pub mod server;
