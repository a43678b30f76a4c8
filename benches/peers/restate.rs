//! Restate: one server, and a Node service that runs the step.
//!
//! It syncs its log before it acknowledges, drops a repeated idempotency key for a day, and journals
//! the step, which runs at least once. Its ingress checks no token. Events go to `/send`, which
//! responds without waiting for the run.

use super::{RunningPeer, probe_url, resolve_installed_path, resolve_source_path};
use crate::{
    Result,
    harness::{
        load::LoadTarget,
        process::{ServerProcess, find_free_addresses},
    },
    suites::system_under_test::{RunningSystem, SystemConfig, SystemUnderTest, Workload},
};
use serde_json::json;
use std::process::Command;

// On two cores, one partition finishes runs fastest and four acknowledge fastest. The default of 24 is slower at both.
pub const ONE_PARTITION: SystemUnderTest = SystemUnderTest {
    name: "Restate, 1 partition",
    workloads: &[Workload::Http],
    start: |config| start_restate(config, 1),
};

pub const FOUR_PARTITIONS: SystemUnderTest =
    SystemUnderTest { name: "Restate, 4 partitions", start: |config| start_restate(config, 4), ..ONE_PARTITION };

fn start_restate(config: &SystemConfig, partition_count: u8) -> Result<Box<dyn RunningSystem>> {
    let [node, ingress, admin, service] = find_free_addresses()?;
    let config_path = config.data_directory.join("restate.toml");
    let settings = format!(
        "disable-telemetry = true\nlog-filter = 'warn'\ndefault-num-partitions = {partition_count}\n\
         listen-mode = 'tcp'\nadvertised-host = '127.0.0.1'\nbind-address = '{node}'\n\
         ingress.bind-address = '{ingress}'\nadmin.bind-address = '{admin}'\nadmin.disable-web-ui = true\n"
    );
    std::fs::write(&config_path, settings)?;
    let mut command = Command::new(resolve_installed_path("restate-server"));
    command.current_dir(config.data_directory).arg("--no-logo").arg("--config-file").arg(config_path);
    let mut server = ServerProcess::spawn(&mut command, &config.data_directory.join("restate.log"))?;
    server.wait_until_ready(|| probe_url(&format!("http://{admin}/health"), None))?;

    let mut command = Command::new(resolve_installed_path("conda/bin/node"));
    command.arg(resolve_source_path("restate-service.cjs")).args([&service.port().to_string(), config.step]);
    command
        .env("NODE_PATH", resolve_installed_path("node_modules"))
        .env("NODE_ENV", "production")
        .env("RESTATE_LOGGING", "ERROR");
    let mut worker = ServerProcess::spawn(&mut command, &config.data_directory.join("service.log"))?;
    let deployment = json!({ "uri": format!("http://{service}") });
    worker.wait_until_ready(|| probe_url(&format!("http://{admin}/deployments"), Some(deployment.clone())))?;
    server.wait_until_ready(|| probe_url(&format!("http://{ingress}/bench/ready"), Some(json!({}))))?;
    Ok(Box::new(RunningPeer { server, _worker: Some(worker), target: LoadTarget::new(ingress, "/bench/run/send") }))
}
