//! The `FollowUp` operation, which creates a schedule that is linked to a finished run.

use super::manage::{ScheduleView, build_schedule_view};
use crate::{
    engine::{
        definitions::{
            draft::EditContext,
            rules::{self, VersionUpdate},
        },
        transaction::ReadTx,
    },
    model::{
        DefinitionKind, Duration, Error, Name, Result, RunId, ScheduleDef, StartDef, VersionSelector, WorkflowRef,
    },
    operations::{
        data::JsonPayload,
        operation::{Operation, RequestContext},
    },
    store::{definitions, runs},
};
use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Schedule follow-up runs of a finished run. Their templates can read that run as `run.previous`.
#[derive(Args, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FollowUp {
    pub run: RunId,
    /// Run once, after this delay.
    #[arg(long = "in", value_name = "DURATION", required_unless_present_any = ["at", "every"], conflicts_with_all = ["at", "every"])]
    #[serde(rename = "in")]
    pub after: Option<Duration>,
    /// Run once, at this time.
    #[arg(long, value_name = "TIME", conflicts_with = "every")]
    pub at: Option<String>,
    /// Run at this interval, until the schedule is deleted.
    #[arg(long, value_name = "DURATION")]
    pub every: Option<Duration>,
    /// The input: JSON, or @file. Default: the input of the finished run.
    #[arg(long, value_parser = JsonPayload::parse_argument)]
    pub input: Option<JsonPayload>,
}

impl Operation for FollowUp {
    type Response = ScheduleView;

    async fn run(self, context: &RequestContext) -> Result<ScheduleView> {
        context
            .write(move |tx, context| {
                let run = runs::get(tx, self.run)?;
                context.caller.require_owner(&run.owner, run.id)?;
                if !run.state.has_ended() {
                    return Err(Error::refused(format!("{} is still {}", run.id, run.status()))
                        .with_hint("create the follow-up after the run has ended"));
                }

                let name = generate_schedule_name(tx, run.id)?;
                let start = StartDef {
                    workflow: Some(WorkflowRef {
                        name: run.workflow.clone(),
                        version_selector: VersionSelector::Version(run.version),
                    }),
                    attended: tx.get_run_workflow(&run)?.has_approval_step().then_some(true),
                    queue: Some(run.queue.clone()).filter(|queue| *queue != Name::default_queue()),
                    ..StartDef::default()
                };
                let fire_time = match self.after {
                    Some(delay) => Some((tx.now + delay.max(Duration::from_seconds(1))).to_string()),
                    None => self.at,
                };
                let input = self.input.map(|JsonPayload(input)| input.to_value());
                let definition =
                    ScheduleDef { at: fire_time, every: self.every, input, start, ..ScheduleDef::default() };

                let edit_context = EditContext { caller: &context.caller, file: None };
                rules::save_schedule(tx, &name, &definition, VersionUpdate::Keep, Some(run.id), edit_context)?;
                build_schedule_view(tx, &name)
            })
            .await
    }
}

/// Returns `{run_id}-follow-up`, with a numeric suffix if an existing or deleted schedule has that name.
fn generate_schedule_name(tx: &ReadTx<'_>, run_id: RunId) -> Result<Name> {
    let mut name = Name::from_text_lossy(&format!("{run_id}-follow-up"));
    let mut suffix = 2;
    while definitions::find_latest_revision(tx, DefinitionKind::Schedule, &name)?.is_some() {
        name = Name::from_text_lossy(&format!("{run_id}-follow-up-{suffix}"));
        suffix += 1;
    }
    Ok(name)
}
