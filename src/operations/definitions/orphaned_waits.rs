//! Finds the active runs with a wait step that no trigger's `answer` key names after a change of definitions. A run
//! is pinned to its workflow version, so if a step is renamed, the run waits on the old name until the timeout.

use crate::{
    compile::StepAction,
    engine::{definitions::draft::DefinitionChange, transaction::ReadTx},
    model::{DefinitionKind, EditAction, Name, Result, RunId, text},
    store::{definitions, runs},
};
use std::collections::{BTreeMap, BTreeSet};

const MAX_LISTED_RUN_COUNT: usize = 20;

/// A workflow's name, and the name of one of its wait steps.
type WaitStep = (Name, Name);

/// Returns the wait steps that the `answer` key of some trigger names.
pub(super) fn list_answered_steps(tx: &ReadTx<'_>) -> Result<BTreeSet<WaitStep>> {
    let mut steps = BTreeSet::new();
    for row in definitions::list_by_kind(tx, DefinitionKind::Trigger)? {
        // Ignore decoding errors, so that `apply` can replace a trigger that cannot be decoded.
        if let Some(step) = row.parse_trigger().ok().and_then(|trigger| trigger.answer) {
            steps.insert((row.workflow.unwrap_or(row.name), step));
        }
    }
    Ok(steps)
}

/// Returns a warning for each wait step that an active run has not completed and that `changes` left without a trigger.
pub(super) fn list_warnings(
    tx: &ReadTx<'_>,
    previously_answered_steps: &BTreeSet<WaitStep>,
    changes: &[DefinitionChange],
) -> Result<Vec<String>> {
    let answered_steps = list_answered_steps(tx)?;
    let mut affected_workflows: BTreeSet<Name> =
        previously_answered_steps.difference(&answered_steps).map(|(workflow, _)| workflow.clone()).collect();
    for change in changes {
        if change.kind == DefinitionKind::Workflow.as_str() && change.action == EditAction::Updated {
            affected_workflows.insert(change.name.parse()?);
        }
    }

    let mut orphaned_runs: BTreeMap<WaitStep, Vec<RunId>> = BTreeMap::new();
    for name in affected_workflows {
        let latest_workflow = tx.catalog.get_workflow(tx, &name, None)?;
        for runs::ActiveStep { run_id, version, step_index } in runs::list_active_step_indexes(tx, &name)? {
            let workflow = tx.catalog.get_workflow(tx, &name, Some(version))?;
            let remaining_steps = workflow.steps.iter().skip(step_index as usize);
            for step in remaining_steps.filter(|step| matches!(step.action, StepAction::Wait(_))) {
                let wait_step = (name.clone(), step.name.clone());
                let is_removed = latest_workflow.steps.iter().all(|latest_step| latest_step.name != step.name);
                if !answered_steps.contains(&wait_step)
                    && (is_removed || previously_answered_steps.contains(&wait_step))
                {
                    orphaned_runs.entry(wait_step).or_default().push(run_id);
                }
            }
        }
    }
    Ok(orphaned_runs.iter().map(|(wait_step, run_ids)| format_warning(wait_step, run_ids)).collect())
}

fn format_warning((workflow, step): &WaitStep, run_ids: &[RunId]) -> String {
    let mut run_list = text::format_list(run_ids.iter().take(MAX_LISTED_RUN_COUNT));
    if run_ids.len() > MAX_LISTED_RUN_COUNT {
        run_list += &format!(" and {} more", run_ids.len() - MAX_LISTED_RUN_COUNT);
    }
    format!(
        "workflow {workflow}: no trigger answers the wait step {step} any more, so {run_list} will time out there; \
         keep a trigger with answer = \"{step}\" on the old version, or cancel them"
    )
}
