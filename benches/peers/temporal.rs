//! Temporal: its single-process development server on a SQLite file, and a Python worker.
//!
//! A start is committed and synced before it is acknowledged, a workflow id runs once, and the step
//! runs at least once. This is the only Temporal that fits the same footprint: a production cluster
//! has its own database and scales over many machines, which these figures say nothing about.

use super::{RunningPeer, probe_url, resolve_installed_path, resolve_source_path};
use crate::{
    Result,
    harness::{
        load::{KEY_PLACEHOLDER, LoadTarget},
        process::{ServerProcess, find_free_addresses},
    },
    suites::system_under_test::{RunningSystem, SystemConfig, SystemUnderTest, Workload},
};
use std::process::Command;

pub const TEMPORAL: SystemUnderTest =
    SystemUnderTest { name: "Temporal", workloads: &[Workload::Http], start: start_temporal };

const NAMESPACE_PATH: &str = "/api/v1/namespaces/default";

fn start_temporal(config: &SystemConfig) -> Result<Box<dyn RunningSystem>> {
    let [grpc, http] = find_free_addresses()?;
    let mut command = Command::new(resolve_installed_path("conda/bin/temporal"));
    command.current_dir(config.data_directory).args([
        "server",
        "start-dev",
        "--headless",
        "--db-filename",
        "temporal.db",
    ]);
    command.args(["--ip", "127.0.0.1", "--port", &grpc.port().to_string(), "--http-port", &http.port().to_string()]);
    // The fastest journal that still syncs each commit.
    command.args(["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]);
    // The version check would send a request to the vendor.
    command.args(["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]);
    let mut server = ServerProcess::spawn(&mut command, &config.data_directory.join("temporal.log"))?;
    server.wait_until_ready(|| probe_url(&format!("http://{http}{NAMESPACE_PATH}"), None))?;

    let log_path = config.data_directory.join("worker.log");
    let mut command = Command::new(resolve_installed_path("python/bin/python"));
    command.arg("-B").arg(resolve_source_path("temporal_worker.py")).args([&grpc.to_string(), config.step]);
    let mut worker = ServerProcess::spawn(&mut command, &log_path)?;
    worker.wait_until_ready(|| {
        std::fs::read_to_string(&log_path).ok()?.lines().any(|line| line == "ready").then_some(())
    })?;

    let prefix = format!(
        r#"{{"workflowType":{{"name":"Bench"}},"taskQueue":{{"name":"bench"}},"requestId":"{KEY_PLACEHOLDER}",
        "workflowIdReusePolicy":"WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE","input":["#
    );
    let target = LoadTarget {
        envelope: [prefix, "]}".into()],
        ..LoadTarget::new(http, format!("{NAMESPACE_PATH}/workflows/{KEY_PLACEHOLDER}"))
    };
    Ok(Box::new(RunningPeer { server, _worker: Some(worker), target }))
}
