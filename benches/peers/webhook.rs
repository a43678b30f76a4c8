//! webhook: runs a command for each request that has the token.
//!
//! It stores nothing: no duplicate is dropped, nothing is retried, and a crash loses what was running.
//! By default it responds immediately and runs any number of commands concurrently. It is also measured
//! responding after the command exits, which limits the concurrency to the number of connections.

use super::{RunningPeer, probe_url, resolve_installed_path};
use crate::{
    Result,
    harness::{
        daemon::WEBHOOK_TOKEN,
        load::LoadTarget,
        process::{ServerProcess, find_free_addresses},
    },
    suites::system_under_test::{RunningSystem, SystemConfig, SystemUnderTest, Workload},
};
use serde_json::json;
use std::process::Command;

pub const ASYNCHRONOUS: SystemUnderTest =
    SystemUnderTest { name: "webhook", workloads: &[Workload::Command], start: |config| start_webhook(config, false) };

pub const SYNCHRONOUS: SystemUnderTest =
    SystemUnderTest { name: "webhook, waiting", start: |config| start_webhook(config, true), ..ASYNCHRONOUS };

fn start_webhook(config: &SystemConfig, is_synchronous: bool) -> Result<Box<dyn RunningSystem>> {
    let token =
        json!({ "type": "value", "value": WEBHOOK_TOKEN, "parameter": { "source": "header", "name": "X-Token" } });
    let hook = json!({
        "id": "bench",
        "execute-command": "/bin/sh",
        "pass-arguments-to-command": [{ "source": "string", "name": "-c" }, { "source": "string", "name": config.step }],
        "include-command-output-in-response": is_synchronous,
        "trigger-rule": { "match": token },
    });
    let hooks_path = config.data_directory.join("hooks.json");
    std::fs::write(&hooks_path, json!([hook]).to_string())?;
    let [address] = find_free_addresses()?;
    let mut command = Command::new(resolve_installed_path("debian/usr/bin/webhook"));
    command.arg("-hooks").arg(hooks_path).args(["-ip", "127.0.0.1", "-port", &address.port().to_string()]);
    let mut server = ServerProcess::spawn(&mut command, &config.data_directory.join("webhook.log"))?;
    server.wait_until_ready(|| probe_url(&format!("http://{address}/"), None))?;
    let target = LoadTarget::new(address, "/hooks/bench").with_header(format!("X-Token: {WEBHOOK_TOKEN}"));
    Ok(Box::new(RunningPeer { server, _worker: None, target }))
}
