//! Executes `temporal` steps: starts a workflow on the cluster once, and polls it until it closes.
//!
//! Every request is idempotent, so a restarted daemon repeats them from the beginning.

use super::{AttemptJob, StepInputs, mask::SecretMasker};
use crate::{
    compile::StepAction,
    model::{AttemptResult, Duration, Error, ErrorKind, FailureKind, Name, Payload, Result, StepState},
    providers::vendors::temporal::{TemporalClient, TemporalWorkflowResult},
    services::{Services, clock},
    store::attempts,
};
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::time::{Instant, sleep};

const INITIAL_RETRY_DELAY: Duration = Duration(100);
const MAX_RETRY_DELAY: Duration = Duration::from_seconds(10);
/// How long a start or cancel request is retried while the cluster is unavailable.
const MAX_RETRY_DURATION: Duration = Duration::from_days(1);
/// How long to wait for a cancelled workflow to close, and to retry the cancel request if the start is unconfirmed.
const CANCEL_TIMEOUT: Duration = Duration::from_seconds(10);

/// Temporal's request size limit. The input stays in memory until the cluster has confirmed the start.
const MAX_INPUT_BYTES: usize = 4 << 20;

fn encode_input(payload: &Payload) -> Result<String> {
    let input = payload.to_json()?;
    if input.len() > MAX_INPUT_BYTES {
        return Err(Error::too_large(format!("the payload exceeds Temporal's limit of {} MiB", MAX_INPUT_BYTES >> 20))
            .with_hint("send a link to the data instead"));
    }
    Ok(input)
}

struct PreparedTemporalStep {
    client: TemporalClient,
    timeout: Duration,
    input: String,
    masker: SecretMasker,
}

async fn prepare_step(services: &Services, job: &AttemptJob) -> Result<PreparedTemporalStep> {
    let inputs = StepInputs::load(services, &job.run).await?;
    let step = inputs.workflow.get_step(job.run.step_index)?;
    let StepAction::Temporal(def) = &step.action else {
        return Err(Error::invalid(format!("step {} is not a `temporal` step", step.name)));
    };
    let get_secret =
        |name: &Name| inputs.secrets.get(name).cloned().ok_or_else(|| Error::not_found(format!("no secret {name}")));
    Ok(PreparedTemporalStep {
        client: TemporalClient::new(def, &get_secret)?,
        timeout: step.timeout.unwrap_or(Duration::FOREVER),
        input: encode_input(inputs.template_context.payload())?,
        masker: SecretMasker::new(inputs.secrets.values()),
    })
}

pub async fn execute_workflow(services: &Services, job: &AttemptJob) -> Result<AttemptResult> {
    let started_at = services.read(|tx| attempts::get(tx, job.run.current_attempt_id()))?.started_at;
    let PreparedTemporalStep { client, timeout, input, masker } = match prepare_step(services, job).await {
        Ok(prepared_step) => prepared_step,
        Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
        Err(error) => return Ok(AttemptResult::failed(FailureKind::Setup, error)),
    };
    let workflow_id = format!("flowtrig-{}-{}-{}", job.run.id, job.build_idempotency_key(), job.run.attempt_count);
    let execution = TemporalExecution { client, workflow_id, may_exist: job.is_inherited.into() };

    // The workflow may have closed before the timeout while no daemon was running, so an inherited attempt still polls.
    let min_wait_time = if job.is_inherited { Duration::from_seconds(1) } else { Duration::ZERO };
    let remaining_time = (started_at + timeout - clock::now()).max(min_wait_time);
    let aborted_result = tokio::select! {
        biased;
        () = job.wait_until_stopped() => AttemptResult::from_state(StepState::Cancelled),
        workflow_result = execution.run(input) => return Ok(build_attempt_result(workflow_result, &masker)),
        () = sleep(remaining_time.to_std()) => {
            AttemptResult::failed(FailureKind::Timeout, format!("timed out after {timeout}"))
        }
    };

    if let Err(error) = execution.cancel().await {
        let cause = masker.mask_text(&error.to_string());
        tracing::warn!(run = %job.run.id, "cannot cancel the Temporal workflow {}: {cause}", execution.workflow_id);
    }
    Ok(aborted_result)
}

fn build_attempt_result(workflow_result: Result<TemporalWorkflowResult>, masker: &SecretMasker) -> AttemptResult {
    match workflow_result {
        Ok(TemporalWorkflowResult::Completed(output)) => {
            AttemptResult::succeeded(Some(masker.mask_json(output).to_string()))
        }
        Ok(TemporalWorkflowResult::Failed(message)) => {
            AttemptResult::failed(FailureKind::Error, masker.mask_text(&message))
        }
        // The workflow may be running, so a retry could start a duplicate.
        Err(error) => AttemptResult::failed(FailureKind::Setup, masker.mask_text(&error.to_string())),
    }
}

struct TemporalExecution {
    client: TemporalClient,
    workflow_id: String,
    /// Whether the cluster has confirmed the start, or an earlier daemon may have started the workflow.
    may_exist: AtomicBool,
}

impl TemporalExecution {
    async fn run(&self, input: String) -> Result<TemporalWorkflowResult> {
        self.retry_while_unavailable(MAX_RETRY_DURATION, || self.client.start_workflow(&self.workflow_id, &input))
            .await?;
        self.may_exist.store(true, Ordering::Relaxed);
        drop(input);
        self.wait_for_result().await
    }

    async fn wait_for_result(&self) -> Result<TemporalWorkflowResult> {
        loop {
            let poll_result = || self.client.poll_workflow_result(&self.workflow_id);
            if let Some(result) = self.retry_while_unavailable(Duration::FOREVER, poll_result).await? {
                return Ok(result);
            }
            sleep(INITIAL_RETRY_DELAY.to_std()).await;
        }
    }

    async fn cancel(&self) -> Result<()> {
        let may_exist = self.may_exist.load(Ordering::Relaxed);
        if !may_exist {
            // An aborted start request may still be in flight, and must not arrive after the cancel request.
            sleep(Duration::from_seconds(1).to_std()).await;
        }
        let max_duration = if may_exist { MAX_RETRY_DURATION } else { CANCEL_TIMEOUT };
        self.retry_while_unavailable(max_duration, || self.client.cancel_workflow(&self.workflow_id)).await?;
        tokio::time::timeout(CANCEL_TIMEOUT.to_std(), self.wait_for_result()).await.ok();
        Ok(())
    }

    /// Retries `send_request` with backoff while it returns `Unavailable`, for at most `max_duration`.
    async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(
        &self,
        max_duration: Duration,
        send_request: impl Fn() -> F,
    ) -> Result<T> {
        let started_at = Instant::now();
        let mut failure_count = 0;
        loop {
            match send_request().await {
                Err(error) if error.kind == ErrorKind::Unavailable && started_at.elapsed() < max_duration.to_std() => {
                    failure_count += 1;
                    if failure_count == 1 {
                        tracing::warn!(
                            "a request for the Temporal workflow {} failed and will be retried: {error}",
                            self.workflow_id
                        );
                    }
                    sleep(INITIAL_RETRY_DELAY.compute_backoff(failure_count, MAX_RETRY_DELAY).to_std()).await;
                }
                result => return result,
            }
        }
    }
}
