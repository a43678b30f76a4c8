//! Schedules and timers in the real binary, with the wall clock controlled by libfaketime.

use crate::harness::{
    TestDaemon, TestEnvironment, assert_contains, find_program, split_command_line, wait_for_value, wait_until,
};
use std::process::{Command, Stdio};

/// Returns the `LD_PRELOAD` value for libfaketime. Retries, because `faketime` fails to start if a killed process with
/// the same pid left a semaphore behind, and each attempt has a new pid.
fn find_faketime_library() -> Option<String> {
    let mut command = Command::new(find_program("faketime")?);
    command.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let output = wait_for_value("faketime to print LD_PRELOAD", || {
        command.output().ok().filter(|output| output.status.success())
    });
    Some(String::from_utf8(output.stdout).unwrap().trim().into())
}

/// A test environment whose wall clock is frozen at a time that the test sets. The monotonic clock is unaffected.
struct FakeClockEnvironment {
    environment: TestEnvironment,
    library_path: String,
}

impl FakeClockEnvironment {
    /// Each entry of `schedules` is a name and its TOML keys. Each tick appends its time to a file named after its
    /// schedule. Returns `None` if `faketime` is not installed.
    fn new(now: &str, schedules: &[(&str, &str)]) -> Option<Self> {
        let clock = Self { environment: TestEnvironment::new(), library_path: find_faketime_library()? };
        let definitions = schedules.iter().map(|(name, keys)| {
            format!("[schedule.{name}]\n{keys}\nrun = 'echo $TICK >> {name}'\nenv.TICK = '{{{{ event.time }}}}'\n")
        });
        clock.environment.write_file(TestEnvironment::DEFINITIONS_FILE, definitions.collect::<String>());
        clock.set_time(now);
        Some(clock)
    }

    fn set_time(&self, time: &str) {
        self.environment.write_file("clock.new", time);
        std::fs::rename(self.environment.resolve_path("clock.new"), self.environment.resolve_path("clock")).unwrap();
    }

    fn apply_fake_clock(&self, mut command: Command) -> Command {
        command
            .env("LD_PRELOAD", &self.library_path)
            .env("FAKETIME_TIMESTAMP_FILE", self.environment.resolve_path("clock"));
        command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
        command
    }

    fn start_daemon(&self) -> TestDaemon {
        TestDaemon::start(&self.environment, &mut self.apply_fake_clock(self.environment.build_serve_command()))
    }

    fn build_serve_once_command(&self) -> Command {
        let mut command = self.apply_fake_clock(self.environment.build_command(&[
            "serve",
            TestEnvironment::DEFINITIONS_FILE,
            "--once",
        ]));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Runs a command that must succeed with the clock at `time`, and returns its stdout.
    #[track_caller]
    fn run_at(&self, time: &str, line: &str) -> String {
        self.set_time(time);
        let output =
            self.apply_fake_clock(self.environment.build_command(&[])).args(split_command_line(line)).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs `serve --once` with `failpoint` enabled, and returns whether the process crashed there.
    fn run_once_with_failpoint(&self, failpoint: &str) -> bool {
        let mut child = self.build_serve_once_command().env("FLOWTRIG_CRASH", failpoint).spawn().unwrap();
        let was_killed = child.wait().unwrap().code().is_none();
        // libfaketime removes its shared memory files only on a clean exit.
        for name in ["faketime_shm", "sem.faketime_sem"] {
            std::fs::remove_file(format!("/dev/shm/{name}_{}", child.id())).ok();
        }
        was_killed
    }

    /// Returns the `HH:MM` time of each tick of schedule `name` that ran.
    fn list_tick_times(&self, name: &str) -> Vec<String> {
        self.environment.read_lines(name).iter().map(|time| time[11..16].into()).collect()
    }
}

#[test]
fn clock_jump_applies_misfire_policy() {
    let schedule_keys =
        ["latest", "skip", "all"].map(|policy| (policy, format!("cron = '0 * * * *'\nmissed = '{policy}'")));
    let Some(clock) = FakeClockEnvironment::new(
        "2030-01-07 22:30:00",
        &schedule_keys.each_ref().map(|(name, schedule_keys)| (*name, schedule_keys.as_str())),
    ) else {
        return;
    };
    let mut daemon = clock.start_daemon();
    clock.set_time("2030-01-08 08:30:00");
    clock.environment.wait_for_lines("all", 10);
    wait_until("all runs to end", || {
        clock.environment.query_integer("SELECT count(*) FROM runs WHERE ended_at IS NULL") == 0
    });
    assert_eq!(clock.list_tick_times("all"), (23..33).map(|hour| format!("{:02}:00", hour % 24)).collect::<Vec<_>>());
    assert_eq!(clock.list_tick_times("latest"), ["08:00"]);
    for (name, expected_detail) in [("latest", "9 ticks"), ("skip", "10 ticks")] {
        let skipped_dispatches = clock.environment.list_rows("dispatch", &["--trigger", name, "--outcome", "skipped"]);
        assert_eq!((skipped_dispatches.len(), &skipped_dispatches[0]["reason"]), (1, &"missed".into()));
        assert_contains(skipped_dispatches[0]["detail"].as_str().unwrap(), expected_detail);
    }
    clock.set_time("2030-01-08 09:00:01");
    clock.environment.wait_for_lines("skip", 1);
    assert_eq!(clock.list_tick_times("skip"), ["09:00"]);
    assert!(daemon.stop().success());
}

#[test]
fn backward_clock_jump_repeats_no_tick() {
    let Some(clock) =
        FakeClockEnvironment::new("2030-01-07 08:59:00", &[("hourly", "cron = '0 * * * *'\noverlap = 'queue'")])
    else {
        return;
    };
    // Each `serve --once` observes a single clock value.
    for time in
        ["08:59:30", "09:00:01", "08:59:59", "09:00:02", "17:00:05", "09:10:00", "10:00:00", "17:00:10", "18:00:00"]
    {
        clock.set_time(&format!("2030-01-07 {time}"));
        assert!(clock.build_serve_once_command().status().unwrap().success());
    }
    assert_eq!(clock.list_tick_times("hourly"), ["09:00", "17:00", "10:00", "18:00"]);
}

#[test]
fn tick_starts_one_run_despite_crashes_and_concurrent_daemons() {
    let Some(clock) = FakeClockEnvironment::new("2030-01-07 09:00:30", &[("minutely", "cron = '* * * * *'")]) else {
        return;
    };
    assert!(clock.build_serve_once_command().status().unwrap().success());
    let failpoints = ["before-commit", "after-commit", "before-spawn", "after-spawn"];
    let crash_settings =
        failpoints.iter().flat_map(|failpoint| (1..=3).map(move |hit_count| format!("{failpoint}:{hit_count}")));
    let mut expected_tick_times = Vec::new();
    let mut crash_count = 0;
    for (minute, crash_setting) in (1..).zip(crash_settings.map(Some).chain([None, None, None])) {
        clock.set_time(&format!("2030-01-07 09:{minute:02}:00"));
        if let Some(failpoint) = crash_setting
            && clock.run_once_with_failpoint(&failpoint)
        {
            crash_count += 1;
        }
        for mut child in [(); 2].map(|()| clock.build_serve_once_command().spawn().unwrap()) {
            assert!(child.wait().unwrap().success());
        }
        expected_tick_times.push(format!("09:{minute:02}"));
        assert_eq!(clock.list_tick_times("minutely"), expected_tick_times);
    }
    assert!(crash_count >= failpoints.len(), "only {crash_count} failpoints were reached");
}

#[test]
fn events_why_explains_schedule_outcome_at_each_time() {
    let Some(clock) = FakeClockEnvironment::new("2027-03-01 08:00:00", &[]) else { return };
    let environment = &clock.environment;
    let run_in_march = |time: &str, line: &str| clock.run_at(&format!("2027-03-{time}:00"), line);
    let definitions = "workflow.w = { secrets = ['KEY'], step = [{ name = 'a', sleep = '30h' }] }\nschedule.s = { workflow = 'w', daily = '09:00', missed = 'skip' }";
    environment.write_file(TestEnvironment::DEFINITIONS_FILE, definitions);
    run_in_march("01 08:00", "apply flowtrig.toml");
    run_in_march("01 09:00", "serve --once");
    environment.set_secret("KEY", "value");
    for time in ["02 09:00", "03 09:00", "04 12:00"] {
        run_in_march(time, "serve --once");
    }
    run_in_march("04 13:00", "schedule pause s");
    run_in_march("05 13:00", "apply flowtrig.toml");
    assert_contains(run_in_march("05 13:00", "events why s --at 09:00"), "paused since");
    run_in_march("09 13:00", "schedule resume s");
    run_in_march("09 13:01", "serve --once");
    // Times between the last tick of the old schedule and the update must not count as missed ticks of the new one.
    run_in_march("09 14:00", "schedule update s --cron '0 */3 * * *' --missed all");
    run_in_march("09 15:00", "serve --once");
    for (time, expected_explanation) in [
        ("01 07:00", "did not exist yet"),
        ("01 09:00", "refused (missing_secret)"),
        ("02 09:00", "started run_1"),
        ("02 10:00", "was not due"),
        ("03 09:00", "run_1 was still waiting, and overlap is skip"),
        ("04 09:00", "skipped (missed)"),
        (
            "07 09:00",
            "5 ticks, from Fri 2027-03-05 09:00 UTC to Tue 2027-03-09 09:00 UTC, were skipped while the schedule was paused",
        ),
        ("09 12:00", "was not due"),
        ("09 15:00", "started run_2"),
        ("09 18:00", "no daemon has run since"),
        ("10 21:00", "is in the future"),
    ] {
        assert_contains(run_in_march("10 00:00", &format!("events why s --at '2027-03-{time}'")), expected_explanation);
    }
    assert_eq!(environment.list_rows("run", &[]).len(), 2);
}

#[test]
fn clock_set_one_year_back_replays_no_tick() {
    let schedules = [("all", "daily = '09:00'\nmissed = 'all'"), ("latest", "daily = '09:00'")];
    let Some(clock) = FakeClockEnvironment::new("2030-01-07 10:00:00", &schedules) else { return };
    clock.run_at("2030-01-07 10:00:00", "apply flowtrig.toml");
    clock.run_at("2030-01-07 11:00:00", "schedule pause latest");
    clock.run_at("2030-01-08 10:00:00", "schedule resume latest");
    for time in ["2030-01-08 10:00:00", "2029-01-08 10:00:00", "2030-01-08 10:05:00"] {
        clock.run_at(time, "serve --once");
    }
    assert_eq!(clock.environment.list_dispatch_outcomes(""), ["skipped paused", "started"]);
    clock.run_at("2030-01-09 09:00:05", "serve --once");
    assert_eq!(clock.environment.read_lines("all"), ["2030-01-08T09:00:00Z", "2030-01-09T09:00:00Z"]);
    assert_eq!(clock.environment.read_lines("latest"), ["2030-01-09T09:00:00Z"]);
}

#[test]
fn clock_set_one_year_ahead_blocks_no_rate_limit_or_timer() {
    let Some(clock) = FakeClockEnvironment::new("2030-01-07 10:00:00", &[]) else { return };
    let definitions = "queue.default.rate = '1/1h'
        workflow.w.step = [{ name = 'a', sleep = '1m' }, { name = 'b', run = 'true' }]";
    clock.environment.write_file(TestEnvironment::DEFINITIONS_FILE, definitions);
    clock.run_at("2030-01-07 10:00:00", "apply flowtrig.toml");
    clock.run_at("2030-01-07 10:00:00", "run start w");
    clock.run_at("2031-01-07 10:00:00", "serve --once");
    clock.run_at("2030-01-07 10:01:00", "run start w");
    clock.run_at("2030-01-07 10:01:00", "serve --once");
    assert_eq!(clock.environment.list_field_values("run list", "state"), ["waiting", "waiting"]);
    clock.run_at("2030-01-07 10:03:00", "serve --once");
    assert_eq!(clock.environment.list_field_values("run list", "state"), ["succeeded", "succeeded"]);
}

#[test]
fn pruning_is_suspended_for_one_day_after_clock_jump() {
    let Some(clock) = FakeClockEnvironment::new("2030-01-07 10:00:00", &[]) else { return };
    clock.environment.write_file(TestEnvironment::DEFINITIONS_FILE, "trigger.t = { on = 'e', run = 'echo printed' }");
    for line in ["apply flowtrig.toml", "token create test", "events send e", "serve --once"] {
        clock.run_at("2030-01-07 10:00:00", line);
    }
    let check_retention_at = |time: &str| {
        clock.run_at(time, "serve --once");
        let environment = &clock.environment;
        [
            !environment.run_line("run logs 1").is_empty(),
            environment.run_line_json("events show 1")["pruned"] == false,
            !environment.list_rows("token", &[]).is_empty(),
        ]
    };
    for time in ["2031-01-07 10:00:00", "2030-01-07 10:10:00", "2031-01-09 10:00:00", "2031-01-10 09:00:00"] {
        assert_eq!(check_retention_at(time), [true; 3], "{time}");
    }
    assert_eq!(check_retention_at("2031-01-10 10:00:00"), [false; 3]);
}
