//! The debounce guard. One held dispatch represents each burst of events with a key; the others are merged into it.

use crate::{
    engine::{
        admission::{candidate::DispatchCandidate, decision, record},
        transaction::WriteTx,
    },
    model::{Decision, DispatchReason, Duration, EventId, Result},
    store::{dispatches, events},
};

pub(crate) fn apply_debounce(tx: &mut WriteTx<'_>, candidate: &mut DispatchCandidate<'_>) -> Result<Option<Decision>> {
    let start_def = &candidate.rule.def.start;
    if candidate.dispatch.is_catch_up {
        return Ok(None);
    }
    let (Some(debounce_period), Some(trigger), Some(scope)) =
        (start_def.debounce, &candidate.rule.name, &candidate.dispatch.scope)
    else {
        return Ok(None);
    };
    let mut burst_hold = dispatches::find_oldest_hold(tx, scope, DispatchReason::Debounce, trigger)?;
    if let Some(expired_hold) = burst_hold.take_if(|burst_hold| burst_hold.decision.due <= Some(tx.now)) {
        decision::reevaluate_hold(tx, expired_hold)?;
    }

    let burst_event_id =
        burst_hold.as_ref().and_then(|burst_hold| burst_hold.burst_event_id).unwrap_or(candidate.event.id);
    candidate.dispatch.burst_event_id = Some(burst_event_id);
    let max_due_at = events::get(tx, burst_event_id)?.received_at + start_def.debounce_max.unwrap_or(Duration::FOREVER);
    let due_at = (tx.now + debounce_period).min(max_due_at);
    let condition = if due_at == max_due_at {
        "debounce_max is reached".into()
    } else {
        format!("the key has been quiet for {debounce_period}")
    };
    let hold_decision =
        Decision::hold(DispatchReason::Debounce, format!("the run starts at {due_at}, when {condition}"))
            .with_due_at(due_at);
    let build_merged_decision = |target_event_id: EventId| {
        Decision::skip(DispatchReason::Merged, format!("the debounce merged it into {target_event_id}"))
    };

    let Some(mut burst_hold) = burst_hold else { return Ok(Some(hold_decision)) };
    let has_event_time = candidate.rule.time_template.is_some() || candidate.event.has_sender_time;
    if has_event_time && candidate.dispatch.occurred_at < burst_hold.occurred_at {
        record::record_decision(tx, &mut burst_hold, hold_decision)?;
        return Ok(Some(build_merged_decision(burst_hold.event_id)));
    }
    record::record_decision(tx, &mut burst_hold, build_merged_decision(candidate.event.id))?;
    Ok(Some(hold_decision))
}
