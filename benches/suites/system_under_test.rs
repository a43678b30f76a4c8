//! The interface of a benchmarked system, and its implementation for flowtrig.

use crate::{
    Result,
    harness::{
        daemon::{self, BenchDaemon},
        load::LoadTarget,
        process::MemoryUsage,
    },
};
use std::path::Path;

/// What each event starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    /// One step, which posts the event to a URL.
    Http,
    /// One command for `sh -c`.
    Command,
}

#[derive(Clone, Copy)]
pub struct SystemUnderTest {
    pub name: &'static str,
    pub workloads: &'static [Workload],
    pub start: fn(&SystemConfig) -> Result<Box<dyn RunningSystem>>,
}

pub struct SystemConfig<'a> {
    /// An empty directory for the system's data and logs.
    pub data_directory: &'a Path,
    pub workload: Workload,
    /// The URL or the command.
    pub step: &'a str,
}

/// A started system, which stops when it is dropped.
pub trait RunningSystem {
    fn build_load_target(&self) -> LoadTarget;

    /// The memory of the server. A peer's worker runs the user's code, and is not counted.
    fn measure_memory(&self) -> MemoryUsage;

    /// Waits until the steps that have run are recorded as finished. Peers do not wait, which favors them.
    fn wait_until_idle(&self) -> Result<()> {
        Ok(())
    }
}

/// flowtrig with its default settings. It checks a token, drops duplicates, and syncs before it acknowledges.
pub const FLOWTRIG: SystemUnderTest = SystemUnderTest {
    name: "flowtrig",
    workloads: &[Workload::Http, Workload::Command],
    start: |config| Ok(Box::new(start_flowtrig(config)?)),
};

const SOURCE_NAME: &str = "bench";

pub fn start_flowtrig(&SystemConfig { data_directory, workload, step }: &SystemConfig) -> Result<BenchDaemon> {
    let step_key = match workload {
        Workload::Http => "http",
        Workload::Command => "run",
    };
    let workflow = format!("[[workflow.bench.step]]\nname = 'step'\n{step_key} = {}\n", toml::Value::from(step));
    BenchDaemon::start(
        data_directory,
        &(daemon::format_source_and_trigger(SOURCE_NAME, "workflow = 'bench'") + &workflow),
    )
}

impl RunningSystem for BenchDaemon {
    fn build_load_target(&self) -> LoadTarget {
        self.build_webhook_target(SOURCE_NAME)
    }

    fn measure_memory(&self) -> MemoryUsage {
        self.process.measure_memory()
    }

    fn wait_until_idle(&self) -> Result<()> {
        BenchDaemon::wait_until_idle(self)
    }
}
