//! The systems that flowtrig is compared with. Each file says how its peer is set up and what it guarantees.

mod restate;
mod temporal;
mod webhook;

use crate::{
    Result,
    harness::{
        load::LoadTarget,
        process::{MemoryUsage, ServerProcess},
    },
    suites::system_under_test::{RunningSystem, SystemUnderTest},
};
use std::{
    path::{Path, PathBuf},
    process::Command,
};

pub const ALL_SYSTEMS: [SystemUnderTest; 5] =
    [restate::ONE_PARTITION, restate::FOUR_PARTITIONS, temporal::TEMPORAL, webhook::ASYNCHRONOUS, webhook::SYNCHRONOUS];

pub fn install_peers() -> Result<()> {
    let status = Command::new(resolve_source_path("install.sh"))
        .arg(resolve_installed_path(""))
        .stdout(std::io::stderr())
        .status()?;
    status.success().ok_or_else(|| format!("installing the peers ended with {status}").into())
}

fn resolve_source_path(file_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers").join(file_name)
}

fn resolve_installed_path(file_name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/peers").join(file_name)
}

/// Returns `Some` if the request succeeds. The method is POST with a `body`, and otherwise GET.
fn probe_url(url: &str, body: Option<serde_json::Value>) -> Option<()> {
    let client = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).build().ok()?;
    let request = body.map_or_else(|| client.get(url), |body| client.post(url).json(&body));
    request.send().ok()?.status().is_success().then_some(())
}

struct RunningPeer {
    server: ServerProcess,
    _worker: Option<ServerProcess>,
    target: LoadTarget,
}

impl RunningSystem for RunningPeer {
    fn build_load_target(&self) -> LoadTarget {
        self.target.clone()
    }

    fn measure_memory(&self) -> MemoryUsage {
        self.server.measure_memory()
    }
}
