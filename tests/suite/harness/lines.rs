//! Helpers that take a flowtrig command as one shell-quoted line.

use super::{TestEnvironment, assert_contains};
use serde_json::Value;

pub fn split_command_line(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

fn call_with_arguments<T>(line: &str, callback: impl FnOnce(&[&str]) -> T) -> T {
    callback(&split_command_line(line).iter().map(String::as_str).collect::<Vec<_>>())
}

impl TestEnvironment {
    pub fn run_line(&self, line: &str) -> String {
        call_with_arguments(line, |args| self.run_args(args))
    }

    pub fn run_line_json(&self, line: &str) -> Value {
        call_with_arguments(line, |args| self.run_args_json(args))
    }

    /// Asserts that the command `line` exits with status 1 and that its stderr contains `expected_error`.
    #[track_caller]
    pub fn assert_line_fails(&self, line: &str, expected_error: &str) {
        assert_contains(call_with_arguments(line, |args| self.run_args_expecting_failure(args)), expected_error);
    }

    /// Runs the `list` command `line` and returns `field` of every row, oldest first.
    pub fn list_field_values(&self, line: &str, field: &str) -> Vec<String> {
        let rows = self.run_line_json(&format!("{line} --limit 0"));
        rows.as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|row| row[field].as_str().map_or_else(|| row[field].to_string(), Into::into))
            .collect()
    }

    /// Returns the outcome and reason of each dispatch that matches `filters`, oldest first: for example, "started" or
    /// "skipped cooldown".
    pub fn list_dispatch_outcomes(&self, filters: &str) -> Vec<String> {
        let list_command = format!("dispatch list {filters}");
        let outcomes = self.list_field_values(&list_command, "outcome");
        let reasons = self.list_field_values(&list_command, "reason");
        outcomes
            .iter()
            .zip(reasons)
            .map(|(outcome, reason)| format!("{outcome} {reason}").replace(" null", ""))
            .collect()
    }

    pub fn issue_token(&self, line: &str) -> String {
        self.run_line_json(line)["token"].as_str().unwrap().into()
    }
}

/// Simulates `scenario` from Monday 2027-03-01 00:00 UTC and returns its timeline. Panics if an `expect` entry fails.
#[track_caller]
pub fn simulate_scenario(definitions: &str, scenario: &str) -> String {
    assert_contains(scenario, "expect");
    let environment = TestEnvironment::new();
    environment.write_file("definitions.toml", definitions);
    environment.write_file("scenario.toml", format!("start = 2027-03-01T00:00:00Z\n{scenario}"));
    let output =
        environment.build_command(&["simulate", "scenario.toml", "--file", "definitions.toml"]).output().unwrap();
    let timeline = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{timeline}{}", String::from_utf8_lossy(&output.stderr));
    timeline
}
