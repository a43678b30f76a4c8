//! The `temporal` step, against a real dev server and a real worker.

use crate::harness::{
    TestDaemon, TestEnvironment, assert_contains, find_free_port, find_program, get_http_client, skip_test,
    wait_for_value, wait_until,
};
use serde_json::{Value, json};
use std::process::{Child, Command, Stdio};

/// A child process. Dropping the value sends SIGKILL.
struct ChildGuard(Child);

impl ChildGuard {
    fn spawn(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// A Temporal dev server. Its database is a file in `environment`, so it persists across server restarts.
struct TemporalCluster<'a> {
    environment: &'a TestEnvironment,
    grpc_port: u16,
    http_port: u16,
}

impl TemporalCluster<'_> {
    fn format_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.http_port)
    }

    /// Starts the server, waits until it responds, and starts a worker. Returns both processes.
    fn start(&self) -> [ChildGuard; 2] {
        let mut server = self.environment.build_program_command("temporal");
        server.args(["server", "start-dev", "--headless", "--ip", "127.0.0.1", "--db-filename", "temporal.db"]);
        let server = ChildGuard::spawn(server.args([
            "--port",
            &self.grpc_port.to_string(),
            "--http-port",
            &self.http_port.to_string(),
        ]));
        self.list_executions();
        let mut worker = self.environment.build_program_command("python3");
        worker
            .arg("-B")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/temporal/worker.py"))
            .arg(format!("127.0.0.1:{}", self.grpc_port));
        [server, ChildGuard::spawn(&mut worker)]
    }

    fn list_executions(&self) -> Vec<Value> {
        wait_for_value("Temporal to respond", || {
            let response = get_http_client()
                .get(format!("{}/api/v1/namespaces/default/workflows", self.format_url()))
                .send()
                .ok()?;
            let body: Value = response.error_for_status().ok()?.json().ok()?;
            Some(body["executions"].as_array().cloned().unwrap_or_default())
        })
    }

    fn wait_for_execution_count(&self, workflow: &str, status: &str, expected_count: usize) {
        let is_match = |execution: &&Value| {
            execution["type"]["name"] == workflow
                && execution["status"].as_str().is_some_and(|actual| actual.ends_with(status))
        };
        wait_until(&format!("{expected_count} executions of {workflow} to be {status}"), || {
            self.list_executions().iter().filter(is_match).count() == expected_count
        });
    }
}

#[test]
fn workflow_executes_once_across_crashes_and_outage() {
    let environment = TestEnvironment::new();
    if find_program("temporal").is_none() {
        return;
    }
    let import_result = environment.build_program_command("python3").args(["-c", "import temporalio"]).output();
    if !import_result.is_ok_and(|output| output.status.success()) {
        return skip_test("Python's temporalio is not installed");
    }
    let cluster =
        TemporalCluster { environment: &environment, grpc_port: find_free_port(), http_port: find_free_port() };
    let processes = cluster.start();
    let workflows =
        [("append", "Append", "5m"), ("fail", "Fail", "5m"), ("wait", "Wait", "5m"), ("hasty", "Wait", "2s")].map(
            |(name, workflow_type, timeout)| {
                let step = format!(
                    "temporal = {{ url = '{}', workflow = '{workflow_type}', task_queue = 'flowtrig' }}",
                    cluster.format_url()
                );
                format!(
                    "workflow.{name} = {{ queue = 'one', step = [{{ name = 'a', timeout = '{timeout}', {step} }}] }}\n"
                )
            },
        );
    environment.apply_definitions(&format!("queue.one.limit = 1\n{}", workflows.concat()));
    let build_input = |index: u64| json!({ "file": environment.resolve_path("appended"), "n": u64::MAX - index });
    let start_append_run = |index| {
        environment.run_args_json(&["run", "start", "append", "--input", &build_input(index).to_string()])["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };

    // A waiting run holds no queue slot. Otherwise the limit of 1 would block every later run.
    let waiting_run_id = environment.start_run("wait");
    let mut append_run_ids = Vec::new();
    for failpoint in
        ["before-commit:1", "after-commit:1", "after-commit:2", "before-commit:3", "after-commit:3", "before-commit:4"]
    {
        append_run_ids.push(start_append_run(append_run_ids.len() as u64));
        if let Ok(mut daemon) =
            TestDaemon::try_start(&environment, environment.build_serve_command().env("FLOWTRIG_CRASH", failpoint))
        {
            wait_until("the daemon to crash or the workflow to append its line", || {
                daemon.has_exited() || environment.read_lines("appended").len() == append_run_ids.len()
            });
        }
    }
    let _daemon = environment.start_daemon();
    assert_contains(
        environment.wait_for_run_state(&environment.start_run("fail"), "failed")["error"].as_str().unwrap(),
        "failed on purpose",
    );
    assert_contains(
        environment.wait_for_run_state(&environment.start_run("hasty"), "failed")["error"].as_str().unwrap(),
        "timed out after 2s",
    );
    cluster.wait_for_execution_count("Wait", "CANCELED", 1);
    cluster.wait_for_execution_count("Append", "COMPLETED", append_run_ids.len());

    drop(processes);
    append_run_ids.push(start_append_run(append_run_ids.len() as u64));
    environment.wait_for_run_state(append_run_ids.last().unwrap(), "waiting");
    environment.run_args(&["run", "cancel", &waiting_run_id]);
    let _processes = cluster.start();
    environment.wait_for_run_state(&waiting_run_id, "cancelled");
    cluster.wait_for_execution_count("Wait", "CANCELED", 2);
    for (index, run_id) in (0..).zip(&append_run_ids) {
        assert_eq!(environment.wait_for_run_state(run_id, "succeeded")["steps"][0]["output"], build_input(index));
    }
    cluster.wait_for_execution_count("Append", "COMPLETED", append_run_ids.len());
    assert_eq!(environment.read_lines("appended").len(), append_run_ids.len());
    assert_eq!(cluster.list_executions().len(), append_run_ids.len() + 3);
}
