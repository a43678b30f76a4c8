//! Detecting jumps of the wall clock, so that a wrong clock deletes nothing and leaves no timer in the far future.

use super::transaction::{ReadTx, WriteTx};
use crate::{
    model::{Duration, Result, Timestamp},
    store::clock::{self, ClockState},
};

/// A longer gap between two observations is a jump. Downtime looks the same, and only delays pruning.
const MIN_JUMP_DURATION: Duration = Duration::from_hours(1);
/// How long the clock must run after a jump before its time is trusted.
const CONFIRMATION_PERIOD: Duration = Duration::from_days(1);
/// A smaller backward step is an ordinary adjustment.
const BACKWARD_JUMP_TOLERANCE: Duration = Duration::from_minutes(1);
/// The interval at which an observation with no other change is stored, because each write costs an fsync.
const SAVE_INTERVAL: Duration = Duration::from_minutes(5);

/// Returns the latest time that no unconfirmed clock jump affects. Pruning uses it in place of the wall clock.
pub fn get_trusted_time(tx: &ReadTx<'_>) -> Result<Timestamp> {
    let mut state = load_state(tx)?;
    advance_state(&mut state, tx.now);
    Ok(state.trusted_at.min(tx.now))
}

/// Records the transaction's time, and restarts the timers that were set during a jump which has been reverted.
pub(crate) fn record_observation(tx: &mut WriteTx<'_>) -> Result<()> {
    let previous = load_state(tx)?;
    let mut state = previous;
    if let Some(reverted_at) = advance_state(&mut state, tx.now) {
        clock::restart_timers(tx.db, reverted_at, tx.now)?;
    }
    let is_recent = (previous.observed_at..previous.observed_at + SAVE_INTERVAL).contains(&tx.now);
    if !is_recent || previous.first_jump_at != state.first_jump_at || previous.last_jump_at != state.last_jump_at {
        clock::save(tx.db, &state)?;
    }
    Ok(())
}

fn load_state(tx: &ReadTx<'_>) -> Result<ClockState> {
    match clock::find(tx)? {
        Some(state) => Ok(state),
        None => Ok(build_trusted_state(clock::find_first_use_time(tx)?.unwrap_or(tx.now))),
    }
}

/// Updates `state` for an observation at `now`. Returns the target time of a forward jump that has been reverted.
fn advance_state(state: &mut ClockState, now: Timestamp) -> Option<Timestamp> {
    let reverted_at = revert_jumps(state, now);
    if now - state.observed_at > MIN_JUMP_DURATION {
        state.first_jump_at.get_or_insert(now);
        state.last_jump_at = Some(now);
    }
    confirm_jumps(state, now);
    state.observed_at = now;
    // If `now` is below the high-water mark, the current time is incorrect and the timers remain valid.
    reverted_at.filter(|_| now + BACKWARD_JUMP_TOLERANCE >= state.high_water_at)
}

fn build_trusted_state(time: Timestamp) -> ClockState {
    ClockState { observed_at: time, trusted_at: time, high_water_at: time, first_jump_at: None, last_jump_at: None }
}

/// Removes the unconfirmed jumps whose target is later than `now`, and returns the target of the first.
fn revert_jumps(state: &mut ClockState, now: Timestamp) -> Option<Timestamp> {
    let is_reverted = |jump_at: &Timestamp| now + BACKWARD_JUMP_TOLERANCE < *jump_at;
    if let Some(first_jump_at) = state.first_jump_at.filter(is_reverted) {
        *state = ClockState { high_water_at: state.high_water_at, ..build_trusted_state(state.trusted_at) };
        return Some(first_jump_at);
    }
    let last_jump_at = state.last_jump_at.filter(is_reverted)?;
    state.last_jump_at = Some(now);
    Some(last_jump_at)
}

/// Advances `trusted_at` past every jump whose confirmation period has passed.
fn confirm_jumps(state: &mut ClockState, now: Timestamp) {
    let is_confirmed = |jump_at: &Timestamp| now - *jump_at >= CONFIRMATION_PERIOD;
    if state.last_jump_at.as_ref().is_none_or(is_confirmed) {
        *state = ClockState { high_water_at: state.high_water_at, ..build_trusted_state(now) };
    } else if let Some(first_jump_at) = state.first_jump_at.filter(is_confirmed) {
        state.trusted_at = first_jump_at;
        state.first_jump_at = state.last_jump_at;
    }
    state.high_water_at = state.high_water_at.max(state.trusted_at);
}
