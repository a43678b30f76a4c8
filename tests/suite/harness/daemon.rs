//! A `flowtrig serve` child process, and HTTP requests to it.

use super::{TestEnvironment, WAIT_TIMEOUT, wait_for_value};
use reqwest::{
    blocking::{Client, RequestBuilder},
    header::HeaderMap,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    sync::LazyLock,
};

/// A `flowtrig serve` process. Dropping the value sends SIGKILL.
pub struct TestDaemon {
    pub hooks_url: String,
    /// Empty if the API is disabled.
    pub api_url: String,
    child: Child,
    output_path: PathBuf,
}

impl TestDaemon {
    /// Spawns `command` and waits until the daemon is ready. Panics if the daemon exits first.
    #[track_caller]
    pub fn start(environment: &TestEnvironment, command: &mut Command) -> Self {
        Self::try_start(environment, command)
            .unwrap_or_else(|output| panic!("the daemon exited during startup:\n{output}"))
    }

    /// Like [`Self::start`], but returns the daemon's output as the error if it exits before it is ready.
    #[track_caller]
    pub fn try_start(environment: &TestEnvironment, command: &mut Command) -> Result<Self, String> {
        let (output_file, output_path) = tempfile::Builder::new()
            .prefix("serve-")
            .tempfile_in(environment.resolve_path(""))
            .unwrap()
            .keep()
            .unwrap();
        let child = command.stdout(output_file.try_clone().unwrap()).stderr(output_file).spawn().unwrap();
        let mut daemon = Self { hooks_url: String::new(), api_url: String::new(), child, output_path };
        let daemon_info = wait_for_value("the daemon to be ready", || {
            if let Ok(daemon_info) = serde_json::from_str::<Value>(&environment.read_file("home/serve.json"))
                && daemon_info["pid"] == daemon.pid()
            {
                return Some(Ok(daemon_info));
            }
            if daemon.has_exited() { Some(Err(daemon.read_output())) } else { None }
        })?;
        daemon.hooks_url = daemon_info["hooks_url"].as_str().unwrap_or_default().into();
        daemon.api_url = daemon_info["api_url"].as_str().unwrap_or_default().into();
        Ok(daemon)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Returns the daemon's combined stdout and stderr.
    pub fn read_output(&self) -> String {
        fs::read_to_string(&self.output_path).unwrap_or_default()
    }

    /// Sends SIGTERM and waits for the daemon to exit.
    pub fn stop(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        wait_for_value("the daemon to exit after SIGTERM", || self.child.try_wait().unwrap())
    }

    /// Builds a POST to the webhook URL of `source`, for [`send_request`].
    pub fn build_webhook_request(&self, source: &str) -> RequestBuilder {
        get_http_client().post(format!("{}/hooks/{source}", self.hooks_url))
    }

    /// Posts `json` without a signature, so `source` must have `verify = "none"`.
    #[track_caller]
    pub fn post_webhook(&self, source: &str, json: &str) -> TestResponse {
        send_request(
            self.build_webhook_request(source).header("content-type", "application/json").body(json.to_owned()),
        )
    }
}

impl Drop for TestDaemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("daemon output:\n{}", self.read_output());
        }
    }
}

/// Returns the shared client, which has redirects, proxies and connection pooling disabled.
pub fn get_http_client() -> &'static Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        let builder = Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0).timeout(WAIT_TIMEOUT);
        builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
    });
    &CLIENT
}

#[derive(Debug)]
pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// Null unless the body is JSON.
    pub json: Value,
}

#[track_caller]
pub fn send_request(request: RequestBuilder) -> TestResponse {
    let response = request.send().unwrap();
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    let text = response.text().unwrap();
    TestResponse { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
}

impl TestResponse {
    /// Returns the id of the run that the webhook started. Panics unless it started exactly one.
    #[track_caller]
    pub fn expect_run_id(&self) -> String {
        match self.json["runs"].as_array().map(Vec::as_slice) {
            Some([Value::String(id)]) if self.status == 200 => id.clone(),
            _ => panic!("expected status 200 and exactly one run, got: {} {}", self.status, self.text),
        }
    }
}
