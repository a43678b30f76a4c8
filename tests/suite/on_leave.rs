//! The effect of moving or archiving a card on its runs: `on_leave`.

use crate::harness::{
    TestEnvironment, assert_contains, is_process_alive, simulate_scenario, split_command_line, wait_until,
};

/// Step `work` runs until the file `go` exists.
fn format_definitions(trigger_keys: &str) -> String {
    format!(
        r#"
        workflow.build.step = [
            {{ name = "work", run = 'echo $$ >> started; until [ -e go ]; do sleep 0.02; done; echo work >> steps' }},
            {{ name = "next", run = 'echo next >> steps; flowtrig card move Done' }},
        ]
        [trigger.build]
        column = "Doing"
        workflow = "build"
        {trigger_keys}"#
    )
}

#[test]
fn stop_lets_command_finish_and_cancels_run() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(&format_definitions(""));
    environment.run_line("card create a --column Doing");
    environment.wait_for_lines("started", 1);
    assert_contains(environment.run_line("card move 1 Backlog"), "stopped run_1");
    assert_contains(environment.run_line("events why run_1"), "moved card_1 out of Doing, and on_leave is stop");
    environment.write_file("go", "");
    let run = environment.wait_for_run_state("run_1", "cancelled");
    assert_eq!([&run["steps"][0]["state"], &run["steps"][1]["state"]], ["succeeded", "pending"]);
    assert_eq!(environment.read_lines("steps"), ["work"]);
}

#[test]
fn cancel_terminates_command() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(&format_definitions("on_leave = 'cancel'"));
    environment.run_line("card create a --column Doing");
    let pid = environment.wait_for_lines("started", 1).remove(0);
    assert_eq!(environment.run_line_json("card move 1 Backlog")["stopped"][0], "run_1");
    environment.wait_for_run_state("run_1", "cancelled");
    assert!(!is_process_alive(&pid) && environment.read_lines("steps").is_empty());
}

#[test]
fn finish_continues_run_but_cannot_override_manual_move() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(&format_definitions("on_leave = 'finish'"));
    environment.run_line("card create a --column Doing");
    environment.wait_for_lines("started", 1);
    assert_eq!(environment.run_line_json("card move 1 Backlog")["stopped"], serde_json::json!([]));
    environment.write_file("go", "");
    environment.wait_for_run_state("run_1", "failed");
    assert_eq!(environment.read_lines("steps"), ["work", "next"]);
    assert_contains(environment.run_line("run logs 1"), "a person has moved it since the run was created");
    assert_eq!(environment.run_line_json("card show 1")["column"], "Backlog");
}

#[test]
fn returning_card_continues_its_run() {
    for policy in ["stop", "finish"] {
        let environment = TestEnvironment::new();
        let _daemon =
            environment.serve_definitions(&format_definitions(&format!("on_leave = '{policy}'\ncooldown = '0s'")));
        environment.run_line("card create a --column Doing");
        environment.wait_for_lines("started", 1);
        environment.run_line("card move 1 Backlog");
        assert_contains(environment.run_line("card move 1 Doing"), "returned before run_1 stopped");
        environment.write_file("go", "");
        assert!(environment.wait_for_run_state("run_1", "succeeded")["error"].is_null());
        assert_eq!(environment.read_lines("steps"), split_command_line("work next"));
        assert_eq!(environment.list_rows("run", &[]).len(), 1);
        assert_eq!(environment.run_line_json("card show 1")["column"], "Done");
    }
}

#[test]
fn returning_card_gets_new_run_despite_cooldown_and_skip() {
    let environment = TestEnvironment::new();
    let daemon =
        environment.serve_definitions(&format_definitions("on_leave = 'cancel'\ncooldown = '1h'\noverlap = 'skip'"));
    environment.run_line("card create a --column Doing");
    environment.wait_for_lines("started", 1);
    // Without a daemon the first run is still being stopped when the card returns.
    drop(daemon);
    environment.run_line("card move 1 Backlog");
    assert_contains(environment.run_line("card move 1 Doing"), "waiting (overlap)");
    let _daemon = environment.start_daemon();
    environment.wait_for_lines("started", 2);
    environment.write_file("go", "");
    environment.wait_for_run_state("run_2", "succeeded");
    assert_eq!(environment.list_field_values("run list", "state"), ["cancelled", "succeeded"]);
}

#[test]
fn queued_run_is_cancelled_when_card_leaves() {
    let environment = TestEnvironment::new();
    environment.apply_definitions(&format_definitions("mode = 'manual'"));
    environment.run_line("card create a --column Doing");
    environment.run_line("card run 1");
    environment.run_line("card move 1 Backlog");
    environment.run_line("serve --once");
    assert_eq!(environment.list_field_values("run list", "state"), split_command_line("cancelled"));
    assert_eq!(environment.read_file("started"), String::new());
}

#[test]
fn archived_card_cannot_be_approved_into_merging() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(
        "workflow.merge.step = [{ name = 'ask', approval = 'Merge?' }, { name = 'merge', run = 'echo >> merged' }]
         trigger.merge = { column = 'Doing', workflow = 'merge', attended = true, on_leave = 'finish' }",
    );
    environment.run_line("card create a --column Doing");
    environment.wait_for_run_state("run_1", "waiting");
    assert_contains(environment.run_line("card archive 1"), "stopped run_1");
    environment.assert_line_fails("run approve 1", "it is cancelled");
    assert_eq!(environment.read_file("merged"), "");
}

#[test]
fn run_is_not_stopped_by_its_own_move_or_archiving() {
    let environment = TestEnvironment::new();
    let _daemon = environment.serve_definitions(
        "workflow.w.step = [
             { name = 'move', run = 'flowtrig card move Done' },
             { name = 'archive', run = 'flowtrig card archive' },
             { name = 'last', run = 'echo >> last' },
         ]
         trigger.w = { column = 'Doing', workflow = 'w' }",
    );
    environment.run_line("card create a --column Doing");
    environment.wait_for_run_state("run_1", "succeeded");
    wait_until("the last step", || environment.read_lines("last").len() == 1);
}

#[test]
fn card_moved_back_by_another_run_starts_new_run() {
    simulate_scenario(
        "trigger.build = { column = 'Doing', workflow = 'build' }
         workflow.build.step = [{ name = 'move', run = 'x' }, { name = 'linger', sleep = '1m' }]
         trigger.check = { column = 'Done', run = 'x' }",
        "event = [{ at = '0s', create = 'a', column = 'Doing' }]
         step = [{ workflow = 'build', times = 1, then = { move = 'Done' } }, { workflow = 'check', takes = '1s', then = { move = 'Doing' } }]
         expect = [{ workflow = 'build', state = 'succeeded', count = 2 }]",
    );
}

#[test]
fn on_leave_requires_column() {
    TestEnvironment::new().assert_line_fails(
        "trigger create t --on e --run true --on-leave finish",
        "this key requires a trigger with `column`",
    );
}
